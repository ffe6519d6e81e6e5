"""Logits against transformers."""

import numpy as np
import pytest
import torch

from tests.checkpoints import (
    FULL,
    GEMMA3,
    GEMMA4,
    GEMMA4_EDGE,
    GEMMA4_MOE,
    GPT_OSS,
    MOE,
    QWEN35,
    QWEN35_MOE,
    SLIDING,
    edited_copy,
    write_checkpoint,
)
from tests.engines import REAL_MODEL, greedy, load, random_prompt, runtime_with
from tests.models.logits import oracle_logits, our_logits

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
WINDOW = {"use_sliding_window": True, "sliding_window": 21, "num_hidden_layers": 3}
SMOLLM3 = {"family": "smollm3", "num_hidden_layers": 4, "pad_token_id": None}
MINISTRAL3_ROPE = {"original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.3, "mscale": 1.0}
MINISTRAL3_ROPE |= {"mscale_all_dim": 1.0, "factor": 16.0}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.3, "logits_scaling": 2.0, "attention_multiplier": 0.1}
GRANITE4 = GRANITE | {"family": "granitemoehybrid", "layer_types": ["attention"] * 2, "num_local_experts": 0}
GRANITE4 |= {"num_hidden_layers": 2, "shared_intermediate_size": 104, "num_experts_per_tok": 0}
OLMO = {"pad_token_id": None}
PHI3 = {"family": "phi3", "pad_token_id": None}
FACTORS = {"long_factor": [1.0, 1.5, 2.0, 4.0, 7.0, 9.0], "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5]}
LONG_ROPE = {"rope_parameters": {"rope_type": "longrope", **FACTORS}, "partial_rotary_factor": 0.75}
LONG_ROPE |= {"original_max_position_embeddings": 32}
FAMILIES = {
    "llama2": {"num_key_value_heads": 4},
    "llama-biases": {"attention_bias": True, "mlp_bias": True},
    "llama-gelu": {"hidden_act": "gelu_pytorch_tanh"},
    "llama-linear": {"rope_parameters": {"rope_type": "linear", "factor": 2.0}},
    "llama3-sharded": {
        "rope_parameters": LLAMA3 | {"rope_theta": 5e5, "original_max_position_embeddings": 64},
        "shard": "40KB",
        "dtype": torch.bfloat16,
    },
    "smollm2": {"tie_word_embeddings": True, "hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3},
    "smollm3": SMOLLM3,
    "smollm3-window": SMOLLM3 | {"use_sliding_window": True, "sliding_window": 21, "no_rope_layers": [0, 1, 1, 0]},
    "qwen2": {"family": "qwen2", "dtype": torch.float16},
    "qwen2-yarn": {"family": "qwen2", "rope_parameters": YARN | {"rope_theta": 1e6}},
    "qwen2-window": WINDOW | {"family": "qwen2", "max_window_layers": 1},
    "qwen3-window": WINDOW
    | {"family": "qwen3", "layer_types": ["sliding_attention", "full_attention"] * 2}
    | {"num_hidden_layers": 4, "head_dim": 16},
    # Every expert is active, since int8's rounding would send many of these random tokens to another.
    "qwen3-moe-window": MOE | WINDOW | {"hidden_act": "gelu_pytorch_tanh", "num_experts_per_tok": 6},
    "qwen3": {"family": "qwen3", "head_dim": 32, "tie_word_embeddings": True},
    "qwen3-yarn": {
        "family": "qwen3",
        "head_dim": 24,
        "rope_parameters": YARN | {"beta_fast": 4.0, "truncate": False, "mscale": 1.0, "mscale_all_dim": 0.5},
    },
    "qwen3-moe": MOE | {"norm_topk_prob": True, "head_dim": 32},
    "qwen3-moe-mixed": MOE | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    "mistral": {"family": "mistral", "sliding_window": 21},
    "ministral": {"family": "ministral", "sliding_window": 21, "layer_types": [FULL, SLIDING], "head_dim": 24},
    "ministral3": {"family": "ministral3", "head_dim": 24, "rope_parameters": YARN | MINISTRAL3_ROPE},
    "phi3": PHI3 | {"sliding_window": 21},
    "phi4-mini": PHI3 | LONG_ROPE | {"tie_word_embeddings": True},
    "granite": GRANITE | {"family": "granite", "attention_bias": True, "rms_norm_eps": 0.1},
    "granite-moe": GRANITE | {"family": "granitemoe", "num_local_experts": 6, "num_experts_per_tok": 5},
    "granite4": GRANITE4 | {"position_embedding_type": "rope", "tie_word_embeddings": True},
    "granite4-nope": GRANITE4,
    "olmo2": OLMO | {"family": "olmo2", "attention_bias": True},
    "olmo3": OLMO | {"family": "olmo3", "sliding_window": 21, "layer_types": [SLIDING, FULL], "rope_scaling": YARN},
    "gemma3": GEMMA3 | {"norms": 0.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gemma4-wide-heads": GEMMA4 | {"global_head_dim": 512, "norms": 0.3},
    "gemma4-edge": GEMMA4_EDGE,
    "gemma4-moe": GEMMA4_MOE,
    "gemma4-unified": GEMMA4 | {"family": "gemma4_unified_text", "attention_k_eq_v": True},
    "gpt-oss": GPT_OSS,
    "qwen3.5": QWEN35 | {"attention_bias": True},
    "qwen3.5-yarn": QWEN35 | {"rope_parameters": {**YARN}, "linear_num_value_heads": 2, "linear_conv_kernel_dim": 3},
    "qwen3.5-moe": QWEN35_MOE | {"num_experts_per_tok": 5},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_tiny_checkpoints(tmp_path, family):
    folder, tokens = write_checkpoint(tmp_path, **FAMILIES[family]), random_prompt(150)
    expected = oracle_logits(folder, tokens)
    assert ("sharded" in family) == (folder / "model.safetensors.index.json").exists()
    for backend in "auto", "reference":
        np.testing.assert_allclose(our_logits(folder, tokens, backend=backend), expected, atol=5e-4)
        rounded = our_logits(folder, tokens, backend=backend, quantization="int8", kv_cache_dtype="auto")
        assert np.linalg.norm(rounded - expected) < 0.12 * np.linalg.norm(expected)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "family",
    [
        "llama-biases",
        "smollm2",
        "smollm3",
        "qwen3-yarn",
        "ministral3",
        "phi4-mini",
        "olmo3",
        "gemma4-edge",
        "gemma4-moe",
        "gpt-oss",
        "qwen3.5-moe",
    ],
)
def test_tiny_checkpoints_on_cuda(tmp_path, family):
    folder, tokens = write_checkpoint(tmp_path, **FAMILIES[family]), random_prompt(40)
    np.testing.assert_allclose(our_logits(folder, tokens, device="cuda"), oracle_logits(folder, tokens), atol=5e-4)


@pytest.mark.cuda
@pytest.mark.parametrize("quantization", ["none", "int8"])
def test_bfloat16_on_cuda(tmp_path, quantization):
    folder, tokens = write_checkpoint(tmp_path, dtype=torch.bfloat16), random_prompt(40)
    actual = our_logits(folder, tokens, device="cuda", quantization=quantization, kv_cache_dtype="auto")
    expected = oracle_logits(folder, tokens)
    assert np.linalg.norm(actual - expected) < (0.05 if quantization == "none" else 0.12) * np.linalg.norm(expected)


def test_long_rope_has_its_short_factors_if_the_context_is_short(tmp_path):
    folder, tokens = write_checkpoint(tmp_path, **FAMILIES["phi4-mini"]), random_prompt(31)
    expected = oracle_logits(folder, tokens)
    np.testing.assert_allclose(our_logits(folder, tokens, max_model_len=32), expected, atol=5e-4)
    assert np.abs(our_logits(folder, tokens, max_model_len=33) - expected).max() > 0.1


def test_a_rope_override_in_the_old_spelling_keeps_the_base(tmp_path):
    folder, tokens = write_checkpoint(tmp_path / "base", rope_parameters={"rope_theta": 500.0}), random_prompt(100)
    stretched = edited_copy(folder, tmp_path / "yarn", rope_parameters=YARN | {"rope_theta": 500.0})
    actual = our_logits(folder, tokens, hf_overrides={"rope_scaling": YARN})
    np.testing.assert_allclose(actual, oracle_logits(stretched, tokens), atol=5e-4)


def test_yarn_lengthens_the_context(tiny):
    overrides = {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}}
    assert runtime_with(tiny, hf_overrides=overrides).input_processor.max_model_len == 1024


@pytest.mark.real_model
def test_smollm2():
    llm = load(REAL_MODEL, draft="lookup")
    (result,) = llm.chat([{"role": "user", "content": "What is the capital of France?"}], greedy(40))
    tokens = result.prompt_token_ids + result.token_ids
    expected = oracle_logits(REAL_MODEL, tokens)
    np.testing.assert_allclose(our_logits(REAL_MODEL, tokens), expected, atol=2e-3)
    assert result.token_ids == expected.argmax(1)[len(result.prompt_token_ids) - 1 : -1].tolist()
    assert "Paris" in result.text
    assert result.finish_reason == "stop"


def test_a_granite_mixture_with_float_weights_keeps_its_kv_unrounded(tmp_path):
    folder, tokens = write_checkpoint(tmp_path, **FAMILIES["granite-moe"], dtype=torch.bfloat16), random_prompt(150)
    exact = our_logits(folder, tokens)
    assert np.array_equal(our_logits(folder, tokens, kv_cache_dtype="auto"), exact)
    assert not np.array_equal(our_logits(folder, tokens, kv_cache_dtype="float16"), exact)
    assert runtime_with(folder, draft="none", quantization="int8").loaded.checkpoints[0].kv_format == "float16"
