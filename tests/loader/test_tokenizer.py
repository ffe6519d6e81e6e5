"""Tokenizers are checked against the tokenizers and sentencepiece libraries, used directly."""

import io
import json
from types import SimpleNamespace

import pytest
import sentencepiece
import tokenizers
from sentencepiece import sentencepiece_model_pb2
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors, trainers

from paceline import OptionError
from paceline.errors import ModelError
from paceline.loader.source import ModelSource
from paceline.loader.tokenizer import Tokenizer
from paceline.sampling.grammar import ByteVocabulary
from tests.hub import files_in

CORPUS = [
    "The quick brown fox jumps over the lazy dog, and then the dog sleeps.",
    "In 2024 there were 123456 foxes, and in 2025 there were 123999.",
    "def merge(left, right):\n    return sorted(left + right)",
    "Hello world, hello there: it's the other café in the north.",
] * 5
TEXTS = [
    "Hello world, the fox",
    " the dog",
    "  two   spaces \n\tand a tab ",
    "123456 in 2025",
    "cafe\u0301 café \ufb01ne 你好 🦊",
    "a<tool>the <tool> dog",
    "",
]
LLAMA_2_SETTINGS = {
    "model_type": "bpe",
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
}


def load(folder, family="llama", **config):
    (folder / "config.json").write_text(json.dumps({"model_type": family}))
    if config:
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return Tokenizer(ModelSource.find(str(folder)))


def added_token(content, **flags):
    return {"content": content, "special": True, "normalized": False} | flags


def byte_level_pipeline():
    """Like Llama 3's: digits in threes, no normalizer, and a token that no merge leads to."""
    pipeline = tokenizers.Tokenizer(models.BPE())
    split = pre_tokenizers.Split(Regex(r"\d{1,3}| ?\p{L}+"), "isolated")
    pipeline.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    pipeline.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False)
    pipeline.train_from_iterator(CORPUS, trainer)
    state = json.loads(pipeline.to_str())
    state["model"]["vocab"]["Ġspaces"] = len(state["model"]["vocab"])
    state["model"]["ignore_merges"] = True
    return tokenizers.Tokenizer.from_str(json.dumps(state))


def unigram_pipeline():
    pipeline = tokenizers.Tokenizer(models.Unigram())
    pipeline.normalizer = normalizers.NFKC()
    pipeline.pre_tokenizer = pre_tokenizers.Metaspace()
    pipeline.decoder = decoders.Metaspace()
    trainer = trainers.UnigramTrainer(special_tokens=["<s>", "</s>", "<unk>"], unk_token="<unk>", show_progress=False)
    pipeline.train_from_iterator(CORPUS, trainer)
    return pipeline


