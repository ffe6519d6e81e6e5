"""The modelled GPU against a real one's figures. Its clocks are virtual, so nothing here is timed."""

import time

import pytest

from benchmarks.modelled_gpu import clock, compare, measured
from benchmarks.modelled_gpu.cases import Setup, machine
from benchmarks.modelled_gpu.constants import ENGINE_SLOWDOWN, H100, PROBE_SECONDS
from paceline.runner.profiling import time_pass

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize(("model", "quantization"), [("8B", "none"), ("32B", "fp8"), ("8B", "Q4_K_M")])
def test_passes_take_what_they_took_on_an_h100(model, quantization):
    with machine(
        Setup(H100, compare.MODELS[model]), python_share=0, draft="none", quantization=quantization
    ) as running:
        runner = running.runtime.engine.runner
        # The first pass of a size may have to record its graph.
        modelled = [1000 * min(time_pass(runner, rows), time_pass(runner, rows)) for rows in measured.PASS_ROWS]
    assert modelled == pytest.approx(measured.PASSES[model, quantization], rel=0.12)


def test_attention_and_a_refresh_take_what_they_took_on_an_h100():
    cells = [cell for cell in compare.single_kernels() if cell.name.startswith(("attention", "a refresh"))]
    assert len(cells) == len(measured.ATTENTION) + len(measured.REFRESH)
    assert [cell for cell in cells if abs(cell.error) > 0.12] == []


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
