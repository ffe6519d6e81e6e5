"""Quantized safetensors, and int4. The oracle is transformers on the weights that a checkpoint stands for."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from paceline.backends.cpu.backend import CpuBackend
from paceline.loader.quantized import QuantizedWeights
from paceline.models.weight_loader import Projection, WeightLoader
from paceline.sharding import Shard
from tests.checkpoints import GEMMA3, GEMMA4_EDGE, MOE, QWEN35, QWEN35_MOE, edited_copy, write_checkpoint
from tests.engines import endless, load, runtime_with
from tests.gguf_files import with_weights
from tests.loader.test_gguf import TOKENS, open_weights
from tests.loader.test_loading import refusal
from tests.models.logits import oracle_logits, our_logits
from tests.quantized_checkpoints import compress, quantize, stored_config, to_fp8_blocks, to_static_fp8

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
DOWN = "model.layers.0.mlp.down_proj"
INT8_BY_TOKEN = {"num_bits": 8, "strategy": "token", "dynamic": True}


def scheme(bits, strategy, activations=None, **settings):
    weights_scheme = {"num_bits": bits, "strategy": strategy, **settings}
    return partial(compress, weights_scheme=weights_scheme, activations=activations)


# How each checkpoint is made, and the format that holds it.
CHECKPOINTS = {
    "W4A16": (scheme(4, "group", group_size=128), "w4_g128"),
    "W4A16, asymmetric": (scheme(4, "group", group_size=64, symmetric=False), "w4_g32"),
    "W4A16, groups of 16": (scheme(4, "group", group_size=16), "int8"),
    "W8A16": (scheme(8, "group", group_size=32), "w8_g32"),
    "W8A8": (scheme(8, "channel", INT8_BY_TOKEN), "w8_g128"),
    "W8A8, static": (scheme(8, "tensor", {"num_bits": 8, "symmetric": False}), "w8_g128"),
    "FP8": (scheme(8, "channel", INT8_BY_TOKEN | {"type": "float"}, type="float"), "int8"),
    "FP8, by block": (scheme(8, "block", type="float", block_structure=[32, 64]), "int8"),
    "fp8 method": (partial(to_fp8_blocks, side=48), "int8"),
    "fp8 method, static": (to_static_fp8, "int8"),
    "AWQ": (partial(quantize, method="awq", group_size=128, version="GEMM"), "w4_g128"),
    "GPTQ": (partial(quantize, method="gptq"), "w4_g32"),
    "GPTQ v2, by row": (partial(quantize, method="gptq", group_size=-1, checkpoint_format="gptq_v2"), "w4_g128"),
    "GPTQ, act-order": (partial(quantize, method="gptq", group_size=64, desc_act=True), "w4_g32"),
    "GPTQ, 3 bits": (partial(quantize, method="gptq", bits=3), "w4_g32"),
    "GPTQ, 8 bits": (partial(quantize, method="gptq", bits=8, sym=True), "w8_g32"),
    "GPTQ, symmetric, zeros of 8": (partial(quantize, method="gptq", sym=True, less=0), "w4_g32"),
    "GPTQ, symmetric, zeros of 128": (partial(quantize, method="gptq", bits=8, sym=True, less=0), "w8_g32"),
    "GPTQ v2, symmetric, zeros of 3": (
        partial(quantize, method="gptq", bits=3, sym=True, less=1, checkpoint_format="gptq_v2"),
        "w4_g32",
    ),
    "GPTQ, 8 bits, asymmetric": (partial(quantize, method="gptq", bits=8), "int8"),
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("original"), "qwen2", **SIZES)


@pytest.fixture(scope="module")
def gptq(original, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gptq") / "model"
    quantize(original, folder, "gptq")
    return folder


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_logits(original, tmp_path, monkeypatch, capsys, kind):
    """The reference back end rounds no activations, so there a coded format gives the oracle's logits."""
    monkeypatch.setattr(QuantizedWeights, "block_elements", 256 * 50)  # so blocks begin inside words
    write, weight_format = CHECKPOINTS[kind]
    weights = write(original, folder := tmp_path / "quantized")
    checkpoint, stored = open_weights(folder)
    assert checkpoint.formats.by_tensor[DOWN] == weight_format
    torch.testing.assert_close(torch.cat(list(stored.matrix(f"{DOWN}.weight", 128, 256))), weights[f"{DOWN}.weight"])

    expected = oracle_logits(with_weights(original, tmp_path / "dequantized", weights), TOKENS)
    if weight_format != "int8":
        np.testing.assert_allclose(our_logits(folder, TOKENS, backend="reference"), expected, atol=1e-3)
    assert np.linalg.norm(our_logits(folder, TOKENS, quiet=False) - expected) < 0.08 * np.linalg.norm(expected)
    assert ("converted to int8" in capsys.readouterr().err) == (weight_format == "int8")


