"""The adaptive policy on a simulated machine: no clock is read."""

import random

import numpy as np
import pytest

from paceline.backends.sampling import Rankings
from paceline.backends.segments import NO_TOKEN, ROOT, ints, padded_rows
from paceline.runner.latency_model import LatencyModel
from paceline.spec_decode.policy.acceptance import AcceptanceEstimator
from paceline.spec_decode.policy.draft_trees import DraftTrees
from paceline.spec_decode.policy.planner import DraftPlanner
from paceline.spec_decode.policy.policies import AdaptivePolicy, Load, Round
from paceline.spec_decode.tree import Node, Source, TreeBatch
from tests.spec_decode.trees import chain


def machine(rows):
    """Six rows are free."""
    return max(0.060, 0.010 * rows)


def measured(time_pass=machine, probe_rows=(1, 4, 8, 16), **known):
    return LatencyModel(0.0, 0.0, **known).fitted(time_pass, probe_rows)


def choose(budget, trees, max_depths):
    return budget.choose(range(len(trees)), TreeBatch.of(trees), ints(max_depths)).sizes.tolist()


def simulate(requests, acceptance, draft_seconds=0.0, policy=None, rounds=400):
    """The speed over plain decoding, and the draft rows in the last round. The drafter always claims 0.7."""
    policy, dice = policy or AdaptivePolicy(measured()), random.Random(0)
    load, tokens, seconds = Load(requests, requests, 200), 0, 0.0
    for _ in range(rounds):
        budget = policy.plan(load)
        waited = min(draft_seconds, budget.wait_seconds)
        proposed = [chain(12) if waited == draft_seconds else []] * requests
        sizes = choose(budget, proposed, [99] * requests)
        rows, accepted, committed = sum(sizes), {}, []
        for request_id, size in enumerate(sizes):
            run = 0
            while run < size + 1 and dice.random() < acceptance:
                run += 1
            accepted[request_id] = kept = min(run, size)
            committed.append([1] * kept + [1 if run > kept else 2])
        policy.acceptance.observe(range(requests), TreeBatch.of(proposed), padded_rows(committed, NO_TOKEN))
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
    policy = AdaptivePolicy(measured())
    assert simulate(1, 0.0, draft_seconds, policy)[0] > 0.95
    simulate(1, 0.9, 0.01, policy)
    assert simulate(1, 0.9, 0.01, policy)[0] > 3


def test_a_drafter_is_tried_again_even_if_planning_takes_more_than_the_allowance():
    policy, load, waits = AdaptivePolicy(measured()), Load(1, 1, 200), []
    for _ in range(400):
        waits.append(policy.plan(load).wait_seconds)
        policy.observe(Round(load, 0, {0: 0}, waits[-1] or 0.03 * machine(1), machine(1)))
    assert 0 < sum(map(bool, waits[200:])) < 10


def ask_in_vain(policy, load, asking_share, steps):
    """Returns the time of each step, in plain passes, if the drafter never has a draft."""
    times = []
    for _ in range(steps):
        is_asked = not policy.skips(load)
        if is_asked:
            plain = policy.plan(load).plain_seconds
            policy.observe(Round(load, 0, {}, asking_share * plain, plain))
        times.append(1 + is_asked * asking_share)
    return times


@pytest.mark.parametrize("asking_share", [0.003, 0.03, 0.15])
def test_asking_a_useless_drafter_costs_little_and_a_cheap_one_is_always_asked(asking_share):
    times = ask_in_vain(AdaptivePolicy(measured()), Load(8, 8, 99), asking_share, 3000)[1000:]
    assert np.mean(times) < 1.025
    assert (min(times) > 1) == (asking_share == 0.003)
    assert max(times[-200:]) > 1


@pytest.mark.parametrize(("load", "skips"), [(Load(7, 7, 99), True), (Load(4, 4, 99), False), (Load(8, 90, 99), False)])
def test_a_pause_holds_neither_for_a_prefill_nor_for_a_much_smaller_batch(load, skips):
    policy = AdaptivePolicy(measured())
    while ask_in_vain(policy, Load(8, 8, 99), 0.15, 1) != [1]:
        pass
    assert policy.skips(load) == skips


def test_rows_go_to_the_likeliest_nodes_within_each_depth_limit():
    budget = AdaptivePolicy(measured()).plan(Load(3, 3, 3))
    assert choose(budget, [chain(5, 0.3), chain(5, 0.95), chain(5, 0.9)], [9, 2, 9]) == [0, 2, 1]


def test_a_request_that_lags_gets_the_rows():
    policy, load = AdaptivePolicy(measured()), Load(2, 2, 3)
    for _ in range(10):
        policy.observe(Round(load, 3, {0: 2, 1: 0}, 0.0, machine(5)))
    assert choose(policy.plan(load), [chain(5, 0.9), chain(5, 0.8)], [9, 9]) == [0, 3]


def test_the_cost_follows_memory_and_arithmetic_apart():
    cost = measured()
    for _ in range(40):
        cost.observe(1, 0.030)
        cost.observe(16, 0.320)
    assert (cost.seconds(1), cost.seconds(32)) == pytest.approx((0.030, 0.640), rel=0.05)


def test_long_contexts_do_not_make_rows_seem_expensive():
    cost = measured(slot_share=1e-4)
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


