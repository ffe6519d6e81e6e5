"""`suffix` in completions."""

import json

import pytest

from paceline.loader.gguf.source import find_source
from paceline.loader.tokenizer import Tokenizer
from paceline.server import infill
from tests.checkpoints import byte_tokenizer, word_tokenizer, write_checkpoint
from tests.engines import runtime_with
from tests.gguf_files import vocabulary_metadata, write_gguf
from tests.server.servers import events, serving

BOS, PREFIX, MIDDLE, SUFFIX, PAD, NEXT_FILE = 1, *range(258, 263)
MARKERS = ["<fim_prefix>", "<fim_middle>", "<fim_suffix>", "<fim_pad>", "<filename>"]
spelled = byte_tokenizer().encode


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    """Its markers are not special tokens, as Granite 4's and Qwen's are not."""
    folder, tokenizer = tmp_path_factory.mktemp("coder"), byte_tokenizer()
    tokenizer.add_tokens(MARKERS)
    tokenizer.bos_token, tokenizer.add_bos_token = "<|turn|>", True
    tokenizer.save_pretrained(write_checkpoint(folder, vocab_size=263))
    return folder


@pytest.fixture(scope="module")
def filler(coder):
    with serving(runtime_with(coder, draft="lookup")) as running:
        yield running


def prompts_of(server, prompt, **fields):
    choices = server.complete(prompt, max_tokens=1, return_token_ids=True, **fields).json()["choices"]
    return [choice["prompt_token_ids"] for choice in choices]


def test_each_prompt_and_the_suffix_stand_between_the_markers(filler):
    ending = [SUFFIX, *spelled("\n}"), MIDDLE]
    assert prompts_of(filler, ["a {", ""], suffix="\n}") == [
        [BOS, PREFIX, *spelled("a {"), *ending],
        [BOS, PREFIX, *ending],
    ]
    assert prompts_of(filler, "", suffix="\n}", add_special_tokens=False) == [[PREFIX, *ending]]
    assert prompts_of(filler, [[7], [BOS, 7]], suffix="\n}") == [[PREFIX, 7, *ending], [BOS, PREFIX, 7, *ending]]
    assert prompts_of(filler, "a", suffix="") == [[BOS, *spelled("a")]]


def test_markers_in_the_prompt_and_the_suffix_stay_text(filler):
    text = "".join(MARKERS) + "<|end|><|turn|><"
    letters = [token for character in text for token in spelled(character)]
    assert prompts_of(filler, text, suffix=text) == [[BOS, PREFIX, *letters, SUFFIX, *letters, MIDDLE]]


@pytest.mark.parametrize("marker", [PREFIX, PAD, NEXT_FILE])
def test_a_marker_ends_the_middle(filler, marker):
    fields = {"suffix": "z", "logit_bias": {marker: 100}, "min_tokens": 2, "max_tokens": 5, "return_token_ids": True}
    (choice,) = filler.complete(**fields).json()["choices"]
    assert (choice["token_ids"][2:], choice["finish_reason"], choice["stop_reason"]) == ([marker], "stop", None)
    assert MARKERS[marker - PREFIX] not in choice["text"]
    chunks = events(filler.complete(**fields, stream=True))
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == choice["text"]
    for change in {"ignore_eos": True}, {"suffix": None}:
        assert filler.complete(**fields | change).json()["choices"][0]["token_ids"] == [marker] * 5


def test_refusals(filler, server, monkeypatch):
    monkeypatch.setattr(infill, "_MAX_COPIED_TOKENS", 300)
    for response, field, words in (
        (server.complete(suffix="z"), "suffix", "this one has no tokens for that"),
        (filler.chat(suffix="z"), "suffix", "not supported"),
        (filler.complete(suffix="z", echo=True), "echo", "echo cannot go with suffix"),
        (filler.complete(suffix="z" * 100_000), "suffix", "maximum context length"),
        (filler.complete("a" * 130, suffix="z" * 130), "prompt", "maximum context length"),
        (filler.complete(["a"] * 3, suffix="z" * 100), "suffix", "306 tokens in all the prompts"),
    ):
        error = response.json()["error"]
        assert (response.status_code, error["param"], words in error["message"]) == (400, field, True)


def test_a_line_of_a_batch_has_a_suffix(cli, coder, tmp_path):
    body = {"prompt": "a", "suffix": "z", "max_tokens": 1, "return_token_ids": True}
    (tmp_path / "input.jsonl").write_text(json.dumps({"custom_id": "1", "url": "/v1/completions", "body": body}))
    result = json.loads(cli("generate", coder, "--input", tmp_path / "input.jsonl").out)
    expected = [BOS, PREFIX, *spelled("a"), SUFFIX, *spelled("z"), MIDDLE]
    assert result["response"]["body"]["choices"][0]["prompt_token_ids"] == expected


@pytest.mark.parametrize(("middle", "expected"), [(260, (258, 259, 260, {258, 259, 260, 261})), (999, None)])
def test_a_gguf_file_names_its_markers_by_id(tmp_path, middle, expected):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["[before]", "[after]", "[between]", "[file]"])
    tokenizer.save_pretrained(tmp_path)
    stated = {"pre": 258, "suf": 259, "mid": middle, "sep": 261}
    metadata = vocabulary_metadata(tmp_path) | {f"tokenizer.ggml.fim_{key}_token_id": stated[key] for key in stated}
    ours = Tokenizer(find_source(str(write_gguf(tmp_path / "a.gguf", "llama", metadata))))
    assert ours.fim_tokens == expected
    assert ours.encode_as_text("[before]") == (spelled("[before]") if expected else [258])


def test_a_sentencepiece_vocabulary_puts_no_space_before_the_suffix(tmp_path):
    original = word_tokenizer(["the quick brown fox"] * 9, 300)
    original.save_pretrained(write_checkpoint(tmp_path, vocab_size=300))
    tokenizer = Tokenizer(find_source(str(tmp_path)))
    for suffix in "the fox", " the", "\n  fox":
        tokens = tokenizer.encode_as_text("the") + tokenizer.encode_as_text(suffix, continues_text=True)
        assert original.decode(tokens) == "the" + suffix
