"""The adaptive policy on a simulated machine: no clock is read."""

import random

import numpy as np
import pytest

from paceline.backends.rounds import choice
from paceline.backends.rounds.tree import Node, Source, TreeBatch
from paceline.backends.sampling import Rankings
from paceline.backends.segments import NO_TOKEN, ROOT, ints, padded_rows
from paceline.runner.latency_model import LatencyModel
from paceline.spec_decode.policy.acceptance import AcceptanceEstimator
from paceline.spec_decode.policy.draft_trees import DraftTrees
from paceline.spec_decode.policy.planner import DraftPlanner
from paceline.spec_decode.policy.policies import AdaptivePolicy, Load, Measurement
from tests.spec_decode.trees import chain

SEATS = 128


def machine(rows):
    """Six rows are free."""
    return max(0.060, 0.010 * rows)


def measured(time_pass=machine, probe_rows=(1, 4, 8, 16), **known):
    return LatencyModel(0.0, 0.0, **known).fitted(time_pass, probe_rows)


def choose(budget, trees, max_depths):
    seats = np.arange(len(trees))
    terms = budget.choice(seats, 0 * seats + budget.max_tokens_per_request, budget.row_costs, seats < 0)
    return choice.choose(TreeBatch.of(trees), terms, ints(max_depths)).trees.sizes.tolist()


def observe(policy, load, rows, accepted, draft_seconds, verify_seconds, host_seconds=0.0, has_prefilled=False):
    times = draft_seconds, verify_seconds, draft_seconds + verify_seconds + host_seconds
    was_waited_for = policy.plan(load).wait_seconds > 0
    seats = np.arange(load.requests)
    policy.observe(Measurement(load, rows, seats, ints(accepted), *times, was_waited_for, has_prefilled))


def simulate(
    requests, acceptance, draft_seconds=0.0, policy=None, rounds=400, *, time_pass=machine, host=(0, 0), prefill=0
):
    """The speed over plain decoding, and the most draft rows in the last rounds. The drafter always claims 0.7.

    `host` has the seconds that only the clock between rounds shows, in a plain round and in one with drafts.
    The first draft also takes `prefill` seconds.
    """
    policy, dice = policy or AdaptivePolicy(measured(), SEATS), random.Random(0)
    load, tokens, seconds, all_rows = Load(requests, requests, max(200, 4 * requests)), 0, 0.0, []
    plain_seconds = time_pass(requests) + host[0]
    for _ in range(rounds):
        if policy.skips(load):
            policy.observe_rest(load, time_pass(requests), plain_seconds)
            tokens, seconds = tokens + requests, seconds + plain_seconds
            continue
        budget = policy.plan(load)
        waited = min(draft_seconds, budget.wait_seconds)
        proposed = [chain(12) if waited == draft_seconds else []] * requests
        if has_prefilled := bool(prefill and budget.wait_seconds):
            waited, prefill = waited + prefill, 0
        sizes = choose(budget, proposed, [99] * requests)
        rows, accepted, committed = sum(sizes), [], []
        for size in sizes:
            run = 0
            while run < size + 1 and dice.random() < acceptance:
                run += 1
            accepted.append(kept := min(run, size))
            committed.append([1] * kept + [1 if run > kept else 2])
        policy.acceptance.observe(np.arange(requests), TreeBatch.of(proposed), padded_rows(committed, NO_TOKEN))
        host_seconds = host[bool(proposed[0])]
        observe(policy, load, rows, accepted, waited, time_pass(requests + rows), host_seconds, has_prefilled)
        tokens += requests + sum(accepted)
        seconds += waited + time_pass(requests + rows) + host_seconds
        all_rows.append(rows)
    return tokens / seconds / (requests / plain_seconds), max(all_rows[-2:], default=0)


