"""A model that cannot be used gets one line with the cause and the remedy."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import paceline
from paceline import ModelError, OptionError, SamplingParams
from tests.checkpoints import edited_copy, write_checkpoint
from tests.engines import endless, greedy, load, random_prompt, runtime_with
from tests.gguf_files import as_gguf
from tests.heads import write_head
from tests.hub import files_in
from tests.models.logits import oracle_logits, runner_logits


def refusal(model, kind=ModelError, **options):
    with pytest.raises(kind) as caught:
        load(model, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "gpt2"}, "(model_type 'gpt2'); Paceline runs Gemma3ForCausalLM, Gemma4ForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "is for reranking"),
        ({"architectures": ["LlamaForTokenClassification"]}, "LlamaForTokenClassification"),
        ({"rms_norm_eps": -1.0}, "rms_norm_eps"),
        ({"rope_parameters": {"rope_theta": 0}}, "rope_theta must be a number above 0"),
        ({"rope_parameters": {"rope_theta": float("nan")}}, "rope_theta must be a number above 0"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 0.0}}, "factor must be a number above 0"),
        (
            {
                "model_type": "smollm3",
                "architectures": None,
                "layer_types": ["full_attention"] * 2,
                "no_rope_layers": [1],
            },
            "no_rope_layers must have an entry for each layer",
        ),
        ({"dual_chunk_attention_config": {"a": 1}}, "has dual_chunk_attention_config"),
        ({"num_hidden_layers": "two"}, "num_hidden_layers"),
        ({"num_key_value_heads": 3}, "multiple of num_key_value_heads"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"intermediate_size": 100}, "has the shape [104, 64] where its config needs [100, 64]"),
        ({"intermediate_size": 2**23, "num_hidden_layers": 1000}, "does not fit in memory"),
    ],
)
def test_a_config_that_cannot_run(tiny, tmp_path, changes, words):
    assert words in refusal(edited_copy(tiny, tmp_path / "model", **changes))


@pytest.mark.parametrize(
    ("changes", "named", "supported"),
    [
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type 'dynamic'", "linear, llama3, yarn"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'", "silu, gelu_pytorch_tanh"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5", "rope types"),
        ({"rope_parameters": {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta 0.1", "rope types"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping 50.0", "causal attention"),
        ({"is_causal": False}, "is_causal False", "causal attention"),
        ({"no_rope_layers": [1, 0]}, "no_rope_layers [1, 0]", "causal attention"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types 'sliding_attention'", "full_attention"),
        (
            {"model_type": "qwen2", "architectures": None, "layer_types": ["linear_attention"] * 2},
            "layer_types 'linear_attention'",
            "full_attention, sliding_attention",
        ),
    ],
)
def test_a_config_key_that_would_change_the_result_is_named(tiny, tmp_path, changes, named, supported):
    problem, _, remedy = refusal(edited_copy(tiny, tmp_path / "model", **changes)).partition("; it supports")
    assert named in problem
    assert supported in remedy


def test_keys_that_change_nothing_are_passed_over(tiny, tmp_path, plain):
    harmless = {"rope_interleaved": False, "attn_logit_softcapping": None, "unsloth_version": "1", "logit_scale": 1.0}
    harmless |= {
        "use_qk_norm": True,
        "sliding_window": 8,
        "use_sliding_window": False,
        "layer_types": ["full_attention"] * 2,
    }
    llm = load(edited_copy(tiny, tmp_path / "model", **harmless), draft="none")
    assert llm.generate("a", endless(20))[0].token_ids == plain.generate("a", endless(20))[0].token_ids


@pytest.mark.parametrize(
    "changes", [{"dual_chunk_attention_config": {"chunk_size": 128, "local_size": 28}}, {"sliding_window": 100}]
)
def test_a_key_that_changes_attention_only_in_a_long_context_limits_the_context(tiny, tmp_path, capsys, changes):
    folder, (key,) = edited_copy(tiny, tmp_path / "model", **changes), changes
    assert len(paceline.LLM(folder, draft="none").generate([5], endless(None))[0].token_ids) == 99
    assert f"limited to 100 tokens: its config has {key}" in capsys.readouterr().err
    assert key in refusal(folder, OptionError, max_model_len=101)


@pytest.mark.parametrize("filename", ["model.safetensors", "config.json", "tokenizer.json", "generation_config.json"])
@pytest.mark.parametrize("kept", [0, 0.01, 0.9])
def test_a_cut_off_file(tiny, tmp_path, filename, kept):
    path = shutil.copytree(tiny, tmp_path / "model") / filename
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    message = refusal(path.parent)
    assert filename.removesuffix(".json") in message
    assert "download it again" in message


@pytest.mark.parametrize("filename", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_missing_file(tiny, tmp_path, filename):
    folder = shutil.copytree(tiny, tmp_path / "model", ignore=shutil.ignore_patterns(filename))
    assert f"has no {filename}" in refusal(folder)


def test_shards_must_be_present_and_beside_the_index(tmp_path):
    folder = write_checkpoint(tmp_path / "model", shard="40KB")
    outside = edited_copy(folder, tmp_path / "outside", "model.safetensors.index.json", weight_map={"a": "../a"})
    assert "beside it" in refusal(outside)
    shard = max(folder.glob("*.safetensors"))
    shard.unlink()
    assert f"has no {shard.name}" in refusal(folder)


STALE_INDEX = '{"weight_map": {"a": "model-00001-of-00002.safetensors"}}'


@pytest.mark.parametrize(("index", "on_hub"), [(STALE_INDEX, False), (STALE_INDEX, True), ('{"weight_m', False)])
def test_an_index_that_is_left_over_beside_the_whole_file_is_passed_over(tiny, tmp_path, hub, plain, index, on_hub):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "model.safetensors.index.json").write_text(index)
    hub.files = files_in(folder)
    llm = load("a/b" if on_hub else folder, draft="none")
    assert llm.generate("a", endless(5))[0].token_ids == plain.generate("a", endless(5))[0].token_ids


def test_shards_that_are_left_over_lose_to_the_whole_file_and_a_damaged_index_is_named(tiny, tmp_path, plain):
    write_checkpoint(tmp_path, shard="40KB", noise=0.5)
    shutil.copy(tiny / "model.safetensors", tmp_path)
    assert load(tmp_path).generate("a", endless(9))[0].token_ids == plain.generate("a", endless(9))[0].token_ids
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_m')
    assert refusal(tmp_path).startswith(f"model.safetensors.index.json of {tmp_path} is damaged")


@pytest.mark.parametrize("on_hub", [False, True])
def test_an_adapter_beside_a_draft_head_is_not_passed_over(tiny, tmp_path, hub, on_hub):
    write_head(tmp_path)
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    hub.files, name = files_in(tmp_path), "a/b" if on_hub else tmp_path
    message = refusal(tiny, draft=name)
    assert message.startswith(f"{name} has an adapter (adapter_config.json)")
    assert not any(name.endswith(".safetensors") for name in hub.fetched)


def test_an_adapters_folder_serves_as_a_tokenizer(tiny, tmp_path, plain):
    folder = shutil.copytree(tiny, tmp_path / "adapter", ignore=shutil.ignore_patterns("config.json", "model.*"))
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    llm = load(tiny, tokenizer=str(folder), draft="none")
    assert llm.generate("a", endless(5))[0].token_ids == plain.generate("a", endless(5))[0].token_ids


def test_a_name_that_is_no_model(tiny):
    assert "neither a folder nor a model" in refusal("/no/such/folder")
    assert "neither a folder nor a model" in refusal("~no-such-user/a/model")
    assert "is a file" in refusal(tiny / "config.json")


@pytest.mark.parametrize(("old", "new", "is_translated"), [('"a":', '"aa":', True), ("<|turn|>", "<|spare|>", False)])
def test_a_drafter_is_translated_unless_only_the_names_of_special_tokens_differ(
    tiny, tmp_path, old, new, is_translated
):
    drafter = edited_copy(tiny, tmp_path / "drafter")
    for name in "tokenizer.json", "tokenizer_config.json":
        (drafter / name).write_text((drafter / name).read_text().replace(old, new))
    assert ("through text" in runtime_with(tiny, draft=drafter).description) == is_translated


def test_a_drafter_whose_tokens_have_no_bytes_is_refused(tiny, tmp_path):
    pieces = {"type": "WordLevel", "vocab": {"<|end|>": 0, "<|turn|>": 1, "word": 2}, "unk_token": "word"}
    drafter = edited_copy(tiny, tmp_path / "drafter", "tokenizer.json", model=pieces, decoder=None, pre_tokenizer=None)
    assert f"that of {drafter} cannot be translated" in refusal(tiny, draft=drafter)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"quantisation": "int8"}, "did you mean 'quantization'"),
        ({"quantization": "int3"}, "one of none, int8"),
        ({"threads": 0}, "threads must be"),
        ({"threads": True}, "threads must be"),
        ({"draft_tokens": "many"}, "auto or a whole number"),
        ({"draft": ["none", "lookup"]}, "merge lookup with one model"),
        ({"draft": 3}, "draft must be"),
        ({"enable_prefix_caching": "no"}, "true or false"),
        ({"max_model_len": 257}, "limit of 256"),
        ({"kv_cache_memory_bytes": 100}, "one page"),
        ({"kv_cache_memory_bytes": 2**60}, "memory left"),
        ({"hf_overrides": {"rope_scalng": None}}, "did you mean 'rope_scaling'"),
        ({"device": "cuda", "backend": "avx2"}, "is for a CPU"),
        ({"device": "cuda", "kv_offload": "folder"}, "must be cpu for a model on a GPU"),
        ({"tensor_parallel_size": 5}, "at most 4"),
        ({"tensor_parallel_size": 2, "kv_offload": "folder"}, "leave one out"),
    ],
)
def test_a_bad_option(tiny, options, words):
    assert words in refusal(tiny, OptionError, **options)


def test_dummy_weights_need_no_weights_file(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    assert len(load(folder, load_format="dummy").generate("a", endless(5))[0].token_ids) == 5


def test_the_tokens_that_a_model_suppresses_are_never_sampled(tiny, tmp_path, plain):
    (usual,) = plain.generate("a", greedy(20))
    suppressed = sorted(set(usual.token_ids))
    folder = edited_copy(tiny, tmp_path / "model", "generation_config.json", suppress_tokens=suppressed)
    file = as_gguf(tiny, tmp_path / "model.gguf", metadata={"tokenizer.ggml.suppress_tokens": suppressed})
    for model in folder, file:
        (result,) = load(model).generate("a", greedy(20, logit_bias={3: 1}))
        assert not set(result.token_ids) & set(suppressed)


def test_sampling_defaults_come_from_the_generation_config(tiny, tmp_path, plain):
    stated = {"temperature": 0.5, "top_k": 4, "top_p": 0.8, "repetition_penalty": 1.3}
    llm = load(edited_copy(tiny, tmp_path / "model", "generation_config.json", max_new_tokens=30, **stated))

    def tokens(model, **settings):
        return model.generate("a", SamplingParams(seed=1, ignore_eos=True, **settings))[0].token_ids

    assert tokens(llm) == tokens(plain, max_tokens=30, **stated) != tokens(plain, max_tokens=30)
    assert tokens(llm, temperature=1, top_k=0, top_p=1, repetition_penalty=1) == tokens(plain, max_tokens=30)


def with_tensors(model, folder, changes, **config):
    """A copy of the model in which these tensors are added or replaced, or removed where the value is None."""
    path = edited_copy(model, folder, **config) / "model.safetensors"
    tensors = load_file(model / path.name) | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, path)
    return folder


@pytest.mark.parametrize(
    ("name", "value", "quantization"),
    [
        ("model.layers.1.mlp.down_proj.weight", "nan", "int8"),
        ("model.layers.0.self_attn.k_proj.weight", "-inf", "none"),
        ("model.embed_tokens.weight", "inf", "int8"),
        ("model.norm.weight", "nan", "none"),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_weight_that_is_not_finite_is_named(tiny, tmp_path, name, value, quantization, dtype):
    tensor = load_file(tiny / "model.safetensors")[name].to(dtype)
    tensor.view(-1)[37] = float(value)
    message = refusal(with_tensors(tiny, tmp_path / "model", {name: tensor}), quantization=quantization)
    assert message.startswith(name)
    assert "NaN or infinity" in message


def test_a_weight_that_overflows_float16_is_named(tiny, tmp_path):
    name = "model.layers.0.mlp.gate_proj.weight"
    folder = with_tensors(tiny, tmp_path / "model", {name: load_file(tiny / "model.safetensors")[name] * 2**24})
    assert refusal(folder, dtype="float16").startswith(f"{name} has values too large for float16")


def test_a_tensor_that_differs_between_two_shards_is_named(tmp_path):
    first, *_, last = sorted(write_checkpoint(tmp_path, shard="40KB").glob("*.safetensors"))
    name, tensor = load_file(first).popitem()
    tensors = {key: value.clone() for key, value in load_file(last).items()}
    save_file(tensors | {name: tensor}, last)
    load(tmp_path)
    save_file(tensors | {name: tensor + 1}, last)
    assert refusal(tmp_path).startswith(f"{name} of {tmp_path} is in both")


def test_logits_that_overflow_fail_the_request(tiny, tmp_path):
    huge = {"model.norm.weight": torch.full((64,), 3e38), "lm_head.weight": torch.full((258, 64), 3e38)}
    with pytest.raises(paceline.PacelineError, match="finite logit"):
        load(with_tensors(tiny, tmp_path / "model", huge)).generate("a", endless(5))


@pytest.mark.parametrize(
    ("tensors", "config", "named"),
    [
        ({}, {"num_hidden_layers": 1}, "model.layers.1.input_layernorm.weight"),
        ({"model.layers.0.self_attn.q_proj.bias": torch.ones(64)}, {}, "model.layers.0.self_attn.q_proj.bias"),
        ({"model.layers.1.self_attn.q_norm.weight": torch.ones(16)}, {}, "model.layers.1.self_attn.q_norm.weight"),
        ({"model.layers.0.mlp.up_proj.bias": torch.tensor(1.0)}, {}, "model.layers.0.mlp.up_proj.bias"),
        ({"lm_head.bias": torch.ones(258)}, {}, "lm_head.bias"),
    ],
)
def test_a_tensor_that_the_config_has_no_place_for_is_named(tiny, tmp_path, tensors, config, named):
    assert f"has the tensor {named}," in refusal(with_tensors(tiny, tmp_path / "model", tensors, **config))


def test_spare_tensors_that_change_nothing_are_passed_over(tiny, tmp_path, plain):
    spare = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8), "score.weight": torch.ones(1, 64)}
    spare["model.layers.0.self_attn.o_proj.bias"] = torch.zeros(64)
    for name in "k_scale", "q_scale", "v_zero_point", "attn.prob_scale":
        spare[f"model.layers.0.self_attn.{name}"] = torch.tensor(0.5)
    llm = load(with_tensors(tiny, tmp_path / "model", spare), draft="none")
    assert llm.generate("a", endless(20))[0].token_ids == plain.generate("a", endless(20))[0].token_ids


@pytest.mark.parametrize("stored", ["different", "equal", "only lm_head"])
def test_a_config_that_says_tied_is_read_as_transformers_reads_it(tiny, tmp_path, stored):
    embedding = load_file(tiny / "model.safetensors")["model.embed_tokens.weight"]
    changes = {"equal": {"lm_head.weight": embedding.clone()}, "only lm_head": {"model.embed_tokens.weight": None}}
    folder = with_tensors(tiny, tmp_path / "model", changes.get(stored, {}), tie_word_embeddings=True)
    runner, tokens = runtime_with(folder, draft="none").engine.runner, random_prompt(20)
    np.testing.assert_allclose(runner_logits(runner, tokens), oracle_logits(folder, tokens), atol=5e-4)
    assert runner.decoder.spec.tied_embeddings == (stored != "different")
