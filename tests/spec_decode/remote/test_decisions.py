"""The mode controller and the breaker, which read no clock."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline.spec_decode.remote.client.breaker import Breaker, State
from paceline.spec_decode.remote.client.modes import ModeController, rollback_threshold


@given(st.integers(2, 9), st.floats(1.05, 6), st.floats(0.001, 0.1), st.floats(1.01, 20))
def test_the_threshold_is_the_papers_under_its_assumptions(gamma, gain, draft, headroom):
    verify = headroom * gamma * draft
    papers = (gamma - 1) * gain * draft / ((verify + (gamma - 1) * draft) * (gain - 1))
    ours = rollback_threshold(
        gain, verify_all=verify, verify_survivors=verify, repair=(gamma - 1) * draft, predraft=gamma * draft
    )
    assert ours == pytest.approx(papers)


def controller(gain, repair, step=lambda rows: 0.1, ahead=0.0, setting="hybrid", requests=8):
    modes = ModeController(setting)
    modes.begin_round(requests, step, is_adaptive=True)
    for _ in range(200):
        modes.observe_gain(gain, 3)
        modes.observe_repair(repair)
        modes.observe_predraft(ahead)
    return modes


@given(st.floats(1.05, 4), st.floats(0.001, 0.2), st.floats(0, 0.01), st.integers(0, 8))
def test_hybrid_takes_the_mode_that_gains_more_tokens_a_second(gain, repair, row, rolled_back):
    def step(rows):
        return 0.1 + row * rows

    r = rolled_back / 8
    rates = {"ordinary": gain / (step(24) + repair), "parallel": (r + (1 - r) * gain) / step(24 * (1 - r))}
    assert rates[controller(gain, repair, step).choose(r)] > 0.999 * max(rates.values())


def test_rows_that_rollbacks_free_count_at_their_cost_if_the_survivors_can_take_them():
    def step(rows):
        return max(0.1, 0.1 + 0.01 * (rows - 23))

    modes = controller(2.5, 0.01, step)
    assert modes.choose(0.375) == "parallel"
    modes.begin_round(8, step, is_adaptive=False)
    assert modes.choose(0.375) == "ordinary"


def test_predrafts_that_outlast_the_pass_are_not_waited_for():
    assert controller(3, 0.1, ahead=0.05).awaits_late_predrafts()
    assert not controller(3, 0.1, ahead=0.4).awaits_late_predrafts()
    assert controller(3, 0.1, ahead=0.4, setting="parallel").awaits_late_predrafts()
    # Half of the requests gain three tokens, which is worth two plain passes, however slow a repair would be.
    assert controller(3, 9.0, ahead=0.19).awaits_late_predrafts(is_behind=True)
    assert not controller(3, 9.0, ahead=0.21).awaits_late_predrafts(is_behind=True)


def test_a_repair_that_once_was_slow_is_timed_again():
    modes = controller(3, 5.0)
    for interval in 32, 64, 128, 256, 512, 512:
        assert [modes.choose(1.0) for _ in range(interval)] == ["parallel"] * (interval - 1) + ["ordinary"]
        modes.observe_repair(5.0)


def test_a_gpu_commits_to_a_parallel_round_if_catching_up_would_cost_more_than_the_likely_repairs_gain():
    def expects_parallel(requests, catch_up_seconds):
        modes = controller(3, 0.04, requests=requests)
        for _ in range(200):
            modes.choose(0.25)
            modes.observe_repair(0.04)
        return modes.expects_parallel(catch_up_seconds)

    # Parallel rounds gain 2.5 tokens in 0.1 s, so an ordinary one may take 0.02 s more. One request seldom needs it.
    assert [expects_parallel(1, 0.009), expects_parallel(1, 0.011), expects_parallel(32, 0.0)] == [False, True, True]


def test_drafts_that_gain_nothing_are_only_probed_until_they_do_or_the_load_changes():
    modes = controller(1.0, 0.01)

    def drafting_rounds(requests):
        return sum(
            modes.begin_round(requests, lambda rows: 0.1, is_adaptive=True) or modes.is_drafting for _ in range(64)
        )

    assert drafting_rounds(8) == 8
    modes.observe_gain(2, 3)
    assert drafting_rounds(8) == drafting_rounds(1) == 64


@pytest.mark.parametrize("usual", [None, 0.001, 0.1, 0.7])
@pytest.mark.parametrize("policy_limit", [0.01, 0.3, 99])
def test_a_silent_drafter_costs_under_a_second_however_slow_it_was(usual, policy_limit):
    breaker, lost = Breaker(), []
    breaker.record_handshake()
    for _ in range(50 if usual else 0):
        breaker.record_reply(usual)
    assert breaker.timeout > (usual or 0)
    while not lost or not breaker.record_miss(lost[-1]):
        lost.append(min(breaker.timeout, policy_limit))
    assert sum(lost) < 0.81


def test_a_drafter_that_fails_its_trials_backs_off_longer_until_it_has_proved_itself():
    breaker, rests = Breaker(), []
    breaker.record_handshake()
    assert [breaker.record_miss(breaker.timeout) for _ in range(2)] == [False, True]
    for _ in range(7):
        breaker.open(0.0)
        rests.append(breaker.retry_at)
        breaker.record_handshake()
        assert breaker.state is State.HALF_OPEN
        assert breaker.record_miss(breaker.timeout)
    assert rests == [0.25, 0.5, 1, 2, 4, 8, 8]
    for _ in range(32):
        breaker.record_reply(0.01)
    assert breaker.state is State.CLOSED
    breaker.open(0.0)
    assert breaker.retry_at == 0.25


@given(st.floats(2, 5), st.floats(0, 0.9), st.floats(0.001, 0.05))
def test_at_the_threshold_both_modes_are_as_fast_if_a_repair_gains_less(gain, shortfall, repair):
    r = rollback_threshold(
        gain, verify_all=0.1, verify_survivors=0.1, repair=repair, predraft=0, repair_shortfall=shortfall
    )
    assert (gain - r * shortfall) / (0.1 + repair) == pytest.approx((r + (1 - r) * gain) / 0.1)


def test_repairs_that_come_without_drafts_are_not_waited_for():
    modes = controller(3, 0.01)
    assert modes.choose(0.5) == "ordinary"
    modes.observe_repair_gain(1.0)
    assert modes.choose(0.5) == "parallel"
