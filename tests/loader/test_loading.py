"""A model that cannot be used gets one line with the cause and the remedy."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

import paceline.loader.loading
from paceline import ModelError, OptionError, SamplingParams
from paceline.loader.source import ModelSource
from tests.checkpoints import edited_copy, write_checkpoint
from tests.engines import endless, load


def refusal(model, kind=ModelError, **options):
    with pytest.raises(kind) as caught:
        load(model, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "gpt2"}, "'gpt2'; Paceline runs LlamaForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"quant_method": "awq"}}, "already quantized"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope type 'dynamic'"),
        ({"hidden_act": "gelu"}, "activation 'gelu'"),
        ({"model_type": "qwen2", "architectures": None, "use_sliding_window": True, "max_window_layers": 0}, "sliding"),
        ({"num_hidden_layers": "two"}, "num_hidden_layers"),
        ({"num_key_value_heads": 3}, "multiple of num_key_value_heads"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"intermediate_size": 100}, "has the shape [104, 64] where its config needs [100, 64]"),
        ({"intermediate_size": 2**23, "num_hidden_layers": 1000}, "does not fit in memory"),
    ],
)
def test_a_config_that_cannot_run(tiny, tmp_path, changes, words):
    assert words in refusal(edited_copy(tiny, tmp_path / "model", **changes))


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


def test_a_name_that_is_no_model(tiny):
    assert "neither a folder nor a model" in refusal("/no/such/folder")
    assert "is a file" in refusal(tiny / "config.json")


def test_a_drafter_with_two_vocabulary_entries_swapped(tiny, tmp_path):
    model = json.loads((tiny / "tokenizer.json").read_text())["model"]
    model["vocab"]["a"], model["vocab"]["b"] = model["vocab"]["b"], model["vocab"]["a"]
    drafter = edited_copy(tiny, tmp_path / "drafter", "tokenizer.json", model=model)
    assert f"tokenizers differ (token {model['vocab']['b']} is 'b', not 'a')" in refusal(tiny, draft=drafter)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"quantisation": "int8"}, "did you mean 'quantization'"),
        ({"quantization": "int4"}, "one of none, int8"),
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


def test_sampling_defaults_come_from_the_generation_config(tiny, tmp_path, plain):
    stated = {"temperature": 0.5, "top_k": 4, "top_p": 0.8, "repetition_penalty": 1.3}
    llm = load(edited_copy(tiny, tmp_path / "model", "generation_config.json", max_new_tokens=30, **stated))

    def tokens(model, **settings):
        return model.generate("a", SamplingParams(seed=1, ignore_eos=True, **settings))[0].token_ids

    assert tokens(llm) == tokens(plain, max_tokens=30, **stated) != tokens(plain, max_tokens=30)
    assert tokens(llm, temperature=1, top_k=0, top_p=1, repetition_penalty=1) == tokens(plain, max_tokens=30)


def test_weights_of_nan_fail_the_request(tiny, tmp_path):
    path = shutil.copytree(tiny, tmp_path / "model") / "model.safetensors"
    save_file({name: tensor * float("nan") for name, tensor in load_file(tiny / path.name).items()}, path)
    for quantization in "none", "int8":
        with pytest.raises(paceline.PacelineError, match="finite logit"):
            load(path.parent, quantization=quantization).generate("a", endless(5))


def test_auto_announces_its_sibling_or_why_there_is_none(tiny, tiny_cousin, monkeypatch, capsys):
    monkeypatch.setattr(paceline.loader.loading, "known_siblings", lambda config: ["/no/such/folder", str(tiny_cousin)])
    paceline.LLM(tiny)
    skipped, announced = capsys.readouterr().err.splitlines()
    assert skipped.startswith("Not using the usual draft model: '/no/such/folder'")
    assert announced.endswith(f"drafting with prompt lookup and {tiny_cousin} (int8)")


def test_the_sibling_is_chosen_by_config(tiny, tmp_path):
    def siblings(name, **changes):
        from paceline.models.config import read_config

        folder = edited_copy(tiny, tmp_path / name, vocab_size=49152, **changes)
        return paceline.loader.loading.known_siblings(read_config(ModelSource.find(str(folder))))

    large = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24}
    assert siblings("large", **large) == ["HuggingFaceTB/SmolLM2-135M-Instruct"]
    assert siblings("small") == []