def test_layers_that_override_sym_keep_their_zeros(original, tmp_path):
    weights = quantize(original, tmp_path / "asymmetric", "gptq")
    config = stored_config(tmp_path / "asymmetric") | {"sym": True, "dynamic": {"+:.*proj": {"sym": False}}}
    _, stored = open_weights(edited_copy(tmp_path / "asymmetric", tmp_path / "model", quantization_config=config))
    torch.testing.assert_close(torch.cat(list(stored.matrix(f"{DOWN}.weight", 128, 256))), weights[f"{DOWN}.weight"])


def test_symmetric_gptq_needs_no_zeros(original, tmp_path):
    weights = quantize(original, tmp_path / "whole", "gptq", sym=True)
    tensors = {name: one for name, one in load_file(tmp_path / "whole/model.safetensors").items() if "qz" not in name}
    _, stored = open_weights(with_weights(tmp_path / "whole", tmp_path / "model", tensors))
    torch.testing.assert_close(torch.cat(list(stored.matrix(f"{DOWN}.weight", 128, 256))), weights[f"{DOWN}.weight"])


@pytest.mark.parametrize("is_in_text_config", [False, True])
def test_ministral_3_in_fp8_inside_its_multimodal_wrapper(tmp_path, is_in_text_config):
    original = write_checkpoint(tmp_path / "original", "ministral3", head_dim=16, pad_token_id=None)
    weights = to_static_fp8(original, folder := tmp_path / "model")
    tensors = {f"language_model.{name}": one.clone() for name, one in load_file(folder / "model.safetensors").items()}
    save_file(tensors | {"vision_tower.ln_pre.weight": torch.ones(8)}, folder / "model.safetensors")
    text_config = json.loads((folder / "config.json").read_text())
    config = {"model_type": "mistral3", "text_config": text_config, "tie_word_embeddings": False}
    if not is_in_text_config:
        config["quantization_config"] = text_config.pop("quantization_config")
    (folder / "config.json").write_text(json.dumps(config))
    expected = oracle_logits(with_weights(original, tmp_path / "dequantized", weights), TOKENS)
    assert np.linalg.norm(our_logits(folder, TOKENS) - expected) < 0.08 * np.linalg.norm(expected)


# Every matrix has whole groups of 32 inputs.
FAMILIES = {
    "phi3": {"family": "phi3", "pad_token_id": None},
    "gemma3": GEMMA3 | {"norms": 0.0},
    "gemma4": GEMMA4_EDGE | {"hidden_size_per_layer_input": 32},
    "qwen3.5": QWEN35,
    # Every expert is active, since rounded activations would send many of these random tokens to another.
    "qwen3.5-moe": QWEN35_MOE
    | {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32, "num_experts_per_tok": 6},
}
WRITERS = {
    "AWQ": partial(quantize, method="awq"),
    "GPTQ": CHECKPOINTS["GPTQ"][0],
    "W4A16": scheme(4, "group", group_size=32),
    "W8A8": CHECKPOINTS["W8A8"][0],
}


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("family", FAMILIES)
def test_families_with_fused_or_further_projections(tmp_path, family, kind):
    original = write_checkpoint(tmp_path / "original", intermediate_size=96, **FAMILIES[family])
    weights = WRITERS[kind](original, folder := tmp_path / "quantized")
    expected = oracle_logits(with_weights(original, tmp_path / "dequantized", weights), TOKENS)
    np.testing.assert_allclose(our_logits(folder, TOKENS, backend="reference"), expected, atol=1e-3)
    assert np.linalg.norm(our_logits(folder, TOKENS) - expected) < 0.12 * np.linalg.norm(expected)


def test_the_awq_packing_is_the_one_that_compressed_tensors_converts(original, tmp_path):
    from compressed_tensors.entrypoints.convert.converters import AutoAWQConverter

    weights = quantize(original, tmp_path / "awq", "awq")
    converter = AutoAWQConverter.from_autoawq_config(stored_config(tmp_path / "awq"))
    config = converter.update_config(None).model_dump(mode="json")
    converted = edited_copy(original, tmp_path / "converted", quantization_config=config)
    save_file(converter.process(load_file(tmp_path / "awq/model.safetensors")), converted / "model.safetensors")
    (actual,) = open_weights(converted)[1].matrix(f"{DOWN}.weight", 128, 256)
    torch.testing.assert_close(actual, weights[f"{DOWN}.weight"])


