"""The modelled GPU against a real one's figures. Its clocks are virtual, so nothing here is timed."""

import time

import pytest

from benchmarks.dummy_models import LLAMA_8B
from benchmarks.modelled_gpu import clock, measured
from benchmarks.modelled_gpu.cases import Setup, machine
from benchmarks.modelled_gpu.constants import ENGINE_SLOWDOWN, H100, PROBE_SECONDS

pytestmark = pytest.mark.cuda
SETUP = Setup(H100, LLAMA_8B)


@pytest.mark.parametrize("quantization", ["none", "fp8", "int4"])
def test_passes_take_what_they_took_on_an_h100(quantization):
    with machine(SETUP, python_share=0, draft="none", quantization=quantization) as running:
        runner = running.runtime.engine.runner
        # The first pass of a size may have to record its graph.
        modelled = [1000 * min(runner.time_pass(rows), runner.time_pass(rows)) for rows in measured.PASS_ROWS]
    assert modelled == pytest.approx(measured.PASSES["8B", quantization], rel=0.12)


def test_the_hosts_time_does_not_depend_on_how_fast_this_machine_is_at_the_moment(monkeypatch):
    cpu_seconds, slowness = 0.0, 1
    monkeypatch.setattr(time, "thread_time", lambda: cpu_seconds)
    monkeypatch.setattr(clock, "probe", lambda: slowness * PROBE_SECONDS)
    host = clock.Host()
    for slowness in 1, 3, 0.5:
        for _ in range(10):
            started = host.now()
            with host.running():
                cpu_seconds += slowness * 0.02
        assert host.now() - started == pytest.approx(ENGINE_SLOWDOWN * 0.02)
