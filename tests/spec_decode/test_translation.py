"""Drafting across tokenizers. The oracle is each tokenizer's own cut of the whole text."""

import zlib
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline import SamplingParams
from paceline.backends.rounds.tree import Source
from paceline.draft_service.vocabularies import Vocabularies
from paceline.loader.source import ModelSource
from paceline.loader.tokenizer import Tokenizer
from paceline.spec_decode.drafters.translated_text import TranslatedText
from paceline.spec_decode.remote import wire
from paceline.spec_decode.translation import TokenizerData, Translation, Vocabulary
from tests.checkpoints import word_tokenizer, write_checkpoint, write_relabelled
from tests.engines import REAL_MODEL, alone, complete, load, outcome
from tests.server.servers import eventually
from tests.spec_decode.remote.fleet import drafter_thread, target_of
from tests.spec_decode.remote.test_drafting import verify_until_the_drafter_is_done
from tests.spec_decode.trees import by_path, trees_of

CORPUS = [Path(__file__).parents[2].joinpath("LICENSE").read_text(), "in 20 20 2024 unbelievable 你好 café " * 30]
FRAGMENTS = ["the", " the", " License", " un", "believ", "able", "  ", "\n", "2024", "7", "é", "你好", "🦊", ".", "'s"]
TEXTS = st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=14).map("".join)
CHAT = [{"role": role, "content": text} for role, text in [("user", "Hi"), ("assistant", "Yes?"), ("user", "Bye")]]
ASCII_ONLY = dict.fromkeys(range(96, 258), -100.0)  # Random bytes would not be text.


@pytest.fixture(scope="module")
def worded(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("worded"), vocab_size=800)
    word_tokenizer(CORPUS, 800).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def kinds(worded):
    """A real byte-level tokenizer and a SentencePiece one, each with its vocabulary."""
    tokenizers = {"bytes": Tokenizer(ModelSource.find(REAL_MODEL)), "words": Tokenizer(ModelSource.find(str(worded)))}
    return {
        kind: (one, Vocabulary(TokenizerData.of(one, 10**6, {one.eos_token_id}))) for kind, one in tokenizers.items()
    }


@pytest.fixture(scope="module", params=[("bytes", "words"), ("words", "bytes")], ids="-".join)
def pair(request, kinds):
    """The target's tokenizer, the draft model's, and the translation."""
    (target, target_vocabulary), (draft, draft_vocabulary) = map(kinds.get, request.param)
    return target, draft, Translation.between(target_vocabulary, draft_vocabulary)


def mid_text(tokenizer, text):
    """Tokenizes `text` after a line break, which keeps SentencePiece from putting a space before it."""
    return tokenizer.encode(f"x\n{text}", add_special_tokens=False)[len(tokenizer.encode("x\n")) :]


@pytest.mark.real_model
@settings(max_examples=150)
@given(text=TEXTS, data=st.data())
def test_the_draft_model_sees_its_own_cut_of_the_text_however_the_tokens_come_and_go(pair, text, data):
    target, draft, translation = pair
    tokens = mid_text(target, f"A word{text}")
    known = tokens[: len(mid_text(target, "A"))]
    translated = TranslatedText(translation, known, len(known))
    while (count := len(known)) < len(tokens):  # A step may end inside a character.
        if data.draw(st.booleans()):
            known += mid_text(target, data.draw(TEXTS).lstrip() or "a")
            translated.extend()
            del known[count:]
            translated.restart()
        known += tokens[count : count + data.draw(st.integers(1, 3))]
        before = translated.tokens.copy()
        assert before[: (num_kept := translated.extend())] == translated.tokens[:num_kept]
    assert draft.decode(translated.tokens) == f"A word{text}"
    if max(map(len, text.encode().split(b" "))) < 4:  # A longer word may outgrow the tail.
        assert translated.tokens == mid_text(draft, f"A word{text}")


@pytest.mark.real_model
@given(tokens=st.lists(st.integers(0, 900) | st.integers(0, 50_000), min_size=1, max_size=12))
def test_no_tokens_harm_the_text_that_follows_them(pair, tokens):
    """They include special tokens, parts of characters, and ids that have no token."""
    target, draft, translation = pair
    translated = TranslatedText(translation, known := tokens[:1], 1)
    for token in [*tokens[1:], *mid_text(target, "So the end")]:
        known.append(token)
        translated.extend()
    ending = mid_text(draft, "So the end")[len(mid_text(draft, "So")) :]
    assert translated.tokens[-len(ending) :] == ending
    assert max(translated.tokens) < translation.to_draft.dest.size


@pytest.mark.real_model
def test_a_conversation_is_put_into_the_draft_models_template(pair):
    target, draft, translation = pair
    tokens = translation.to_draft.source.encode(target.render_chat(CHAT).encode())
    assert translation.to_draft.prompt_text(tokens) == draft.render_chat(CHAT).encode()
    assert translation.to_target.counterparts([draft.eos_token_id]) == [target.eos_token_id]


@pytest.mark.real_model
@given(text=TEXTS)
def test_the_likeliest_path_is_cut_as_the_target_would_cut_it(pair, text):
    target, draft, translation = pair
    tokens = mid_text(draft, f"A{text}")
    chain = trees_of({tuple(tokens[: depth + 1]): (Source.MODEL, 0.999) for depth in range(len(tokens))})
    trees = translation.to_target.trees(chain, chain.is_node)
    assert trees.is_valid(len(target.vocabulary))
    probs = trees.along_paths(trees.confidences, np.multiply)[0]
    likely = [path for path, prob in zip(trees.path_tokens(0), probs, strict=True) if prob > 0.9]
    assert list(max(likely, key=len)) == mid_text(target, f"A{text}")


