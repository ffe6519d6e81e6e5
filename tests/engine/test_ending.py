"""Answers end at the right token, wherever in an accepted run that is."""

import pytest

from tests.checkpoints import EOS
from tests.engines import REAL_MODEL, endless, greedy, load_self_drafting, outcome, random_prompt

COUNT = "1, 2, 3, 4,"


def same_with_drafts(pair, prompt, params):
    expected, actual = (llm.generate(prompt, params)[0] for llm in pair)
    assert outcome(actual) == outcome(expected)
    return actual


@pytest.fixture(scope="module")
def real_pair(real_plain):
    """SmolLM2-135M with no drafter, and as its own drafter."""
    return real_plain, load_self_drafting(REAL_MODEL, quantization="int8")


@pytest.mark.real_model
class TestCounting:
    def test_max_tokens(self, real_pair):
        for limit in range(1, 13):
            result = same_with_drafts(real_pair, COUNT, greedy(limit))
            assert (len(result.token_ids), result.finish_reason) == (limit, "length")
        assert result.text == " 5, 6, 7, 8,"
        assert result.speculation.mean_acceptance_length >= 3

    def test_a_stop_string_against_max_tokens(self, real_pair):
        for limit in range(6, 15):
            result = same_with_drafts(real_pair, COUNT, greedy(limit, stop="7"))
            assert result.finish_reason == ("stop" if limit >= 8 else "length")
            assert result.text == (" 5, 6, " if limit >= 7 else " 5, 6,")

    def test_min_tokens_outlasts_a_stop_string(self, real_pair):
        result = same_with_drafts(real_pair, COUNT, greedy(30, stop=",", min_tokens=10))
        assert (result.text, len(result.token_ids)) == (" 5, 6, 7, 8", 12)

    @pytest.mark.parametrize(("stop", "text"), [("6, 7", " 5, "), ("6, 8", " 5, 6, 7, 8,")])
    def test_no_part_of_a_stop_is_streamed(self, real_pair, stop, text):
        for llm in real_pair:
            assert "".join(llm.stream(COUNT, greedy(12, stop=stop))) == text

    def test_emoji_are_streamed_whole(self, real_pair):
        pieces = list(real_pair[1].stream("🎉" * 8, greedy(24)))
        assert "".join(pieces) == "🎉" * 8

    def test_penalties_and_a_banned_comma(self, real_pair):
        comma = real_pair[0].generate(COUNT, greedy(3))[0].token_ids[-1]
        for settings in [{"presence_penalty": 2}, {"frequency_penalty": 2}, {"frequency_penalty": -2}, {"min_p": 0.2}]:
            same_with_drafts(real_pair, COUNT, greedy(16, temperature=0.7, seed=1, **settings))
        assert comma not in same_with_drafts(real_pair, COUNT, greedy(16, logit_bias={comma: -100})).token_ids


def test_nothing_follows_a_stop_token_inside_a_run(plain, self_drafting):
    (whole,) = plain.generate("abc", endless(20))
    for token in whole.token_ids:
        result = same_with_drafts((plain, self_drafting), "abc", endless(20, stop_token_ids=[token], logprobs=0))
        length = whole.token_ids.index(token) + 1
        assert (result.token_ids, result.stop_reason) == (whole.token_ids[:length], token)
        assert len(result.logprobs) == length >= result.speculation.num_accepted_draft_tokens
        assert result.text == plain.generate("abc", endless(length - 1))[0].text


def test_eos_ends_a_run_as_soon_as_min_tokens_allows(plain, self_drafting):
    for least in range(12):
        result = same_with_drafts((plain, self_drafting), "abc", greedy(20, min_tokens=least, logit_bias={EOS: 100}))
        assert (result.token_ids[least:], result.finish_reason) == ([EOS], "stop")


def test_drafting_goes_on_past_an_ignored_eos(self_drafting):
    (result,) = self_drafting.generate("abc", endless(28, logit_bias={EOS: 100}))
    assert result.token_ids == [EOS] * 28
    assert result.speculation.num_accepted_draft_tokens == 23


@pytest.mark.parametrize("max_tokens", [None, 1000])
def test_the_context_fills_exactly_and_no_draft_passes_it(tiny, plain, monkeypatch, max_tokens):
    llm = load_self_drafting(tiny, max_model_len=48)
    model, positions = llm._runtime.engine.runner, []
    plan = model.kv_cache.plan
    monkeypatch.setattr(model.kv_cache, "plan", lambda segments: positions.extend(segments.positions) or plan(segments))
    for length in range(36, 48):
        (result,) = llm.generate(random_prompt(length), endless(max_tokens))
        assert outcome(result) == outcome(plain.generate(random_prompt(length), endless(48 - length))[0])
    assert max(positions) == 46