@pytest.mark.parametrize(("desc_act", "tolerance"), [(False, 1e-4), (True, 0.05)])
def test_experts(tmp_path, desc_act, tolerance):
    """With act-order, experts go through int8."""
    original = write_checkpoint(tmp_path / "original", **MOE | {"moe_intermediate_size": 64, "num_experts_per_tok": 6})
    weights = quantize(original, tmp_path / "quantized", "gptq", desc_act=desc_act)
    expected = oracle_logits(with_weights(original, tmp_path / "dequantized", weights), TOKENS)
    actual = our_logits(tmp_path / "quantized", TOKENS, backend="reference")
    assert np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes'"),
        ({"quant_method": "awq", "version": "gemv"}, "version 'gemv'"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        ({"quant_method": "gptq", "bits": 5}, "bits 5"),
        ({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}, "format 'nvfp4-pack-quantized'"),
        ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, "transform_config"),
        ({"quant_method": "compressed-tensors", "config_groups": [1]}, "config_groups [1]"),
        ("awq", "quantization_config 'awq'"),
    ],
)
def test_a_method_that_is_not_implemented_is_named(gptq, tmp_path, config, words):
    assert words in refusal(edited_copy(gptq, tmp_path / "model", quantization_config=config))


@pytest.mark.parametrize(
    ("suffix", "damage", "words"),
    [
        ("scales", None, "has no scales"),
        ("qzeros", None, "has no zero points"),
        ("qweight", lambda tensor: tensor[:-1], "does not hold a matrix"),
        ("qweight", lambda tensor: tensor.float(), "does not hold a matrix"),
        ("scales", lambda tensor: tensor[:, :-1], "does not have a scale for each group"),
        ("scales", lambda tensor: tensor * torch.nan, "holds NaN"),
        ("qzeros", lambda tensor: tensor[:-1], "does not have a zero point for each scale"),
        ("g_idx", lambda tensor: tensor + 1, "names a group that has no scale"),
        ("g_idx", lambda tensor: tensor[1:], "does not have a group for each input"),
    ],
)
def test_a_damaged_tensor_is_named(gptq, tmp_path, suffix, damage, words):
    tensors = load_file(gptq / "model.safetensors")
    tensor = tensors.pop(f"{DOWN}.{suffix}")
    if damage:
        tensors[f"{DOWN}.{suffix}"] = damage(tensor).contiguous()
    message = refusal(with_weights(gptq, tmp_path / "model", tensors))
    assert words in message
    assert DOWN in message


def test_a_quantized_checkpoint_keeps_its_codes_whatever_the_option_says(gptq, capsys):
    runtime = runtime_with(gptq, draft="none", quantization="int4", quiet=False)
    assert "already quantized" in capsys.readouterr().err
    assert ": w4_g32," in runtime.description


@pytest.mark.parametrize("settings", [{}, MOE | {"num_experts_per_tok": 6}])
def test_int4(tmp_path, settings):
    folder = write_checkpoint(tmp_path, **SIZES | settings)
    expected, actual = oracle_logits(folder, TOKENS), our_logits(folder, TOKENS, quantization="int4")
    assert 0.05 < np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 0.5
    reference = our_logits(folder, TOKENS, quantization="int4", backend="reference")
    assert np.linalg.norm(actual - reference) < 0.08 * np.linalg.norm(expected)


@pytest.mark.parametrize("kind", ["int4", "AWQ", "W8A16", "GPTQ, act-order"])
def test_shards_that_begin_inside_a_group_have_the_weights_of_the_whole(original, tmp_path, kind):
    if kind != "int4":
        CHECKPOINTS[kind][0](original, tmp_path / "model")
    checkpoint, stored = open_weights(original if kind == "int4" else tmp_path / "model", quantization="int4")
    backend = CpuBackend(1)
    loader = WeightLoader(backend=backend, tensors=stored, formats=checkpoint.formats)

    def columns(inputs):
        weight = loader.linear(replace(Projection.whole(DOWN, 128, 256), inputs=inputs))
        return backend.to_host(backend.linear(backend.from_host(np.eye(len(inputs), dtype=np.float32)), weight))

    shards = [columns(Shard(rank, 3).part(256)) for rank in range(3)]
    np.testing.assert_array_equal(np.concatenate(shards), columns(range(256)))


def test_drafting_leaves_the_text_alone(gptq, original):
    (expected,) = load(gptq, draft="none").generate([TOKENS], endless(24))
    (result,) = load(gptq, draft=original, draft_quantization="int4", draft_tokens=3).generate([TOKENS], endless(24))
    assert result.token_ids == expected.token_ids
    assert result.speculation.num_accepted_draft_tokens > 0
