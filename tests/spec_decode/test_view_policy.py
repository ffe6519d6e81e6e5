"""The choice between a view and full verification, on a simulated machine: no clock is read."""

import pytest

from paceline.kv_cache.partial.drift import PartialMetrics
from paceline.kv_cache.partial.protocol import ViewQuestion
from paceline.runner.latency_model import LatencyModel
from paceline.spec_decode.policy.views import DecodeStep, ViewPolicy

CONTEXT, VIEW = 50_000, 2000


def question_at(drift, is_offloaded=False):
    """Of a request that has checked so many tokens that no guess counts."""
    checks = PartialMetrics(num_checked_tokens=10**5, num_drifted_tokens=round(drift * 10**5))
    return ViewQuestion(CONTEXT, VIEW, is_offloaded, checks)


def step(seconds, rows=1, tokens=1, *, slots=CONTEXT, streamed=0, holds=False, confirms=False, **more):
    counts = 1, rows, slots, CONTEXT, streamed, tokens, tokens * holds
    has_view, mean_round = more.pop("has_view", confirms or slots < CONTEXT), None if confirms else (rows, tokens)
    return DecodeStep(*counts, 0.0, seconds, seconds, has_view, confirms, mean_round, **more)


def partial_over_full(policy, partial_seconds, refresh_seconds, cycles=300):
    """A full step takes a second, and any step gives 4 tokens."""
    question, seconds = question_at(0)._replace(interval=20), 0.0
    for _ in range(cycles):
        steps = [step(1.0, 16, 4)] * 5
        if policy.choose(question):
            steps = [step(refresh_seconds, 36, 4, has_view=True), *[step(partial_seconds, 16, 4, slots=VIEW)] * 4]
        for one in steps:
            policy.observe(one)
            seconds += one.seconds
    return 5 * cycles / seconds


@pytest.mark.parametrize(("partial", "refresh"), [(0.95, 4), (0.95, 1.95), (0.85, 1.85), (0.7, 1.5), (0.3, 1.2)])
def test_partial_verification_is_about_as_fast_as_the_better_of_the_view_and_full(partial, refresh):
    best = max(5 / (4 * partial + refresh), 1)
    assert partial_over_full(ViewPolicy(lambda: LatencyModel(1, 0.01)), partial, refresh) > 0.97 * best


def test_a_view_that_becomes_faster_is_found_again_and_an_offloaded_request_always_has_one():
    policy = ViewPolicy(lambda: LatencyModel(1, 0.01))
    partial_over_full(policy, 1, 3, cycles=20)
    question = question_at(0)._replace(interval=20)
    assert (policy.choose(question), policy.choose(question._replace(is_offloaded=True))) == (0, 20)
    partial_over_full(policy, 0.3, 1.2, cycles=100)
    assert partial_over_full(policy, 0.3, 1.2) > 2


def after_full_steps(model, question, mean_round=(1, 1), stream_seconds=0.0):
    policy = ViewPolicy(lambda: model)
    assert bool(policy.choose(question)) == question.is_offloaded
    seconds = model.seconds(mean_round[0], CONTEXT) + stream_seconds
    for _ in range(32):
        policy.observe(step(seconds, *mean_round, streamed=CONTEXT * question.is_offloaded))
    return policy


def test_the_policy_holds_tokens_where_reading_the_kv_is_the_cost():
    def hold(slot_row_seconds, drift=0.02, stream_seconds=0.0):
        model = LatencyModel(0.01, 1e-5, slot_share=1e-4, slot_row_seconds=slot_row_seconds)
        question = question_at(drift, stream_seconds > 0)
        return after_full_steps(model, question, stream_seconds=stream_seconds).choose(question)

    assert hold(1e-8, drift=0.002) > hold(1e-8) > hold(1e-8, drift=0.2) > hold(1e-8, drift=0.9) == 0
    assert hold(1e-6) == 0 < hold(1e-6, stream_seconds=0.5)


@pytest.mark.parametrize(("full_round", "holds"), [((8, 3), True), ((32, 6), False)])
def test_holding_is_compared_with_the_trees_that_full_steps_have(full_round, holds):
    model, question = LatencyModel(0.01, 1e-5, slot_share=6e-5, slot_row_seconds=1e-9), question_at(0.02)
    policy = after_full_steps(model, question, full_round)
    for _ in range(30):
        policy.observe(step(model.seconds(8, VIEW), 8, 3, slots=VIEW, holds=True))
    assert bool(policy.choose(question)) == holds


def test_a_new_request_starts_from_the_drift_of_the_others():
    model = LatencyModel(0.01, 1e-5, slot_share=1e-4, slot_row_seconds=1e-8)
    new = ViewQuestion(CONTEXT, VIEW, False, PartialMetrics())
    policy = after_full_steps(model, new)
    hopeful_hold = policy.choose(new)
    for _ in range(8):
        policy.observe(step(model.seconds(1, CONTEXT), checks=(12, 60)))
    assert min(hopeful_hold, policy.choose(question_at(0.01))) > policy.choose(new) > 0


@pytest.mark.parametrize(("share_confirmed", "min_speed"), [(1.0, 1.5), (0.1, 0.97)])
def test_holding_that_yields_less_than_predicted_is_seldom_tried(share_confirmed, min_speed):
    model = LatencyModel(0.01, 1e-5, slot_share=2e-5, slot_row_seconds=1e-8)
    full_seconds, partial_seconds = model.seconds(1, CONTEXT), model.seconds(1, VIEW)
    policy, steps, holds = after_full_steps(model, question := question_at(0.02)), [], []
    while len(steps) < 4000:
        holds.append(hold := policy.choose(question))
        cycle = [step(partial_seconds, slots=VIEW, holds=True)] * hold or [step(full_seconds)]
        if hold:
            confirmed = round(share_confirmed * hold) + 1
            cycle.append(step(model.seconds(1 + hold, CONTEXT), 1 + hold, confirmed, confirms=True))
        for one in cycle:
            policy.observe(one)
        steps += cycle
    tokens = sum(one.num_tokens - one.num_held_tokens for one in steps)
    assert tokens * full_seconds / sum(one.seconds for one in steps) > min_speed
    assert any(holds[len(holds) // 2 :])
