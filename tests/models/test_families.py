"""What a family may describe: its own settings for each layer, its own tensor names, and its own layer."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from paceline import ModelError, OptionError
from paceline.backends.cpu.backend import CpuBackend
from paceline.backends.reference import ReferenceBackend
from paceline.build import load_models
from paceline.config import EngineOptions
from paceline.distributed.shard import TensorParallelGroup
from paceline.loader.discovery import find_checkpoints
from paceline.models.family import Family
from paceline.models.layers import DecoderLayer
from paceline.models.registry import FAMILIES
from paceline.models.spec import TensorNames
from paceline.models.weight_loader import WeightFormats
from tests.checkpoints import MOE, write_checkpoint
from tests.engines import ScriptedDrafter, assert_idle, complete, endless, load, random_prompt, runtime_with
from tests.models.logits import oracle_logits, oracle_model, our_logits, runner_logits

TOKENS = random_prompt(40)


class NormedOutputLayer(DecoderLayer):
    def __init__(self, weights, model, index, prefix):
        super().__init__(weights, model, index, prefix)
        self.output_norm = weights.norm(prefix + "output_norm", model.hidden_size, model.norm_epsilon)

    def forward(self, context, hidden_states, output_rows):
        return context.backend.normalize(super().forward(context, hidden_states, output_rows), self.output_norm)


class Invented(Family):
    """Granite's config, whose softmax scale is a setting, with other tensor names and a norm after each layer."""

    architecture = "GraniteForCausalLM"
    names = TensorNames(layers="blocks.", query="attn.wq")
    layer_class = NormedOutputLayer

    def attention(self, index):
        return replace(super().attention(index), scale=self.config.attention_multiplier)


def test_a_family_is_one_class_and_one_registry_entry(tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "granite", f"{__name__}:Invented")
    folder = write_checkpoint(tmp_path, "granite", attention_multiplier=0.4)
    oracle, norm = oracle_model(folder), torch.rand(64, generator=torch.Generator().manual_seed(0)) + 0.5
    for layer in oracle.model.layers:
        layer.register_forward_hook(lambda _, inputs, output: torch.rms_norm(output, [64], norm, 1e-6))
    expected = oracle(torch.tensor([TOKENS])).logits[0].numpy()

    path = folder / "model.safetensors"
    renamed = {
        name.replace("model.layers.", "blocks.").replace("self_attn.q_proj", "attn.wq"): tensor.clone()
        for name, tensor in load_file(path).items()
    }
    del oracle  # it maps the file
    save_file(renamed, path)
    with pytest.raises(ModelError, match=r"lacks the tensor blocks\.0\.output_norm\.weight"):
        load(folder)
    save_file(renamed | {f"blocks.{index}.output_norm.weight": norm.clone() for index in range(2)}, path)
    for backend in "auto", "reference":
        np.testing.assert_allclose(our_logits(folder, TOKENS, backend=backend), expected, atol=5e-4)


def load_with_formats(folder, backend, by_tensor):
    options = EngineOptions(draft=("none",), quiet=True)
    checkpoints = find_checkpoints(str(folder), options, backend)
    target = replace(checkpoints.target, formats=WeightFormats("float32", by_tensor))
    return load_models(replace(checkpoints, target=target), options, backend, TensorParallelGroup()).models[0]


@pytest.mark.parametrize("backend", [ReferenceBackend, lambda: CpuBackend(1)], ids=["reference", "native"])
def test_each_tensor_has_its_own_format(tmp_path, backend):
    folder = write_checkpoint(tmp_path, attention_bias=True)
    formats = {"model.layers.0.self_attn.k_proj": "bfloat16", "model.layers.1.mlp.down_proj": "bfloat16"}
    formats |= {"model.layers.1.self_attn.v_proj": "float16", "lm_head": "bfloat16"}
    formats |= {"model.layers.0.mlp.up_proj": "bfloat16"}
    oracle = oracle_model(folder)
    unrounded = oracle(torch.tensor([TOKENS])).logits[0].numpy()
    for name, weight_format in formats.items():
        matrix = oracle.get_submodule(name).weight
        matrix.data = matrix.to(getattr(torch, weight_format)).float()
    expected = oracle(torch.tensor([TOKENS])).logits[0].numpy()
    assert np.abs(expected - unrounded).max() > 1e-2
    np.testing.assert_allclose(
        runner_logits(load_with_formats(folder, backend(), formats), TOKENS), expected, atol=5e-4
    )


def test_the_experts_of_a_layer_must_share_a_format(tmp_path):
    folder = write_checkpoint(tmp_path, **MOE)
    with pytest.raises(ModelError, match=r"experts\.1\.up_proj must have the format of .*experts\.0\.up_proj"):
        load_with_formats(folder, ReferenceBackend(), {"model.layers.0.mlp.experts.1.up_proj": "int8"})


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    layer_types = ["sliding_attention", "full_attention", "sliding_attention"]
    settings = {"use_sliding_window": True, "sliding_window": 5, "layer_types": layer_types, "num_hidden_layers": 3}
    return write_checkpoint(tmp_path_factory.mktemp("windowed"), "qwen2", **settings)


def test_layers_with_the_same_spec_share_a_cache_group(windowed):
    layout = runtime_with(windowed, draft="none").engine.runner.kv_cache.layout
    assert [(group.spec.sliding_window, group.shape.num_layers) for group in layout.groups] == [(5, 2), (None, 1)]
    assert layout.places == [(0, 0), (1, 0), (0, 1)]


def test_trees_and_the_prefix_cache_work_in_every_group(windowed):
    """The decoys come first in each tree, so the accepted path's KV must be moved in both groups."""
    (alone,) = load(windowed, draft="none").generate(TOKENS, endless(40, logprobs=0))
    text = TOKENS + alone.token_ids
    assert alone.token_ids == oracle_logits(windowed, text).argmax(1)[39:-1].tolist()
    runtime = runtime_with(windowed, ScriptedDrafter([text, text], ["bushy"]), draft_tokens=12)
    cold, cached = (complete(runtime, [TOKENS], [endless(40, logprobs=0)])[0] for _ in range(2))
    assert cold.logprobs == cached.logprobs == alone.logprobs
    assert cached.num_cached_tokens == 32
    assert cached.speculation.num_accepted_draft_tokens > 30
    assert_idle(runtime)


@pytest.mark.parametrize("option", [{"verify": "partial"}, {"kv_offload": "folder"}])
def test_a_sliding_window_rules_out_partial_verification_and_offloading(windowed, tmp_path, monkeypatch, option):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(OptionError, match=f"full attention in every layer.*leave out {next(iter(option))}"):
        load(windowed, **option)
