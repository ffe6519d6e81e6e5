"""What a round asks of the host, counted on the modelled GPU. Python is free there, so every run is the same."""

import re
import sys
from dataclasses import replace

import pytest

from benchmarks.decoding import Load, decoding
from benchmarks.modelled_gpu import device
from benchmarks.modelled_gpu.cases import SETUPS, machine

pytestmark = pytest.mark.cuda


def shortened(shape):
    """Few layers and tokens make it quick to start. The GPU is slowed down to match."""
    return shape and shape | {"num_hidden_layers": shape["num_hidden_layers"] // 8, "vocab_size": 19_000}


def slowed(gpu):
    return gpu._replace(
        bytes_per_second=gpu.bytes_per_second / 8, flops=gpu.flops / 8, layer_seconds=8 * gpu.layer_seconds
    )


SHORT = {
    name: replace(
        setup, gpu=slowed(setup.gpu), target=shortened(setup.target), draft_model=shortened(setup.draft_model)
    )
    for name, setup in SETUPS.items()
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


# A drafter on the target's GPU has a download of its own: the policy needs its trees to lay out the target's pass.
@pytest.mark.parametrize(("name", "downloads"), [("32B-remote", 1), ("32B-local", 2), ("8B-head", 2)])
def test_the_calls_into_the_driver_do_not_grow_with_the_batch(name, downloads):
    with machine(SHORT[name], python_share=0, max_num_seqs=128) as running:
        for requests in 1, 32, 128:
            plain, figures = running.measure(load(requests), speculative=False), running.measure(load(requests))
            assert figures.decoded.rate > 1.1 * plain.decoded.rate  # modelled, and so a count too
            assert figures.calls["downloads"] <= downloads
            assert figures.calls["waits"] <= downloads + 1
            assert figures.calls["uploads"] <= 12
            assert figures.calls["launches"] <= 24
            assert "recordings" not in (figures if SHORT[name].is_remote else plain).calls  # the warm-up made them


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
