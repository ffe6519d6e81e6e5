"""Files as Ollama's converter writes them give the results of the same models from llama.cpp's converter."""

import re

import gguf
import numpy as np
import pytest

from paceline import ModelError
from paceline.loader.checkpoint import read_spec
from paceline.loader.gguf.source import find_source
from tests.checkpoints import word_tokenizer
from tests.engines import runtime_with
from tests.gguf_files import vocabulary_metadata, write_gguf
from tests.loader.test_gguf_families import CONVERTED, TOKENS
from tests.loader.test_gguf_tokenizer import from_metadata, sentencepiece_metadata
from tests.loader.test_tokenizer import CORPUS, LLAMA_2_SETTINGS, TEXTS, train_sentencepiece
from tests.models import test_mtp
from tests.models.logits import our_logits

TOWERS = ("v.blk.0.attn_output.bias", "mm.input_projection.weight")
VISION = {"vision.block_count": 1, "vision.attention.head_count": 2}


class Blob:
    """A converted file to edit. `keys` are those under the architecture's name, without that name."""

    def __init__(self, name):
        reader = gguf.GGUFReader(CONVERTED / f"{name}.gguf")
        self.architecture = reader.fields["general.architecture"].contents()
        prefix = f"{self.architecture}."
        self.keys = {key.removeprefix(prefix): one.contents() for key, one in reader.fields.items() if prefix in key}
        self.tensors = {tensor.name: np.array(tensor.data) for tensor in reader.tensors}

    def rename(self, pattern, replacement):
        self.tensors = {re.sub(pattern, replacement, name): values for name, values in self.tensors.items()}

    def write(self, path, towers=TOWERS):
        keys = {f"{self.architecture}.{key}": value for key, value in self.keys.items()}
        tensors = self.tensors | {name: np.ones(4, np.float32) for name in towers}
        return write_gguf(path, self.architecture, keys, tensors)


def assert_same_logits(path, name, tokenizer):
    expected = our_logits(CONVERTED / f"{name}.gguf", TOKENS, tokenizer=tokenizer)
    np.testing.assert_array_equal(our_logits(path, TOKENS, tokenizer=tokenizer, max_model_len=128), expected)


def without(keys, *prefixes):
    return {key: value for key, value in keys.items() if not key.startswith(prefixes)}


def test_gemma_3_with_a_vision_tower_states_nothing_of_its_rope(tiny, tmp_path):
    blob = Blob("gemma3")
    blob.keys = without(blob.keys, "rope.", "attention.layer_norm") | VISION
    blob.keys |= {"context_length": 131072, "mm.tokens_per_image": 256}
    assert_same_logits(blob.write(tmp_path / "blob"), "gemma3", tiny)


def test_gemma_3_with_no_tower_has_other_names_and_a_cap_by_mistake(tmp_path):
    blob = Blob("gemma3")
    blob.keys = without(blob.keys, "rope.") | {"rope.freq_base": 5e5, "rope.freq_base_swa": 2e4}
    expected = read_spec(find_source(str(blob.write(tmp_path / "usual.gguf", towers=()))))
    blob.keys = without(blob.keys, "rope.") | {"rope.global.freq_base": 5e5, "rope.local.freq_base": 2e4}
    blob.keys |= {"final_logit_softcapping": 30.0, "attention.sliding_window_pattern": [True] * 5 + [False]}
    assert read_spec(find_source(str(blob.write(tmp_path / "blob", towers=())))) == expected


def test_a_gemma_3_file_from_llama_cpp_is_not_stretched_for_its_long_context(tmp_path):
    blob = Blob("gemma3")
    blob.keys = without(blob.keys, "rope.scaling") | {"context_length": 131072}
    spec = read_spec(find_source(str(blob.write(tmp_path / "usual.gguf", towers=()))))
    assert spec.attention_layers[5].rope.frequencies[0] == 1


