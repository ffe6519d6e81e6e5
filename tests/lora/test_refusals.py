"""An adapter that cannot be applied whole is refused at start, by the name of the cause."""

import json
import os

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from paceline import ModelError, OptionError
from paceline.config import EngineOptions
from tests.adapters import CONFIG, WEIGHTS, write_adapter
from tests.checkpoints import edited_copy, write_checkpoint
from tests.engines import endless, greedy, load
from tests.gguf_files import write_gguf
from tests.hub import files_in

Q = "model.layers.1.self_attn.q_proj"
A, B = f"{Q}.lora_A.weight", f"{Q}.lora_B.weight"


def refusal(model, adapter):
    with pytest.raises(ModelError) as caught:
        load(model, lora_modules={"a": adapter}, draft="none")
    assert str(adapter) in str(caught.value)
    return str(caught.value)


BAD_ADAPTERS = {
    "use_dora = True (DoRA)": {"use_dora": True},
    "modules_to_save = ['lm_head']": {"modules_to_save": ["lm_head"]},
    "trainable_token_indices": {"trainable_token_indices": [5]},
    "peft_type = 'IA3'": {"peft_type": "IA3", "feedforward_modules": ["down_proj"]},
    "task_type = 'SEQ_CLS'": {"task_type": "SEQ_CLS"},
    "init_lora_weights = 'pissa'": {"init_lora_weights": "pissa"},
    "alora_invocation_tokens": {"alora_invocation_tokens": [5]},
    "use_a_later_variant": {"use_a_later_variant": True},
    "as bias gives": {"bias": "all", "tensors": {f"{Q}.base_layer.bias": torch.ones(64)}},
    "as modules_to_save gives": {"tensors": {"model.norm.weight": torch.ones(64)}},
    "added tokens (260 rows": {"tensors": {"lm_head.weight": torch.ones(260, 64)}},
    "weights of its own for lm_head": {"tensors": {"lm_head.base_layer.weight": torch.ones(258, 64)}},
    "adapters on experts (target_parameters": {
        "target_parameters": ["mlp.experts.down_proj"],
        "tensors": {"model.layers.0.mlp.experts.lora_A.weight": torch.ones(8, 64)},
    },
    "has the shape [64, 72] and not [64, 64]": {"tensors": {A: torch.ones(4, 72)}},
    "no matrix of that model": {"tensors": {one.replace("1", "2"): torch.ones(4, 4) for one in (A, B)}},
    f"it lacks {Q}": {"tensors": {A: None, B: None}},
    "it lacks lm_head": {"ends_too": True, "tensors": {f"lm_head.lora_{one}.weight": None for one in "AB"}},
    "it lacks model.layers.0.self_attn.q_proj": {
        "tensors": {one.replace("1", layer): None for one in (A, B) for layer in "01"}
    },
    "has no lora_B": {"tensors": {B: None}},
    "have the shapes [3, 64] and [64, 4]": {"tensors": {A: torch.ones(3, 64)}},
    "holds NaN": {"tensors": {A: torch.full([4, 64], torch.nan)}},
    "is int8": {"tensors": {A: torch.ones(4, 64, dtype=torch.int8)}},
    "r and rank_pattern give 8": {"rank_pattern": {"v_proj": 8}},
    "exclude_modules leave out": {"exclude_modules": ["v_proj"]},
    "layers_to_transform and exclude_modules leave out": {"layers_to_transform": [1]},
    "lora_alpha must be a number": {"lora_alpha": "16"},
    "alpha_pattern must be made of regular expressions": {"alpha_pattern": {"(": 1}},
    "the limit is 1,024": {"rank": 1025},
}


@pytest.mark.parametrize("cause", BAD_ADAPTERS)
def test_a_bad_peft_adapter(tiny, tmp_path, cause):
    assert cause in refusal(tiny, write_adapter(tmp_path, tiny, **BAD_ADAPTERS[cause]))


def test_damaged_and_missing_files(tiny, tmp_path):
    os.truncate(write_adapter(tmp_path, tiny) / WEIGHTS, 5000)
    assert "cut off or damaged" in refusal(tiny, tmp_path)
    (tmp_path / WEIGHTS).unlink()
    assert f"has no {WEIGHTS}" in refusal(tiny, tmp_path)
    (tmp_path / CONFIG).write_text("{")
    assert f"{CONFIG} of {tmp_path} is damaged" in refusal(tiny, tmp_path)
    assert f"has no {CONFIG}" in refusal(tiny, tiny)


def test_another_base_with_layers_of_the_same_shapes(tiny, tmp_path):
    other = edited_copy(tiny, tmp_path / "other", model_type="mistral")
    assert "whose model_type is mistral and not llama" in refusal(tiny, write_adapter(tmp_path / "a", other))


@pytest.mark.parametrize(
    ("trained_on", "given", "is_noticed"),
    [
        ("org/Tiny-1B", "Tiny-1B-Instruct", True),
        ("org/Tiny-1B-Base", "Tiny-1B", True),
        ("org/Tiny-1B-Instruct-bnb-4bit", "tiny-1b-instruct", False),
    ],
)
def test_another_tuning_of_the_base_is_noticed(tiny, tmp_path, capsys, trained_on, given, is_noticed):
    metadata = {"general.type": "adapter", "adapter.type": "lora"}
    metadata["general.base_model.0.repo_url"] = f"https://huggingface.co/{trained_on}"
    modules = {
        "peft": write_adapter(tmp_path / "a", tiny, base_model_name_or_path=trained_on),
        "gguf": write_gguf(tmp_path / "a.gguf", "llama", metadata, GGUF_PAIR),
    }
    load(edited_copy(tiny, tmp_path / given), lora_modules=modules, draft="none", quiet=False)
    assert " ".join(capsys.readouterr().err.split()).count(f"trained on {trained_on}.") == 2 * is_noticed


