"""For one seed the answer is the same with any drafter or none, in any batch, under any memory pressure."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline import SamplingParams
from paceline.spec_decode.protocol import Drafter
from tests.engines import (
    DEAD,
    MALFORMED,
    ScriptedDrafter,
    alone,
    assert_idle,
    complete,
    endless,
    outcome,
    random_prompt,
    runtime_with,
)

PAGE_BYTES = 2 * 2 * 16 * (16 + 32) * 4
PROMPTS = st.builds(random_prompt, st.integers(1, 50), st.integers(0, 1))  # two seeds, so prefixes are shared
PARAMS = st.builds(
    SamplingParams,
    max_tokens=st.integers(4, 40),
    min_tokens=st.integers(0, 4),
    temperature=st.sampled_from([0, 0.6, 1.5]),
    top_k=st.sampled_from([0, 5]),
    top_p=st.sampled_from([1, 0.8]),
    min_p=st.sampled_from([0, 0.1]),
    repetition_penalty=st.sampled_from([1, 1.5]),
    presence_penalty=st.sampled_from([0, -2, 2]),
    frequency_penalty=st.sampled_from([0, -2, 2]),
    logit_bias=st.sampled_from([None, {0: 3, 9: -100}]),
    stop=st.sampled_from([None, ["e", "7"]]),
    logprobs=st.sampled_from([None, 2]),
    seed=st.integers(0, 2**64 - 1),
)
REQUESTS = st.lists(st.tuples(PROMPTS, PARAMS), min_size=1, max_size=5)
LIMITS = st.fixed_dictionaries(
    {
        "kv_cache_memory_bytes": st.sampled_from([6 * PAGE_BYTES, 9 * PAGE_BYTES, None]),
        "max_num_batched_tokens": st.sampled_from([3, 17, 256]),
        "max_num_seqs": st.sampled_from([2, 64]),
        "enable_prefix_caching": st.booleans(),
        "draft_tokens": st.sampled_from(["auto", 1, 12, 12]),
        "threads": st.integers(1, 3),
        "is_behind": st.booleans(),
    }
)
MOODS = ["perfect", "bushy", "wrong", "stalling", "dead", "malformed"]


def run_and_compare(runtime, prompts, params, expected):
    """Checks the answers against `expected`, and returns the numbers of verified and of accepted draft tokens."""
    results = complete(runtime, prompts, params)
    assert list(map(outcome, results)) == list(map(outcome, expected))
    assert_idle(runtime)
    return Counter(
        verified=sum(result.speculation.num_draft_tokens for result in results),
        accepted=sum(result.speculation.num_accepted_draft_tokens for result in results),
    )


@pytest.mark.parametrize(
    "moods",
    [
        *([mood] for mood in ("perfect", "bushy", "wrong", "stalling")),
        pytest.param(["dead"], marks=pytest.mark.drafter_fails(DEAD)),
        pytest.param(["malformed"], marks=pytest.mark.drafter_fails(MALFORMED)),
        pytest.param(MOODS, marks=pytest.mark.drafter_fails(f"{DEAD}|{MALFORMED}"), id="fickle"),
    ],
    ids="+".join,
)
def test_scripted_drafters(tiny, plain, moods):
    draft_tokens = Counter()

    @settings(max_examples=20)
    @given(requests=REQUESTS, limits=LIMITS)
    def check(requests, limits):
        prompts, params = zip(*requests, strict=True)
        expected = alone(plain, prompts, params)
        drafter = ScriptedDrafter([result.prompt_token_ids + result.token_ids for result in expected], moods)
        draft_tokens.update(run_and_compare(runtime_with(tiny, drafter, **limits), prompts, params, expected))
        assert not drafter.known

    check()
    # An engine that dropped every draft would give the same tokens too.
    assert bool(draft_tokens["verified"]) == bool({"perfect", "bushy", "wrong"} & set(moods))
    assert bool(draft_tokens["accepted"]) == bool({"perfect", "bushy"} & set(moods))


@pytest.mark.parametrize("kinds", [["lookup"], ["model"], ["lookup", "model"]], ids="+".join)
def test_real_drafters(tiny, tiny_cousin, plain, kinds):
    draft_tokens = Counter()

    @settings(max_examples=30)
    @given(requests=REQUESTS, limits=LIMITS)
    def check(requests, limits):
        prompts, params = zip(*requests, strict=True)
        runtime = runtime_with(tiny, draft=[tiny_cousin if kind == "model" else kind for kind in kinds], **limits)
        draft_tokens.update(run_and_compare(runtime, prompts, params, alone(plain, prompts, params)))

    check()
    assert 0 < draft_tokens["accepted"] < draft_tokens["verified"]


@pytest.mark.parametrize(("mood", "accepted"), [("perfect", 29), ("bushy", 29), ("wrong", 0)])
def test_scripted_drafts_are_really_verified(tiny, plain, mood, accepted):
    (expected,) = plain.generate([5, 6], endless(35))
    runtime = runtime_with(tiny, ScriptedDrafter([[5, 6, *expected.token_ids]], [mood]), draft_tokens=12)
    (result,) = complete(runtime, [[5, 6]], [endless(35)])
    assert result.speculation.num_draft_tokens >= 29
    assert result.speculation.num_accepted_draft_tokens == accepted


@pytest.mark.drafter_fails(DEAD)
def test_a_dead_drafter_is_reported_and_asked_ever_less_often(tiny, caplog):
    runtime = runtime_with(tiny, ScriptedDrafter([], ["dead"]), draft_tokens=4)
    complete(runtime, [[5]], [endless(250)])
    assert 3 < caplog.text.count(DEAD) < 10


@pytest.mark.drafter_fails("ZeroDivisionError")
@pytest.mark.parametrize("method", ["needs_host", "draft", "learn", "announce"])
def test_a_drafter_may_fail_in_any_call(tiny, plain, method):
    methods = {"draft": lambda *_: None, "is_remote": True, method: lambda *_: 1 / 0}
    runtime = runtime_with(tiny, type("Failing", (Drafter,), methods)(), is_behind=True, draft_tokens=4)
    assert outcome(complete(runtime, [[5]], [endless(9)])[0]) == outcome(plain.generate([5], endless(9))[0])


def test_the_reference_back_end_gives_the_same_tokens(tiny, tiny_cousin, plain):
    prompts, params = [random_prompt(20), random_prompt(7, 1)], [endless(30), endless(30, temperature=1, seed=3)]
    runtime = runtime_with(tiny, backend="reference", draft=["lookup", tiny_cousin], draft_tokens=6)
    results = complete(runtime, prompts, params)
    assert list(map(outcome, results)) == list(map(outcome, alone(plain, prompts, params)))
    assert all(result.speculation.num_accepted_draft_tokens for result in results)
