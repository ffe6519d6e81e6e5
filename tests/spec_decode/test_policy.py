"""The adaptive policy on a simulated machine: no clock is read."""

import random

import pytest

from paceline.backends.segments import ROOT
from paceline.spec_decode.policy.acceptance import AcceptanceEstimator
from paceline.spec_decode.policy.forecast import Forecast
from paceline.spec_decode.policy.latency_model import LatencyModel
from paceline.spec_decode.policy.policies import AdaptivePolicy, Load, Round, choose_drafts
from paceline.spec_decode.tree import Node, Source, TokenTree


def machine(rows):
    """Six rows are free."""
    return max(0.060, 0.010 * rows)


def chain(length, confidence=0.7):
    return TokenTree([Node(1, index - 1, Source.MODEL, confidence) for index in range(length)])


def simulate(requests, acceptance, draft_seconds=0.0, policy=None, rounds=400):
    """The speed over plain decoding, and the draft rows in the last round. The drafter always claims 0.7."""
    policy, dice = policy or AdaptivePolicy(LatencyModel.measure(machine)), random.Random(0)
    load, tokens, seconds = Load(requests, requests, 200), 0, 0.0
    for _ in range(rounds):
        budget = policy.plan(load)
        waited = min(draft_seconds, budget.wait_seconds)
        proposed = dict.fromkeys(range(requests), chain(12)) if waited == draft_seconds else {}
        drafts = choose_drafts(proposed, dict.fromkeys(proposed, 99), budget)
        rows, accepted = sum(map(len, drafts.values())), dict.fromkeys(range(requests), 0)
        for request_id, tree in proposed.items():
            run = 0
            while run < len(drafts.get(request_id, ())) + 1 and dice.random() < acceptance:
                run += 1
            kept = min(run, len(drafts.get(request_id, ())))
            policy.acceptance.observe(request_id, tree, [1] * kept + [1 if run > kept else 2])
            accepted[request_id] = kept
        policy.observe(Round(load, rows, accepted, waited, machine(requests + rows)))
        tokens += requests + sum(accepted.values())
        seconds += waited + machine(requests + rows)
    return tokens / seconds / (requests / machine(requests)), rows


@pytest.mark.parametrize("requests", [1, 2, 4, 16, 32])
@pytest.mark.parametrize("acceptance", [0.0, 0.4, 0.7, 0.95])
def test_the_speed_is_near_that_of_the_best_fixed_draft(requests, acceptance):
    def speed(rows):
        gained = sum(acceptance ** (1 + row // requests) for row in range(rows))
        return (requests + gained) / requests * machine(requests) / machine(requests + rows)

    assert simulate(requests, acceptance)[0] > 0.92 * max(map(speed, range(12 * requests + 1)))


def test_a_full_batch_gets_no_drafts():
    assert simulate(16, 0.7) == (pytest.approx(1, abs=0.01), 0)


@pytest.mark.parametrize("draft_seconds", [0.03, 0.1, 1000])
def test_a_slow_and_useless_drafter_costs_little_and_is_forgiven(draft_seconds):
    policy = AdaptivePolicy(LatencyModel.measure(machine))
    assert simulate(1, 0.0, draft_seconds, policy)[0] > 0.95
    simulate(1, 0.9, 0.01, policy)
    assert simulate(1, 0.9, 0.01, policy)[0] > 3


def test_a_drafter_is_tried_again_even_if_planning_takes_more_than_the_allowance():
    policy, load, waits = AdaptivePolicy(LatencyModel.measure(machine)), Load(1, 1, 200), []
    for _ in range(400):
        waits.append(policy.plan(load).wait_seconds)
        policy.observe(Round(load, 0, {0: 0}, waits[-1] or 0.03 * machine(1), machine(1)))
    assert 0 < sum(map(bool, waits[200:])) < 10


def test_rows_go_to_the_likeliest_nodes_within_each_depth_limit():
    budget = AdaptivePolicy(LatencyModel.measure(machine)).plan(Load(3, 3, 3))
    chosen = choose_drafts({0: chain(5, 0.3), 1: chain(5, 0.95), 2: chain(5, 0.9)}, {0: 9, 1: 2, 2: 9}, budget)
    assert {request_id: len(tree) for request_id, tree in chosen.items()} == {1: 2, 2: 1}


def test_a_request_that_lags_gets_the_rows():
    policy, load = AdaptivePolicy(LatencyModel.measure(machine)), Load(2, 2, 3)
    for _ in range(10):
        policy.observe(Round(load, 3, {0: 2, 1: 0}, 0.0, machine(5)))
    chosen = choose_drafts({0: chain(5, 0.9), 1: chain(5, 0.8)}, {0: 9, 1: 9}, policy.plan(load))
    assert {request_id: len(tree) for request_id, tree in chosen.items()} == {1: 3}


def test_the_cost_follows_memory_and_arithmetic_apart():
    cost = LatencyModel.measure(machine)
    for _ in range(40):
        cost.observe(1, 0.030)
        cost.observe(16, 0.320)
    assert (cost.seconds(1), cost.seconds(32)) == pytest.approx((0.030, 0.640), rel=0.05)


def test_long_contexts_do_not_make_rows_seem_expensive():
    cost = LatencyModel.measure(machine, slot_share=1e-4)
    for _ in range(100):
        cost.observe(16, machine(16) + 0.120, num_slots=20_000)
    assert cost.seconds(17, 20_000) - cost.seconds(16, 20_000) == pytest.approx(0.010, rel=0.05)


def test_attention_makes_rows_expensive_only_at_long_context_and_its_time_is_learnt():
    cost = LatencyModel(0.05, 0.005, slot_share=1e-4, slot_row_seconds=1.1e-6)
    for rows in [1, 4, 8] * 100:
        cost.observe(rows, 0.05 + 32_000 * max(5e-6, rows * 1.5e-6), 32_000)
    assert cost.seconds(9, 32_000) - cost.seconds(8, 32_000) == pytest.approx(32_000 * 1.5e-6, rel=0.15)
    assert cost.seconds(2, 300) == pytest.approx(cost.seconds(1, 300), rel=0.01)


def test_a_refresh_costs_its_rows_at_the_rate_of_the_partial_steps():
    def budget(refresh_slots):
        return AdaptivePolicy(LatencyModel(0.05, 0.005, 1e-4, 1.5e-6)).plan(Load(1, 1, 99, 32_000, refresh_slots))

    assert budget(30_000).row_costs[6] > 3 * budget(0).row_costs[6]


def test_acceptance_corrects_a_drafter_and_tells_requests_apart():
    acceptance, node = AcceptanceEstimator(), Node(1, ROOT, Source.LOOKUP, 0.2)
    for _ in range(100):
        acceptance.observe(0, TokenTree([node]), [1])
        acceptance.observe(1, TokenTree([node]), [2])
    assert acceptance.estimate(2, node) == pytest.approx(0.5, abs=0.05)
    assert acceptance.estimate(1, node) < 0.3 < 0.7 < acceptance.estimate(0, node)


def test_a_draft_model_that_was_given_up_on_is_probed_again():
    forecast, budget = Forecast(), AdaptivePolicy(LatencyModel.measure(machine)).plan(Load(1, 1, 99))
    for _ in range(100):
        forecast.record(AcceptanceEstimator(), 0, chain(1, 0.01).nodes)
    gains = []
    for _ in range(20):
        forecast.begin_round()
        gains.append(forecast.gain_function([], [1.0], budget)(1))
    assert gains[0] < 0.02 < 0.5 < gains[-1]
