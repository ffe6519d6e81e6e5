"""A tokenizer that is built from a GGUF file gives the ids of the one that the file was converted from."""

import json

import pytest
import tokenizers
from tokenizers import normalizers, pre_tokenizers, trainers
from transformers import Qwen2Tokenizer, Qwen3_5Tokenizer

from paceline.loader.gguf.source import find_source
from paceline.loader.tokenizer import Tokenizer
from tests.checkpoints import edited_copy
from tests.engines import REAL_MODEL, greedy, load
from tests.gguf_files import as_gguf, vocabulary_metadata, write_gguf
from tests.loader.test_gguf import CHAT
from tests.loader.test_loading import refusal
from tests.loader.test_tokenizer import CORPUS, LLAMA_2_SETTINGS, TEXTS, train_sentencepiece

HARDER_TEXTS = [*TEXTS, *CORPUS[:4], "IT'S 1234567\n\n42 \r\n\r\n  x", "<|im_start|>a<|im_end|> <s>", "हिन्दी"]


def from_metadata(tmp_path, metadata, architecture="llama", tensors=None):
    return Tokenizer(find_source(str(write_gguf(tmp_path / "a.gguf", architecture, metadata, tensors))))


def sentencepiece_metadata(oracle):
    """A user-defined piece gets the type of a normal one."""
    ids = range(oracle.vocab_size())
    metadata = {
        "model": "llama",
        "tokens": [oracle.id_to_piece(i) for i in ids],
        "scores": [oracle.get_score(i) for i in ids],
        "token_type": [1 + oracle.is_unknown(i) + 2 * oracle.is_control(i) + 5 * oracle.is_byte(i) for i in ids],
        "bos_token_id": oracle.bos_id(),
    }
    return {f"tokenizer.ggml.{key}": value for key, value in metadata.items()}


def assert_same(tokenizer, oracle):
    for text in HARDER_TEXTS:
        expected = oracle.encode(text).ids
        assert tokenizer.encode(text) == expected
        assert tokenizer.decode(expected) == oracle.decode(expected)


@pytest.mark.real_model
def test_smollm(tmp_path):
    source = find_source(REAL_MODEL)
    tokenizer, original = from_metadata(tmp_path, vocabulary_metadata(source.folder, rule="smollm")), Tokenizer(source)
    assert_same(tokenizer, tokenizers.Tokenizer.from_file(str(source.folder / "tokenizer.json")))
    assert tokenizer.encode_chat(CHAT) == original.encode_chat(CHAT)
    assert tokenizer.fingerprint == original.fingerprint


