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


def from_metadata(tmp_path, metadata, architecture="llama"):
    return Tokenizer(find_source(str(write_gguf(tmp_path / "a.gguf", architecture, metadata))))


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
    ids = range(oracle.vocab_size())
    metadata = {
        "model": "llama",
        "tokens": [oracle.id_to_piece(i) for i in ids],
        "scores": [oracle.get_score(i) for i in ids],
        "token_type": [1 + oracle.is_unknown(i) + 2 * oracle.is_control(i) + 5 * oracle.is_byte(i) for i in ids],
        "bos_token_id": oracle.bos_id(),
        "add_space_prefix": prefix_space,
    }
    tokenizer = from_metadata(tmp_path, {f"tokenizer.ggml.{key}": value for key, value in metadata.items()})
    for text in TEXTS:
        assert tokenizer.encode(text) == (expected := oracle.encode(text, add_bos=True))
        assert tokenizer.decode(expected) == oracle.decode(expected)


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