def gpu(rows, experts=1, active=1):
    """22 microseconds in each of 48 layers, and a roofline. Nine tenths of the weights are in the experts."""
    touched = 1 - (1 - active / experts) ** rows
    load, compute = 0.02 * (0.1 + 0.9 * touched), rows * 1e-4 * (0.1 + 0.9 * active / experts)
    return 48 * 22e-6 + (load**8 + compute**8) ** (1 / 8)


@pytest.mark.parametrize(("experts", "active"), [(1, 1), (8, 2), (128, 8)])
def test_the_fitted_times_are_right_from_one_row_to_a_thousand(experts, active):
    share = active / experts
    known = {"idle_expert_share": 0.9 * (1 - share) / (0.1 + 0.9 * share), "active_experts": share}
    model = measured(lambda rows: gpu(rows, experts, active), (1, 16, 64, 128, 256, 512, 1024), **known)
    rows = np.arange(1, 1025)
    assert model.curve(rows, 0) == pytest.approx(gpu(rows, experts, active), rel=0.05)
    assert model.seconds(num_rows := model.rows_within(0.022)) <= 0.022 < model.seconds(num_rows + 1)


def test_a_cpu_whose_loads_and_products_overlap_little_gets_a_soft_knee():
    model = measured(lambda rows: np.hypot(0.05, 0.01 * rows))
    assert model.seconds(5) == pytest.approx(np.hypot(0.05, 0.05), rel=0.03)


def test_rows_that_only_fill_a_recorded_size_are_free():
    model = LatencyModel(0.001, 0.001, padded_rows=ints([0, 1, 2, 4, 4]))
    assert model.curve(ints([3, 4, 9]), 0) == pytest.approx([0.004, 0.004, 0.009], rel=0.001)
    assert model.seconds(3) == model.seconds(4)


def test_acceptance_corrects_a_drafter_and_tells_requests_apart():
    acceptance, trees = AcceptanceEstimator(), TreeBatch.of([[Node(1, ROOT, Source.LOOKUP, 0.2)]] * 3)
    for _ in range(100):
        acceptance.observe([0, 1], trees.take([0, 1]), ints([1, 2])[:, None])
    right, wrong, unknown = acceptance.accept_probs([0, 1, 2], trees)[:, 0]
    assert unknown == pytest.approx(0.5, abs=0.05)
    assert wrong < 0.3 < 0.7 < right
    acceptance.release(0)
    acceptance.observe([3], TreeBatch.empty(1), ints([1])[None])
    assert acceptance.accept_probs([3, 1, 2], trees)[:, 0].tolist() == [unknown, wrong, unknown]


def grow(budget, num_requests, levels, width, children):
    """Grows trees in which each node gets one row of `children`, drawn at random."""
    rng, count = np.random.default_rng(0), num_requests
    limits = {"max_slots": np.full(count, levels * width), "max_depths": np.full(count, 99)}
    trees = DraftTrees(range(count), TreeBatch.empty(count), budget, branches=4, **limits)
    expansion = trees.first_expansion
    for level in range(levels + 1):
        if level:
            trees.growth.assign_slots(expansion := trees.growth.select(width))
        probs = rng.choice(np.float32(children), len(expansion.nodes))
        trees.attach(expansion, Rankings(np.indices(probs.shape)[1], probs))
    return trees


@pytest.mark.parametrize("requests", [1, 8, 32, 64])
def test_the_planned_shape_is_nearly_as_good_as_the_best_that_a_search_finds(requests):
    children = [[0.95, 0.02, 0.01, 0], [0.6, 0.2, 0.1, 0.05], [0.85, 0.08, 0.02, 0.01], [0.4, 0.25, 0.1, 0.05]]
    budget = AdaptivePolicy(measured(gpu, (1, 64, 1024)), 63).plan(Load(requests, requests, 2048))
    draft_model = LatencyModel(1e-3, 2e-6)
    planner = DraftPlanner(draft_model, stops_early=False)
    for _ in range(9):
        planner.record(grow(budget, 64, 2, 4, children).growth)
    repeats = 128 // requests

    def net_gain(levels, width):
        gains = -np.sort(-grow(budget, 128, levels, width, children).gains, axis=1)[:, :63].reshape(repeats, -1)
        best = -np.sort(-gains, axis=1)[:, : len(budget.row_costs) - 1]
        verified = (best.cumsum(1) - budget.row_costs[1 : best.shape[1] + 1]).max(1).mean()
        return verified - levels * draft_model.seconds(requests * width) * budget.tokens_per_second

    plan = planner.plan(requests, 0, budget)
    shapes = [(levels, width) for levels in range(0, 15, 2) for width in (1, 2, 4, 8, 16) if requests * width <= 512]
    assert net_gain(plan.levels, plan.width) > 0.95 * max(net_gain(*shape) for shape in shapes)


def test_a_draft_model_that_was_given_up_on_is_probed_again():
    planner, budget = (
        DraftPlanner(LatencyModel(0.01, 0.001), stops_early=True),
        AdaptivePolicy(measured()).plan(Load(1, 1, 99)),
    )
    for _ in range(9):
        planner.record(grow(budget, 16, 0, 1, [[0.01, 0, 0, 0]]).growth)
    gains = [planner.plan(1, 0, budget).net_gain for _ in range(20)]
    assert gains[0] < 0 < 0.5 < gains[-1]