@pytest.mark.parametrize(("rule", "original"), [("qwen2", Qwen2Tokenizer), ("qwen35", Qwen3_5Tokenizer)])
def test_qwen(tmp_path, rule, original):
    """transformers has the family's pipeline, which is trained here on a few sentences."""
    template = original().backend_tokenizer
    oracle = tokenizers.Tokenizer(tokenizers.models.BPE())
    oracle.normalizer, oracle.pre_tokenizer, oracle.decoder = (
        normalizers.NFC(),
        template.pre_tokenizer,
        template.decoder,
    )
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    oracle.train_from_iterator(HARDER_TEXTS, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    oracle.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    oracle.add_tokens(["<tool>"])
    oracle.save(str(tmp_path / "tokenizer.json"))
    assert_same(from_metadata(tmp_path, vocabulary_metadata(tmp_path, rule=rule)), oracle)


@pytest.mark.parametrize("prefix_space", [True, False])
def test_sentencepiece(tmp_path, prefix_space):
    oracle = train_sentencepiece(tmp_path, **LLAMA_2_SETTINGS, add_dummy_prefix=prefix_space)
    metadata = sentencepiece_metadata(oracle) | {"tokenizer.ggml.add_space_prefix": prefix_space}
    tokenizer = from_metadata(tmp_path, metadata)
    for text in TEXTS:
        assert tokenizer.encode(text) == (expected := oracle.encode(text, add_bos=True))
        assert tokenizer.decode(expected) == oracle.decode(expected)


@pytest.mark.parametrize("stated_type", [1, 4])
def test_gemma_3s_turn_markers_are_control_tokens_whatever_their_type(tmp_path, stated_type):
    markers = ["<start_of_turn>", "<end_of_turn>"]
    oracle = train_sentencepiece(tmp_path, **LLAMA_2_SETTINGS, add_dummy_prefix=False, user_defined_symbols=markers)
    metadata, ids = sentencepiece_metadata(oracle), oracle.piece_to_id(markers)
    for token_id in ids:
        metadata["tokenizer.ggml.token_type"][token_id] = stated_type
    metadata["tokenizer.chat_template"] = "<start_of_turn>{{ messages[0].content }}<end_of_turn>"
    tokenizer = from_metadata(tmp_path, metadata | {"gemma3.attention.layer_norm_rms_epsilon": 1e-6}, "gemma3")
    assert tokenizer.encode_chat([{"role": "user", "content": "the dog"}]) == oracle.encode("the dog".join(markers))
    assert tokenizer.encode_chat([{"role": "user", "content": "<end_of_turn>"}]).count(ids[1]) == 1
    assert tokenizer.decode(ids) == ""
    assert ids[1] in find_source(str(tmp_path / "a.gguf")).generation_config()["eos_token_id"]


@pytest.mark.parametrize(
    ("types", "ends"),
    [
        ({"<eos>": 1, "<turn|>": 3, "<|tool_response>": 4, "</s>": 1}, {"<eos>", "<turn|>", "<|tool_response>"}),
        ({"<eos>": 4, "<turn|>": 1, "<|tool_response>": 3, "</s>": 3}, {"<eos>", "<turn|>", "<|tool_response>"}),
        ({"<|im_end|>": 4, "<|endoftext|>": 1, "<|im_start|>": 4, "</s>": 1}, {"<|im_end|>", "<|endoftext|>"}),
        ({"<s>": 3, "</s>": 3}, {"</s>"}),
        ({"<|end|>": 3, "<|return|>": 3, "<|call|>": 4, "<|start|>": 3}, {"<|return|>", "<|call|>"}),
    ],
    ids=["gemma 4", "gemma 4, other types", "qwen", "llama 2", "harmony"],
)
def test_end_tokens_are_known_by_their_text(tmp_path, types, ends):
    metadata = {"tokenizer.ggml.tokens": list(types), "tokenizer.ggml.token_type": list(types.values())}
    source = find_source(str(write_gguf(tmp_path / "a.gguf", "llama", metadata)))
    assert {source.vocabulary[i] for i in source.generation_config()["eos_token_id"] if i is not None} == ends


@pytest.mark.parametrize(("marker", "stated_type"), [("<|tool_response>", 4), ("<eos>", 1)])
def test_such_a_token_ends_the_answer_and_is_no_part_of_its_text(tiny, tmp_path, marker, stated_type):
    metadata = vocabulary_metadata(tiny)
    metadata["tokenizer.ggml.tokens"][1], metadata["tokenizer.ggml.token_type"][1] = marker, stated_type
    llm = load(as_gguf(tiny, tmp_path / "a.gguf", metadata=metadata), draft="none")
    (result,) = llm.generate("a", greedy(5, logit_bias={1: 100}))
    assert (result.text, result.finish_reason) == ("", "stop")


def test_phi_3_has_padding_of_the_unknown_type_and_strips_after_a_role(tmp_path):
    types = {"<unk>": 3, "<s>": 3, "a": 1, "\n": 1, "<|user|>": 3, "[PAD5]": 2}
    metadata = {"model": "llama", "tokens": list(types), "token_type": list(types.values()), "unknown_token_id": 0}
    metadata |= {"scores": [0.0, 0.0, -1.0, -2.0, 0.0, 0.0], "add_space_prefix": False, "add_bos_token": False}
    tokenizer = from_metadata(tmp_path, {f"tokenizer.ggml.{key}": value for key, value in metadata.items()}, "phi3")
    assert tokenizer.encode("<s>\n<|user|>\na") == [1, 3, 4, 2]


def test_the_tokenizer_option_is_the_way_out(tiny, plain, tmp_path):
    path = as_gguf(tiny, tmp_path / "a.gguf", metadata={"tokenizer.ggml.pre": "unheard-of"})
    assert load(path, tokenizer=str(tiny)).chat(CHAT, greedy(9))[0].text == plain.chat(CHAT, greedy(9))[0].text
    model = json.loads((tiny / "tokenizer.json").read_text())["model"]
    model["vocab"]["a"], model["vocab"]["b"] = model["vocab"]["b"], model["vocab"]["a"]
    other = edited_copy(tiny, tmp_path / "other", "tokenizer.json", model=model)
    assert "is not the tokenizer of" in refusal(path, tokenizer=str(other))
