"""What a round asks of the host, counted on the modelled GPU. Python is free there, so every run is the same."""

import random
import re
import sys
from dataclasses import replace
from unittest import mock

import pytest

from benchmarks.decoding import Load, decoding
from benchmarks.modelled_gpu import device
from benchmarks.modelled_gpu.backend import ModelledBackend
from benchmarks.modelled_gpu.cases import SETUPS, machine
from paceline.backends.cuda.plan import Plan
from paceline.engine.speculator import Speculator
from paceline.spec_decode.policy.holding import HoldPolicy
from tests.engines import assert_idle, complete, endless, random_prompt

pytestmark = pytest.mark.cuda


def shortened(shape):
    """Few layers and tokens make it quick to start. The GPU is slowed down to match."""
    return shape and shape | {"num_hidden_layers": shape["num_hidden_layers"] // 8, "vocab_size": 19_000}


def slowed(gpu):
    return gpu._replace(
        bytes_per_second=gpu.bytes_per_second / 8, flops=gpu.flops / 8, kernel_seconds=8 * gpu.kernel_seconds
    )


SHORT = {
    name: replace(
        setup, gpu=slowed(setup.gpu), target=shortened(setup.target), draft_model=shortened(setup.draft_model)
    )
    for name, setup in SETUPS.items()
    if setup.quantization == "none"  # A format changes only what is inside the graphs.
}


def load(requests):
    return Load(requests, prompt_tokens=32, warm_up_tokens=48, measured_tokens=48)


def python_calls_a_round(runtime, requests):
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        # Made-up tokens seldom repeat, so detokenizing them costs calls that real text would not.
        calls += event == "call" and bool(
            re.search(r"/paceline/(?!.*(output_state|tokenizer))", frame.f_code.co_filename)
        )

    with decoding(runtime, load(requests)._replace(warm_up_tokens=16, measured_tokens=16)) as decode:
        sys.setprofile(count)
        try:
            rounds = decode().rounds
        finally:
            sys.setprofile(None)
    return calls / rounds


@pytest.mark.parametrize("name", SHORT)
def test_the_calls_into_the_driver_do_not_grow_with_the_batch(name):
    # Left to itself, the policy would rest a local drafter at 128 requests.
    with machine(SHORT[name], python_share=0, max_num_seqs=128, draft_tokens=3) as running:
        for requests in 1, 32, 128:
            plain, figures = running.measure(load(requests), speculative=False), running.measure(load(requests))
            assert figures.decoded.rounds < plain.decoded.rounds  # so the counts below are of rounds with drafts
            assert figures.calls["downloads"] == figures.calls["waits"] == 1
            assert figures.calls["uploads"] <= 12
            assert figures.calls["launches"] <= 25
            assert "recordings" not in (figures if SHORT[name].is_remote else plain).calls  # the warm-up made them


@pytest.mark.parametrize("name", ["32B-local", "8B-head"])
@pytest.mark.parametrize("verify", ["full", "deferred"])
def test_drafting_ahead_goes_on_while_requests_come_go_and_are_preempted(name, verify, monkeypatch):
    monkeypatch.setattr(HoldPolicy, "choose", lambda policy, question: 8)
    monkeypatch.setattr(ModelledBackend, "drift", 0.1)
    rng = random.Random(0)
    prompts = [random_prompt(rng.randrange(1, 300), seed % 30) for seed in range(60)]  # Some share a prefix.
    params = [endless(rng.randrange(1, 150), seed=seed) for seed in range(60)]
    options = {"max_num_seqs": 12, "max_num_batched_tokens": 256, "max_model_len": 512, "verify": verify}
    options |= {
        "kv_budget": 32,
        "kv_sink": 16,
        "kv_window": 16,
        "kv_cache_memory_bytes": (70 if SHORT[name].draft_model else 35) * 2**20,
    }
    with machine(SHORT[name], python_share=0, **options) as running:
        plain = complete(running.runtime, prompts, [replace(one, speculative=False) for one in params])
        counts = running.device.counts
        counts.clear()
        refreshes, real_chosen_blocks = set(), Plan.chosen_blocks

        def chosen_blocks(plan, segment, layer):
            """A pass's refreshes share one download, which is kept apart from those of the drafts."""
            before, blocks = counts["downloads"], real_chosen_blocks(plan, segment, layer)
            assert counts["downloads"] - before == (plan not in refreshes)
            refreshes.add(plan)
            return blocks

        monkeypatch.setattr(Plan, "chosen_blocks", chosen_blocks)
        with mock.patch.object(Speculator, "propose", autospec=True, side_effect=Speculator.propose) as propose:
            drafted = complete(running.runtime, prompts, params)
        assert [result.token_ids for result in drafted] == [result.token_ids for result in plain]
        accepted = sum(result.speculation.num_accepted_draft_tokens for result in drafted)
        assert accepted > 0.4 * sum(one.max_tokens for one in params)
        assert any(call.args[1].preempted for call in propose.call_args_list)
        # After a pass that a prefill has filled, the drafts have not been made ahead and need their own download.
        assert counts["downloads"] - len(refreshes) < 1.2 * propose.call_count
        assert_idle(running.runtime)


@pytest.mark.parametrize("name", ["32B-remote", "8B-head"])
def test_a_request_costs_few_python_calls_however_many_drafts_it_has(name):
    def calls_a_request(draft_tokens):
        with machine(SHORT[name], python_share=0, draft_tokens=draft_tokens, max_num_seqs=48) as running:
            return (python_calls_a_round(running.runtime, 48) - python_calls_a_round(running.runtime, 16)) / 32

    # More drafts need new pages more often. One call for each of the 12 further drafts would exceed the limit.
    assert 0 < calls_a_request(3) < 35
    assert calls_a_request(15) < 50


def test_the_kv_pool_leaves_room_for_the_worst_pass(monkeypatch):
    def pool_bytes():
        with machine(SHORT["8B-head"], python_share=0, draft="none") as running:
            runner = running.runtime.engine.runner
            (group,) = runner.kv_cache.attention_groups
            return group.cache.numel() * group.cache.element_size()

    before = pool_bytes()
    monkeypatch.setattr(device, "_WORST_PASS_BYTES", device._WORST_PASS_BYTES + 10**10)
    assert before - pool_bytes() > 10**10
