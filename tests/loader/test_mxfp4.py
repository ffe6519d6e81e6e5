"""gpt-oss as it is published. The oracle is transformers on the weights that the blocks stand for."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from paceline import ModelError
from paceline.backends.cpu.backend import CpuBackend
from paceline.config import EngineOptions
from paceline.loader.checkpoint import list_weights
from paceline.loader.discovery import find_checkpoints
from paceline.loader.memory_plan import MemoryBudget
from paceline.loader.mxfp4 import Mxfp4Weights
from paceline.sharding import Shard
from tests.checkpoints import GPT_OSS, byte_tokenizer, write_checkpoint
from tests.engines import random_prompt
from tests.gguf_files import with_weights
from tests.loader.test_gguf import open_weights
from tests.loader.test_loading import refusal
from tests.models.logits import oracle_logits, our_logits
from tests.quantized_checkpoints import to_mxfp4

TOKENS = random_prompt(30)
EXPERTS = "model.layers.0.mlp.experts."
# The published configs, without the settings that are transformers' defaults. They name no dtype.
PUBLISHED = {"model_type": "gpt_oss", "experts_per_token": 4, "initial_context_length": 4096}
PUBLISHED |= {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Every expert is active, since rounded activations would send many of these random tokens to another."""
    root = tmp_path_factory.mktemp("mxfp4")
    original = write_checkpoint(root / "original", **GPT_OSS | {"num_experts_per_tok": 4, "num_hidden_layers": 1})
    with_weights(original, root / "dequantized", to_mxfp4(original, root / "model"))
    return root / "model"


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({"backend": "reference"}, 1e-5), ({}, 0.03), pytest.param({"device": "cuda"}, 0.03, marks=pytest.mark.cuda)],
)
def test_logits(model, options, tolerance):
    expected = oracle_logits(model.with_name("dequantized"), TOKENS)
    assert np.linalg.norm(our_logits(model, TOKENS, **options) - expected) < tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("name", ["model", "dequantized"])
def test_any_rows_of_an_interleaved_stack_have_their_exact_values(model, name, monkeypatch):
    monkeypatch.setattr(Mxfp4Weights, "block_elements", 64 * 7)
    checkpoint, stored = open_weights(model.with_name(name), quantization="int8")
    assert checkpoint.inventory.main_format == {"model": "mxfp4", "dequantized": "int8"}[name]
    stack = load_file(model.with_name("dequantized") / "model.safetensors")[f"{EXPERTS}gate_up_proj"]
    actual = torch.cat(list(stored.matrix(f"{EXPERTS}2.up_proj.weight", 96, 64, range(33, 50))))
    assert torch.equal(actual, stack[2, :, 1::2].T[33:50])


@pytest.mark.parametrize(
    ("suffix", "damage", "words"),
    [
        ("scales", None, "does not have MXFP4 blocks"),
        ("blocks", None, "lacks the tensor"),
        ("scales", lambda tensor: tensor[..., 1:], "does not have MXFP4 blocks"),
        ("scales", lambda tensor: tensor.float(), "does not have MXFP4 blocks"),
        ("blocks", lambda tensor: tensor[..., 8:], "does not have MXFP4 blocks"),
        ("scales", lambda tensor: tensor | 255, "holds NaN"),
    ],
)
def test_a_damaged_tensor_is_named(model, tmp_path, suffix, damage, words):
    tensors = load_file(model / "model.safetensors")
    tensor = tensors.pop(name := f"{EXPERTS}down_proj_{suffix}")
    if damage:
        tensors[name] = damage(tensor).contiguous()
    message = refusal(with_weights(model, tmp_path / "model", tensors))
    assert words in message
    assert f"{EXPERTS}0.down_proj" in message


def test_the_20b_is_planned_at_its_size_and_split_into_whole_blocks(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED | {"num_hidden_layers": 24, "num_local_experts": 32}))
    byte_tokenizer().save_pretrained(tmp_path)
    options, backend = EngineOptions(draft=("none",)), CpuBackend(1)
    checkpoints = find_checkpoints(str(tmp_path), options, backend)
    target = checkpoints.target
    assert target.weight_bytes(backend) == pytest.approx(13.76e9, rel=0.02)  # the size of its files
    assert MemoryBudget(checkpoints, options, backend, 24 * 2**30).target_pages() * 16 >= 131_072
    with pytest.raises(ModelError, match="does not fit in memory"):
        MemoryBudget(checkpoints, options, backend, 12 * 2**30)
    shapes = list_weights(target.spec, target.formats, Shard(3, 8)).shapes()
    assert all(shape.columns is None and shape.inputs % 32 == 0 for (shape, *_), _ in shapes)