@pytest.mark.real_model
def test_tokens_that_merge_share_out_their_probability(kinds):
    (_, digits), (_, words) = kinds["bytes"], kinds["words"]
    two, zero, seven = (digits.ids[digit] for digit in (b"2", b"0", b"7"))
    drafts = {(two,): (Source.MODEL, 0.8), (two, zero): (Source.MODEL, 0.75), (two, seven): (Source.RUNNER_UP, 0.125)}
    trees = trees_of(drafts)
    translated = by_path(Translation.between(words, digits).to_target.trees(trees, trees.is_node))
    assert {tuple(words.pieces[token] for token in path): node for path, node in translated.items()} == {
        (b"20",): (Source.MODEL, pytest.approx(0.6)),
        (b"2",): (Source.RUNNER_UP, pytest.approx(0.2)),
        (b"2", b"7"): (Source.MODEL, pytest.approx(0.5)),
    }


SETTINGS = [
    {"temperature": 0},
    {"temperature": 1.5},
    {"temperature": 1, "top_k": 20, "repetition_penalty": 3.0, "frequency_penalty": 2.0},
    {"temperature": 1, "json_schema": {"type": "array", "items": {"type": "integer"}, "minItems": 30}},
]


@pytest.mark.parametrize("changes", SETTINGS)
def test_a_twin_with_other_ids_drafts_as_well_as_the_model_itself(tiny, tmp_path, changes):
    """That needs the noise, the bias, the penalties and the grammar to be mapped."""
    options = {"draft_tokens": 4, "draft_branches": 1, "draft_quantization": "none"}
    params = SamplingParams(max_tokens=40, seed=1, logit_bias=ASCII_ONLY | {0: -100, 1: -100}, **changes)
    twin, itself = (
        load(tiny, draft=draft, **options).generate("Once", params)[0]
        for draft in (write_relabelled(tiny, tmp_path / "twin"), tiny)
    )
    assert twin.token_ids == itself.token_ids
    # The byte 0xFF is in no text, so its token has no counterpart and escapes the bias.
    assert twin.speculation.num_accepted_draft_tokens >= itself.speculation.num_accepted_draft_tokens - 2 > 25


@pytest.mark.parametrize("is_reversed", [False, True])
def test_the_text_never_changes(tiny, worded, is_reversed):
    target, draft = (worded, tiny) if is_reversed else (tiny, worded)
    llm = load(target, draft=[draft, "lookup"], draft_tokens=5)
    params = [replace(SamplingParams(max_tokens=40, seed=2), **changes) for changes in SETTINGS]
    prompts = ["the License, the License", "你好", "<|turn|>2024</s>", "a"]
    results = llm.generate(prompts, params)
    assert list(map(outcome, results)) == list(map(outcome, alone(llm, prompts, params)))
    assert all(result.speculation.num_draft_tokens for result in results[:3])


@pytest.mark.parametrize("mode", ["ordinary", "parallel", "hybrid"])
def test_one_remote_drafter_serves_targets_with_three_tokenizers(tiny, worded, tmp_path, patient_target, mode):
    twin = write_relabelled(tiny, tmp_path / "twin")
    params = SamplingParams(max_tokens=60, temperature=1, seed=1, logit_bias=ASCII_ONLY | {0: -100, 1: -100})
    with drafter_thread(twin) as server, ExitStack() as stack:
        models = tiny, worded, twin
        targets = [stack.enter_context(target_of(model, server.address, draft_mode=mode)) for model in models]
        eventually(lambda: all(client.is_up for target in targets for client in target.remote.clients))
        for model, target in zip(models, targets, strict=True):
            verify_until_the_drafter_is_done(target, server)
            (result,) = complete(target, ["the License"], [params])
            assert outcome(result) == outcome(load(model, draft="none").generate("the License", params)[0])
            assert result.speculation.num_draft_tokens
            assert result.speculation.num_accepted_draft_tokens > 30 or model is worded  # which is another model
        assert len(server.sessions.targets) == 3
        assert not server.sessions.counts.refusals


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"compressed_json": b"junk"}, "is damaged"),
        ({"compressed_json": zlib.compress(b"\xff")}, "is damaged"),
        ({"compressed_json": zlib.compress(b"{}")[:-1]}, "cut short"),
        ({"compressed_json": zlib.compress(bytes(wire.MAX_TOKENIZER_BYTES + 9), 1)}, "more than 67,108,864 bytes"),
        ({"compressed_json": zlib.compress(b"{}")}, "cannot be translated"),
        ({"compressed_json": zlib.compress(b"byte_tokenizer")}, "cannot be translated"),
        ({"num_ids": 3}, "cannot be translated"),
        ({"num_ids": 2**30}, "malformed"),
    ],
)
def test_a_bad_tokenizer_on_the_wire_is_refused_with_its_cause(tiny, changes, cause):
    tokenizer = Tokenizer(ModelSource.find(str(tiny)))
    data = TokenizerData.of(tokenizer, 258, {0})
    frame = wire.encode(msgspec.structs.replace(wire.pack_tokenizer(data), **changes))
    with pytest.raises(wire.WireError, match=cause):
        Vocabularies(tokenizer.fingerprint, lambda: data).translation(wire.decode_for_drafter(frame))