def test_only_a_token_that_is_in_no_text_may_be_added(tiny, tmp_path):
    (write_adapter(tmp_path, tiny) / "added_tokens.json").write_text('{"<|new|>": 258}')
    assert "added tokens (its base lacks '<|new|>'" in refusal(tiny, tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"pad_token": "<|new|>"}')
    assert load(tmp_path, draft="none").generate("a", endless(2))[0].finish_reason == "length"
    (tmp_path / "added_tokens.json").write_text('{"<image_soft_token>": 258}')  # as Gemma 3 has over its GGUF file
    load(tmp_path, draft="none")
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "<|new|>"}')
    assert "its base lacks its eos_token" in refusal(tiny, tmp_path)


def test_one_trained_row_in_a_copy_of_the_embedding_is_found(tiny, tmp_path):
    copy = load_file(tiny / "model.safetensors")["model.embed_tokens.weight"]
    copy[200] += 0.02
    adapter = write_adapter(tmp_path, tiny, tensors={"model.embed_tokens.weight": copy})
    assert "weights of its own for model.embed_tokens" in refusal(tiny, adapter)


GGUF_PAIR = {
    f"blk.0.attn_q.weight.lora_{one}": np.ones(shape, np.float32) for one, shape in [("a", (4, 64)), ("b", (64, 4))]
}
BAD_FILES = {
    "but no adapter": ({"general.type": "model"}, {}),
    "general.architecture is 'qwen2'": ({"general.architecture": "qwen2"}, {}),
    "Activated LoRA": ({"adapter.alora.invocation_tokens": [1]}, {}),
    "alpha is not a number": ({"adapter.lora.alpha": "8"}, {}),
    "has no lora_b": ({}, {"blk.0.attn_q.weight.lora_b": None}),
    "holds NaN": ({}, {"blk.0.attn_q.weight.lora_b": np.full((64, 4), np.nan, np.float32)}),
    "has the shape [32, 64]": ({}, {"blk.0.attn_q.weight.lora_b": np.ones((32, 4), np.float32)}),
    "the tensor blk.0.attn_norm.weight": ({}, {"blk.0.attn_norm.weight": np.ones(64, np.float32)}),
    "adapters on experts": ({}, {"blk.0.ffn_up_exps.weight.lora_a": np.ones((2, 4, 64), np.float32)}),
    "updates no matrix": ({}, dict.fromkeys(GGUF_PAIR)),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_gguf_file(tiny, tmp_path, cause):
    metadata = {"general.type": "adapter", "adapter.type": "lora"} | BAD_FILES[cause][0]
    architecture = metadata.pop("general.architecture", "llama")
    assert cause in refusal(
        tiny, write_gguf(tmp_path / "a.gguf", architecture, metadata, GGUF_PAIR | BAD_FILES[cause][1])
    )


@pytest.mark.parametrize(("base", "cause"), [(None, "has no base_model_name_or_path"), ("/no/base", "cannot be used")])
def test_an_adapter_as_the_model_needs_its_base(tiny, tmp_path, base, cause):
    with pytest.raises(ModelError, match=f"{cause}.*give its base as the model, and the adapter in lora_modules"):
        load(write_adapter(tmp_path, tiny, base_model_name_or_path=base))


def test_an_adapter_of_qlora_says_how_to_give_another_copy_of_its_base(tiny, tmp_path):
    base = edited_copy(tiny, tmp_path / "bnb", quantization_config={"quant_method": "bitsandbytes"})
    with pytest.raises(ModelError, match=r"bitsandbytes.*give its base as the model, and the adapter in lora_modules"):
        load(write_adapter(tmp_path / "a", tiny, base_model_name_or_path=str(base)))


def test_an_adapter_on_the_hub_is_not_passed_over(tiny, adapters, hub):
    hub.files, chat = files_in(adapters["org/b"]), [{"role": "user", "content": "Hi"}]
    (expected,) = load(adapters["org/b"], draft="none").chat(chat, endless(5))
    for model, modules, name in ("a/b", None, None), (tiny, {"b": "a/b"}, "b"):
        (result,) = load(model, lora_modules=modules, draft="none").chat(chat, endless(5, lora=name))
        assert (result.prompt, result.token_ids) == ("[Hi]", expected.token_ids)


def test_an_adapter_on_the_hub_is_not_applied_to_the_merged_model_beside_it(tiny, adapters, tmp_path, hub):
    hub.files = files_in(write_checkpoint(tmp_path / "merged", noise=0.1)) | files_in(adapters["a"])
    expected, result = (load(one, draft="none").generate("Hi", greedy(8))[0] for one in (adapters["a"], "a/b"))
    assert result.token_ids == expected.token_ids
    assert "model.safetensors" not in hub.fetched


@pytest.mark.parametrize("value", ["a=b", ["a"], ["=b"], ["a="], ["a=b", "a=c"], [json.dumps({"name": "a"})], {1: "b"}])
def test_bad_lora_modules(value):
    with pytest.raises(OptionError, match="lora_modules"):
        EngineOptions(lora_modules=value)