@pytest.mark.parametrize("name", ["gemma4-edge", "gemma4-moe"])
def test_gemma_4(tiny, tmp_path, name):
    blob = Blob(name)
    blob.keys |= VISION | {"audio.block_count": 1}
    blob.rename(r"ffn_down_exps\.scale", "ffn_gate_inp.per_expert_scale")
    for fused in [name for name in blob.tensors if "gate_up_exps" in name]:
        for part, values in zip(("gate", "up"), np.split(blob.tensors.pop(fused), 2, axis=1), strict=True):
            blob.tensors[fused.replace("gate_up", part)] = np.ascontiguousarray(values)
    path = blob.write(tmp_path / "blob", (*TOWERS, "a.conv1d.0.weight", "model.vision_tower.std_bias"))
    assert_same_logits(path, name, tiny)


def test_mistral_3(tiny, tmp_path):
    blob = Blob("ministral3")
    blob.keys |= {"rope.scaling.yarn_beta_fast": 2.0, "rope.scaling.yarn_beta_slow": 0.25}
    expected = read_spec(find_source(str(blob.write(tmp_path / "usual.gguf", towers=()))))
    names = {
        "yarn_beta": "beta",
        "yarn_log_multiplier": "mscale_all_dim",
        "attention.temperature_scale": "rope.scaling_beta",
    }
    for usual, ollamas in names.items():
        blob.keys = {key.replace(usual, ollamas): value for key, value in blob.keys.items()}
    assert {"rope.scaling_beta", "rope.scaling.mscale_all_dim", "rope.scaling.beta_fast"} <= blob.keys.keys()
    blob.keys |= VISION | {"rope.scaling.mscale": 1.0, "image_token_index": 10, "spatial_merge_size": 2}
    assert read_spec(find_source(str(blob.write(tmp_path / "blob")))) == expected
    blob.keys = without(blob.keys, "rope.scaling.beta")
    assert_same_logits(blob.write(tmp_path / "blob"), "ministral3", tiny)
    blob.keys["rope.scaling.mscale"] = 0.7
    with pytest.raises(ModelError, match=r"rope\.scaling\.mscale' = 0\.7"):
        read_spec(find_source(str(blob.write(tmp_path / "other"))))


def test_mistral_small_has_zeros_for_the_rope_scaling_that_it_lacks(tmp_path):
    blob = Blob("ministral3")
    blob.keys = without(blob.keys, "rope.scaling", "attention.temperature_scale")
    expected = read_spec(find_source(str(blob.write(tmp_path / "usual.gguf", towers=()))))
    blob.keys |= {f"rope.scaling.{key}": 0.0 for key in ("factor", "beta_fast", "beta_slow")}
    blob.keys["rope.scaling.type"] = "default"
    assert read_spec(find_source(str(blob.write(tmp_path / "blob")))) == expected


def qwen_blob(name):
    """The MTP layer is the fourth block of the converted files."""
    blob = Blob(name)
    blob.keys = without(blob.keys, "nextn", "attention.recurrent_layers", "full_attention_interval") | VISION
    blob.keys |= {"block_count": 3, "attention.head_count_kv": [0, 2, 0], "ssm.v_head_reordered": True}
    blob.keys |= {key: [2, 1, 1] for key in ("mrope_sections", "rope.mrope_section", "rope.dimension_sections")}
    blob.keys |= {"rope.mrope_interleaved": True, "image_token_id": 9, "vision_start_token_id": 8}
    if "moe" in name:
        blob.keys |= {"feed_forward_length": 0, "norm_top_k_prob": True}
    blob.rename(r"ssm_dt\.bias", "ssm_dt")
    for old in [one for one in blob.tensors if one.startswith("blk.3.")]:
        if old.endswith("norm.weight"):
            blob.tensors[old] -= 1
        if match := re.search(r"ffn_(\w+)_exps", old):
            for number, values in enumerate(blob.tensors.pop(old)):
                blob.tensors[f"blk.3.mlp.experts.{number}.{match[1]}_proj.weight"] = values
    outer = {"eh_proj": "fc", "enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden"}
    for usual, ollamas in (outer | {"shared_head_norm": "norm"}).items():
        blob.rename(rf"blk\.3\.nextn\.{usual}", f"mtp.{ollamas}")
    blob.rename(r"blk\.3\.", "mtp.layers.0.")
    return blob