def llama_2_pipeline(*normalizer_steps):
    symbols = ["<s>", "</s>", "<unk>", "▁", "H", "i", "Hi", "▁Hi", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {symbol: token_id for token_id, symbol in enumerate(symbols)}
    pipeline = tokenizers.Tokenizer(models.BPE(vocabulary, [("H", "i"), ("▁", "Hi")], byte_fallback=True))
    pipeline.normalizer = normalizers.Sequence([*normalizer_steps, normalizers.Replace(" ", "▁")])
    pipeline.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    pipeline.add_special_tokens(symbols[:3])
    return pipeline


PIPELINES = {
    "byte-level": byte_level_pipeline,
    "unigram": unigram_pipeline,
    "no prefix space": llama_2_pipeline,
    "normalized": lambda: llama_2_pipeline(normalizers.NFKC(), normalizers.Prepend("▁")),
}


def save(pipeline, folder):
    pipeline.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    pipeline.save(str(folder / "tokenizer.json"))
    return pipeline


@pytest.mark.parametrize("kind", PIPELINES)
@pytest.mark.parametrize(
    ("family", "label"),
    [
        ("llama", "LlamaTokenizerFast"),
        ("llama", "GPT2Tokenizer"),
        ("qwen2", "LlamaTokenizerFast"),
        ("qwen3", "Qwen2Tokenizer"),
    ],
)
def test_tokenizer_json_decides_whatever_class_is_named(tmp_path, kind, family, label):
    oracle = save(PIPELINES[kind](), tmp_path)
    tokenizer = load(tmp_path, family, tokenizer_class=label, bos_token="<s>", eos_token="</s>")
    for text in TEXTS:
        expected = oracle.encode(text).ids
        assert tokenizer.encode(text) == expected
        assert tokenizer.decode(expected) == oracle.decode(expected)
    assert tokenizer.vocabulary == {token_id: token for token, token_id in oracle.get_vocab().items()}


def test_the_config_still_adds_tokens_and_names_the_special_ones(tmp_path):
    size = save(byte_level_pipeline(), tmp_path).get_vocab_size()
    tokenizer = load(
        tmp_path,
        tokenizer_class="LlamaTokenizerFast",
        added_tokens_decoder={size: added_token("<|end|>"), size + 1: added_token("<think>", special=False)},
        bos_token={"__type": "AddedToken", "content": "<s>"},
        eos_token="<|end|>",
        chat_template="{{ bos_token }}<think>{{ eos_token }}",
    )
    assert tokenizer.encode_chat([{"role": "user", "content": ""}]) == [0, size + 1, size]
    assert tokenizer.eos_token_id == size
    assert tokenizer.special_token_ids == {0, 1, size}
    assert tokenizer.fingerprint.added_tokens == {0: "<s>", 1: "</s>", size: "<|end|>", size + 1: "<think>"}


def test_an_end_token_that_no_file_names_is_the_default_of_the_class(tmp_path):
    pipeline = byte_level_pipeline()
    pipeline.add_special_tokens(["<|endoftext|>"])
    save(pipeline, tmp_path)
    assert load(tmp_path, "qwen2").eos_token_id == pipeline.token_to_id("<|endoftext|>")


@pytest.mark.parametrize(
    ("family", "config", "pieces"),
    [
        ("llama", {"legacy": True}, ["<s>", "▁Hi", "</s>", "▁Hi"]),
        ("llama", {"legacy": False}, ["<s>", "▁Hi", "</s>", "Hi"]),
        ("llama", {"add_prefix_space": False}, ["<s>", "Hi", "</s>", "Hi"]),
        ("qwen2", {"legacy": True}, ["<s>", "▁Hi", "</s>", "▁Hi"]),
    ],
)
def test_the_config_decides_where_llama_2_puts_a_prefix_space(tmp_path, family, config, pieces):
    oracle = save(llama_2_pipeline(normalizers.Prepend("▁")), tmp_path)
    tokenizer = load(tmp_path, family, tokenizer_class="LlamaTokenizer", eos_token="</s>", **config)
    assert tokenizer.encode("Hi</s>Hi") == [oracle.token_to_id(piece) for piece in pieces]


def test_a_vocabulary_and_merges_without_tokenizer_json(tmp_path):
    oracle = byte_level_pipeline()
    oracle.model.save(str(tmp_path))
    tokenizer = load(tmp_path, "qwen2", tokenizer_class="Qwen2Tokenizer")
    assert tokenizer.encode("Hello world") == oracle.encode("Hello world").ids


def train_sentencepiece(folder, **settings):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        vocab_size=380 if settings.get("byte_fallback") else 100,
        hard_vocab_limit=False,
        num_threads=1,
        minloglevel=2,
        **settings,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def without_prefix_space(processor):
    proto = sentencepiece_model_pb2.ModelProto.FromString(processor.serialized_model_proto())
    proto.normalizer_spec.add_dummy_prefix = False
    return sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString())


@pytest.mark.parametrize("config", [{}, {"tokenizer_class": "LlamaTokenizer"}], ids=["alone", "with a config"])
@pytest.mark.parametrize(
    "settings",
    [
        LLAMA_2_SETTINGS,
        LLAMA_2_SETTINGS | {"add_dummy_prefix": False},
        LLAMA_2_SETTINGS | {"user_defined_symbols": ["<tool>"]},
        LLAMA_2_SETTINGS | {"model_type": "unigram"},
        {"model_type": "bpe"},
        {"model_type": "unigram", "user_defined_symbols": ["<tool>"]},
    ],
)
def test_a_lone_tokenizer_model_gives_the_ids_of_sentencepiece(tmp_path, settings, config):
    oracle = train_sentencepiece(tmp_path, **settings)
    tokenizer = load(tmp_path, **config)
    assert tokenizer.eos_token_id == oracle.eos_id()
    for text in TEXTS:
        expected = oracle.encode(text, add_bos=True)
        assert tokenizer.encode(text) == expected
        if oracle.unk_id() not in expected:
            assert tokenizer.decode(expected) == oracle.decode(expected)