@pytest.mark.parametrize("requests", [1, 2, 4, 16, 32])
@pytest.mark.parametrize("acceptance", [0.0, 0.4, 0.7, 0.95])
def test_the_speed_is_near_that_of_the_best_fixed_draft(requests, acceptance):
    def speed(rows):
        gained = sum(acceptance ** (1 + row // requests) for row in range(rows))
        return (requests + gained) / requests * machine(requests) / machine(requests + rows)

    assert simulate(requests, acceptance)[0] > 0.92 * max(map(speed, range(12 * requests + 1)))


def test_a_full_batch_gets_no_drafts():
    assert simulate(16, 0.7) == (pytest.approx(1, abs=0.01), 0)


@pytest.mark.parametrize("draft_seconds", [0.003, 0.03, 0.1, 1000])
def test_a_slow_and_useless_drafter_costs_little_and_is_forgiven(draft_seconds):
    policy = AdaptivePolicy(measured(), SEATS)
    assert simulate(1, 0.0, draft_seconds, policy)[0] > 0.97
    simulate(1, 0.9, 0.01, policy)
    assert simulate(1, 0.9, 0.01, policy)[0] > 3


@pytest.mark.parametrize("acceptance", [0.05, 0.4, 0.78])
@pytest.mark.parametrize("slowdown", [1.5, 3])
def test_wide_passes_that_are_slower_than_the_fitted_curve_cause_no_loss(acceptance, slowdown):
    def time_pass(rows):
        return gpu(rows) * (slowdown if rows > 32 else 1)

    policy = AdaptivePolicy(measured(gpu, (1, 64, 1024)), SEATS)
    assert simulate(32, acceptance, 0.002, policy, time_pass=time_pass)[0] > 0.97


def test_the_hosts_share_of_a_round_counts_against_drafts():
    assert simulate(1, 0.4, 0.001, host=(0.001, 0.06))[0] > 0.97


def test_time_that_every_round_takes_outside_the_engine_does_not():
    assert simulate(1, 0.3, 0.001, host=(0.2, 0.2))[0] > 1.3


@pytest.mark.parametrize("prefill", [0.1, 0.6])
def test_short_answers_seldom_prefill_a_useless_drafter_and_always_a_good_one(prefill):
    def answer(acceptance, rounds):
        speed = simulate(1, acceptance, 0.02, policy, rounds, prefill=prefill)[0]
        policy.release(0)
        return speed

    policy = AdaptivePolicy(measured(), SEATS)
    assert np.mean([1 / answer(0.05, 100) for _ in range(30)][3:]) < 1.03
    assert min([answer(0.8, 40) for _ in range(30)][-5:]) > 1.5


def test_a_stall_does_not_end_good_drafts():
    policy, load = AdaptivePolicy(measured(), SEATS), Load(1, 1, 200)
    simulate(1, 0.8, 0.01, policy, 50)
    observe(policy, load, 5, [0], 5.0, 5.0, 5.0)
    assert simulate(1, 0.8, 0.01, policy, 100)[0] > 2


def test_a_few_unlucky_rounds_after_a_long_prefill_do_not_end_good_drafts():
    policy = AdaptivePolicy(measured(), SEATS)
    simulate(1, 0.0, 0.03, policy, 6, prefill=1.2)
    assert simulate(1, 0.8, 0.03, policy, 100)[0] > 1.8


def test_one_long_text_that_drafts_badly_does_not_end_the_drafts_for_later_ones():
    policy = AdaptivePolicy(measured(), SEATS)
    for acceptance in 0.8, 0.0:
        simulate(1, acceptance, 0.03, policy, 150, prefill=1.2)
        policy.release(0)
    assert simulate(1, 0.8, 0.03, policy, 200)[0] > 1.5


def ask_in_vain(policy, load, asking_share, steps):
    """Returns the time of each step, in plain passes, if the drafter never has a draft."""
    times, plain = [], machine(load.requests)
    for _ in range(steps):
        if is_skipped := policy.skips(load):
            policy.observe_rest(load, plain, plain)
        else:
            observe(policy, load, 0, [0] * load.requests, asking_share * plain, plain)
        times.append(1 if is_skipped else 1 + asking_share)
    return times


@pytest.mark.parametrize("asking_share", [0.003, 0.03, 0.15])
def test_asking_a_useless_drafter_costs_little_and_a_cheap_one_is_always_asked(asking_share):
    times = ask_in_vain(AdaptivePolicy(measured(), SEATS), Load(8, 8, 99), asking_share, 2000)[500:]
    assert np.mean(times) < 1.025
    assert (min(times) > 1) == (asking_share == 0.003)
    assert max(times[-200:]) > 1


@pytest.mark.parametrize(("requests", "skips"), [(9, True), (4, False)])
def test_a_rest_does_not_hold_for_a_much_smaller_batch(requests, skips):
    policy = AdaptivePolicy(measured(), SEATS)
    ask_in_vain(policy, Load(8, 8, 99), 0.5, 20)
    assert policy.skips(Load(requests, requests, 99)) == skips


def test_neither_a_prefill_nor_slow_wide_passes_make_a_plain_pass_seem_slow():
    policy, load = AdaptivePolicy(model := measured(), SEATS), Load(1, 1, 99)
    for _ in range(100):
        observe(policy, Load(1, 4, 99), 0, [0], 0.0, 10 * machine(4))
        observe(policy, load, 5, [3], 0.0, 2 * machine(6))
    assert (model.seconds(1), model.seconds(6)) == pytest.approx((machine(1), 2 * machine(6)), rel=0.1)


def test_rows_go_to_the_likeliest_nodes_within_each_depth_limit():
    budget = AdaptivePolicy(measured(), SEATS).plan(Load(3, 3, 3))
    assert choose(budget, [chain(5, 0.3), chain(5, 0.95), chain(5, 0.9)], [9, 2, 9]) == [0, 2, 1]


def test_a_request_that_lags_gets_the_rows():
    policy, load = AdaptivePolicy(measured(), SEATS), Load(2, 2, 3)
    for _ in range(8):
        policy.skips(load)
        observe(policy, load, 3, [2, 0], 0.0, machine(5))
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
        return AdaptivePolicy(LatencyModel(0.05, 0.005, 1e-4, 1.5e-6), 1).plan(Load(1, 1, 99, 32_000, refresh_slots))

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


def test_a_mixture_learns_how_many_experts_a_drafts_nodes_add():
    def seconds(rows, repeated=0.0):
        return 0.01 + 0.02 * (1 - repeated) * (1 - 0.75 ** (rows - 1))

    model = LatencyModel(0.01, 1e-4, idle_expert_share=2, active_experts=0.25)
    assert model.seconds(4) == pytest.approx(seconds(4), rel=0.01)
    for rows in [1, 2, 4] * 200:
        model.observe(rows, seconds(rows, repeated=0.5))
    assert model.curve(ints([1, 3, 6]), 0) == pytest.approx(seconds(ints([1, 3, 6]), repeated=0.5), rel=0.02)


def test_a_cpu_whose_loads_and_products_overlap_little_gets_a_soft_knee():
    model = measured(lambda rows: np.hypot(0.05, 0.01 * rows))
    assert model.seconds(5) == pytest.approx(np.hypot(0.05, 0.05), rel=0.03)


def test_rows_that_only_fill_a_recorded_size_are_free():
    model = LatencyModel(0.001, 0.001, padded_rows=ints([0, 1, 2, 4, 4]))
    assert model.curve(ints([3, 4, 9]), 0) == pytest.approx([0.004, 0.004, 0.009], rel=0.001)
    assert model.seconds(3) == model.seconds(4)


def test_acceptance_corrects_a_drafter_and_tells_requests_apart():
    acceptance, trees = AcceptanceEstimator(3), TreeBatch.of([[Node(1, ROOT, Source.LOOKUP, 0.2)]] * 3)
    for _ in range(100):
        acceptance.observe(ints([0, 1]), trees.take([0, 1]), ints([1, 2])[:, None])
    right, wrong, unknown = acceptance.corrections(np.arange(3)).accept_probs(trees)[:, 0]
    assert unknown == pytest.approx(0.5, abs=0.05)
    assert wrong < 0.3 < 0.7 < right
    acceptance.release(0)
    assert acceptance.corrections(np.arange(3)).accept_probs(trees)[:, 0].tolist() == [unknown, wrong, unknown]


def grow(budget, num_requests, levels, width, children):
    """Grows trees in which each node gets one row of `children`, drawn at random."""
    rng, count = np.random.default_rng(0), num_requests
    limits = {"max_slots": np.full(count, levels * width), "max_depths": np.full(count, 99)}
    trees = DraftTrees(np.arange(count), TreeBatch.empty(count), budget, branches=4, **limits)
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
    budget = AdaptivePolicy(measured(gpu, (1, 64, 1024)), SEATS, 63).plan(Load(requests, requests, 2048))
    draft_model = LatencyModel(1e-3, 2e-6)
    planner = DraftPlanner(draft_model, stops_early=False)
    for _ in range(9):
        planner.record(grow(budget, 64, 2, 4, children).growth)
    repeats = 128 // requests

    def net_gain(levels, width):
        gains = -np.sort(-grow(budget, 128, levels, width, children).growth.probs[:, :-1], axis=1)[:, :63].reshape(
            repeats, -1
        )
        best = -np.sort(-gains, axis=1)[:, : len(budget.row_costs) - 1]
        verified = (best.cumsum(1) - budget.row_costs[1 : best.shape[1] + 1]).max(1).mean()
        return verified - levels * draft_model.seconds(requests * width) * budget.tokens_per_second

    plan = planner.plan(requests, 0, budget)
    shapes = [(levels, width) for levels in range(0, 15, 2) for width in (1, 2, 4, 8, 16) if requests * width <= 512]
    assert net_gain(plan.levels, plan.width) > 0.95 * max(net_gain(*shape) for shape in shapes)


def test_no_level_is_planned_below_the_deepest_tree_that_may_be_verified():
    budget = AdaptivePolicy(measured(), SEATS, 2).plan(Load(1, 1, 99))
    assert DraftPlanner(LatencyModel(1e-7, 1e-9), stops_early=False).plan(1, 0, budget).levels == 1


def test_a_draft_model_that_was_given_up_on_is_probed_again():
    planner, budget = (
        DraftPlanner(LatencyModel(0.01, 0.001), stops_early=True),
        AdaptivePolicy(measured(), SEATS).plan(Load(1, 1, 99)),
    )
    for _ in range(9):
        planner.record(grow(budget, 16, 0, 1, [[0.01, 0, 0, 0]]).growth)
    gains = [planner.plan(1, 0, budget).net_gain for _ in range(20)]
    assert gains[0] < 0 < 0.5 < gains[-1]