@pytest.mark.parametrize("name", ["qwen35", "qwen35moe"])
def test_qwen_3_5_and_its_mtp_layer(tiny, tmp_path, name):
    path = qwen_blob(name).write(tmp_path / "blob")
    assert_same_logits(path, name, tiny)
    actual, expected = (
        test_mtp.our_logits(runtime_with(one, tokenizer=tiny, draft="mtp", draft_quantization="none"), 9)
        for one in (path, CONVERTED / f"{name}.gguf")
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_qwen_3_5_runs_without_a_part_of_an_mtp_layer_but_not_with_heads_in_another_order(tiny, tmp_path):
    blob = qwen_blob("qwen35")
    blob.tensors = without(blob.tensors, "mtp.layers.")
    assert_same_logits(blob.write(tmp_path / "blob"), "qwen35", tiny)
    blob.keys["ssm.v_head_reordered"] = False
    with pytest.raises(ModelError, match="v_head_reordered"):
        read_spec(find_source(str(blob.write(tmp_path / "other"))))


def test_the_tokenizer_and_the_chat_of_gemma_3(tmp_path):
    """Ollama calls every user-defined piece normal, and does not say that Gemma puts no space before a text."""
    pieces = ["<start_of_turn>", "<end_of_turn>", "<tool>", "\n\n", "\u2581\u2581"]
    oracle = train_sentencepiece(tmp_path, **LLAMA_2_SETTINGS, add_dummy_prefix=False, user_defined_symbols=pieces)
    metadata = sentencepiece_metadata(oracle)
    for key, last in {"tokens": "<image_soft_token>", "scores": -1000.0, "token_type": 4}.items():
        metadata[f"tokenizer.ggml.{key}"].append(last)
    embedding = {"token_embd.weight": np.ones((oracle.vocab_size(), 2), np.float32)}
    tokenizer = from_metadata(tmp_path, metadata, "gemma3", embedding)
    assert len(tokenizer.vocabulary) == oracle.vocab_size()
    for text in *TEXTS, "the\n\n\n     dog":
        assert tokenizer.encode(text) == (expected := oracle.encode(text, add_bos=True))
        assert tokenizer.decode(expected) == text
    chat = [("system", "Be brief."), ("user", "Hi "), ("assistant", "Hello"), ("user", "Why?")]
    assert tokenizer.encode_chat([{"role": role, "content": text} for role, text in chat]) == oracle.encode(
        "<start_of_turn>user\nBe brief.\n\nHi<end_of_turn>\n<start_of_turn>model\nHello<end_of_turn>\n"
        "<start_of_turn>user\nWhy?<end_of_turn>\n<start_of_turn>model\n",
        add_bos=True,
    )


def test_the_tokenizer_of_gemma_4_is_called_sentencepiece_but_goes_by_its_merges(tmp_path):
    word_tokenizer(CORPUS, 400).save_pretrained(tmp_path)
    metadata = vocabulary_metadata(tmp_path, rule="gemma4") | {"tokenizer.ggml.bos_token_id": 1}
    expected = from_metadata(tmp_path, metadata | {"tokenizer.ggml.model": "gemma4"}, "gemma4")
    metadata["tokenizer.ggml.scores"] = [float(index) for index in range(len(metadata["tokenizer.ggml.tokens"]))]
    tokenizer = from_metadata(tmp_path, metadata | {"tokenizer.ggml.model": "llama"}, "gemma4")
    assert list(map(tokenizer.encode, TEXTS)) == list(map(expected.encode, TEXTS))


def test_mistral_3_has_tekkens_split_rule_and_padding_is_no_token(tiny, tmp_path):
    metadata = vocabulary_metadata(tiny, rule="tekken") | {"tokenizer.ggml.bos_token_id": 1}
    expected = from_metadata(tmp_path, metadata, "mistral3").serialize()
    metadata["tokenizer.ggml.tokens"] += ["[PAD0]", "[PAD1]"]
    metadata["tokenizer.ggml.token_type"] += [4, 4]
    assert from_metadata(tmp_path, metadata | {"tokenizer.ggml.pre": "default"}, "mistral3").serialize() == expected


def test_llama_3_is_known_by_its_end_of_turn(tmp_path):
    metadata = {"tokenizer.ggml.tokens": [*map(str, range(128_009)), "<|eot_id|>"]}
    assert (
        find_source(str(write_gguf(tmp_path / "blob", "llama", metadata))).metadata["tokenizer.ggml.pre"] == "llama-bpe"
    )