@pytest.mark.parametrize("legacy", [True, False])
def test_a_lone_tokenizer_model_follows_its_config(tmp_path, legacy):
    oracle = train_sentencepiece(tmp_path, **LLAMA_2_SETTINGS, control_symbols=["<spare>"])
    spare = oracle.piece_to_id("<spare>")
    size = oracle.vocab_size()
    added = {2: added_token("</s>", normalized=True), spare: added_token("<|turn|>"), size: added_token("<|end|>")}
    tokenizer = load(
        tmp_path,
        added_tokens_decoder=added,
        eos_token="<|end|>",
        add_bos_token=False,
        add_eos_token=True,
        legacy=legacy,
    )
    first = oracle.encode("the dog")
    later = first if legacy else without_prefix_space(oracle).encode("the dog")
    assert tokenizer.encode("the dog</s>the dog<|turn|>") == [*first, 2, *later, spare, size]


@pytest.mark.parametrize("legacy", [True, False])
def test_grammars_work_on_a_lone_tokenizer_model(tmp_path, legacy):
    oracle = train_sentencepiece(tmp_path, **LLAMA_2_SETTINGS)
    vocabulary = ByteVocabulary(load(tmp_path, legacy=legacy), oracle.vocab_size(), [oracle.eos_id()])
    grammar = vocabulary.compile('start: "the dog"', "grammar")
    oracle = without_prefix_space(oracle)
    assert grammar.allows([*oracle.encode("the dog"), oracle.eos_id()])
    assert not grammar.allows(oracle.encode(" the dog"))


def test_an_added_token_that_would_get_another_id_is_refused(tmp_path):
    size = train_sentencepiece(tmp_path, **LLAMA_2_SETTINGS).vocab_size()
    with pytest.raises(ModelError, match=f"'<end>' the id {size + 5}"):
        load(tmp_path, added_tokens_decoder={size + 5: added_token("<end>")})


def without_settings(data):
    pieces = sentencepiece_model_pb2.ModelProto.FromString(data).pieces
    return sentencepiece_model_pb2.ModelProto(pieces=pieces).SerializeToString()


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-3], without_settings, lambda data: b"version https://git-lfs\n"],
    ids=["empty", "cut", "cut after a piece", "pointer"],
)
def test_a_damaged_tokenizer_model_is_named(tmp_path, damage):
    train_sentencepiece(tmp_path, model_type="bpe")
    path = tmp_path / "tokenizer.model"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ModelError, match=r"damaged \(tokenizer.model .*\); download it again$"):
        load(tmp_path)


def test_a_sentencepiece_model_of_another_kind_is_not_called_damaged(tmp_path):
    train_sentencepiece(tmp_path, model_type="word")
    with pytest.raises(ModelError, match=r"^\S+ is not a BPE or unigram model"):
        load(tmp_path)


def test_a_json_file_that_is_nested_too_deeply_is_named(tmp_path):
    (tmp_path / "tokenizer_config.json").write_text("[" * 100_000)
    with pytest.raises(ModelError, match=r"tokenizer_config\.json of .* is damaged"):
        ModelSource.find(str(tmp_path)).read_json("tokenizer_config.json")


def test_the_hub_gives_every_file_that_a_tokenizer_reads_from_a_folder(tmp_path, hub):
    repository = tmp_path / "repository"
    (repository / "additional_chat_templates").mkdir(parents=True)
    save(byte_level_pipeline(), repository)
    files = {
        "config.json": '{"model_type": "llama"}',
        "tokenizer_config.json": "{}",
        "special_tokens_map.json": '{"eos_token": "</s>"}',
        "added_tokens.json": '{"<extra>": 1000}',
        "chat_template.jinja": "plain",
        "additional_chat_templates/tool_use.jinja": "with tools",
        "model.safetensors": "",
    }
    for name, text in files.items():
        (repository / name).write_text(text)
    hub.files = files_in(repository)
    tokenizer = Tokenizer(ModelSource.find("a/b"))
    messages = [{"role": "user", "content": "Hi"}]
    assert tokenizer.render_chat(messages) == "plain"
    assert tokenizer.render_chat(messages, {"tools": [{"type": "function"}]}) == "with tools"
    assert tokenizer.eos_token_id == 1
    assert "<extra>" in tokenizer.added_tokens
    assert "model.safetensors" not in hub.fetched


def test_a_huge_text_is_refused_after_about_one_context(tiny):
    tokenizer, lengths = Tokenizer(ModelSource.find(str(tiny))), []
    encode = tokenizer._backend.encode_batch_fast
    tokenizer._backend = SimpleNamespace(
        encode_batch_fast=lambda texts, **settings: lengths.append(len(texts[0])) or encode(texts, **settings)
    )
    with pytest.raises(OptionError, match="has more than 40,000 tokens"):
        tokenizer.encode("a" * 2 * 10**5 + "é" * 10**5, limit=40_000)
    assert sum(lengths) < 2 * 40_000
    assert len(tokenizer.encode("<|turn|>" * 40_000, limit=40_000)) == 40_000
