"""The modelled GPU against a real one's figures. Its clocks are virtual, so nothing here is timed."""

import time

import numpy as np
import pytest

from benchmarks.made_up_tokens import ACCEPTANCE, MadeUpBackend, MadeUpSamples
from benchmarks.modelled_gpu import clock, compare, layout, measured
from benchmarks.modelled_gpu.cases import Setup, machine
from benchmarks.modelled_gpu.constants import ENGINE_SLOWDOWN, H100, PROBE_SECONDS
from paceline.backends.cuda import layout as real_layout
from paceline.backends.cuda.backend import CudaBackend
from paceline.backends.sampling import SamplerSettings, SamplerState
from paceline.backends.segments import Segment, SegmentBatch, shared_table
from paceline.backends.shapes import KvShape
from paceline.runner.profiling import time_pass
from tests.backends.batches import chain_batch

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


@pytest.mark.parametrize(("count", "window"), [(1, None), (5, 700), (7, None), (150, None)])
def test_the_model_divides_attention_as_the_kernels_do(count, window):
    backend, rng = CudaBackend(), np.random.default_rng(count)
    backend._device.multiprocessors = 132
    sizes = zip(rng.integers(1, 70, count), rng.choice([70, 500, 60_000], count, p=[0.3, 0.5, 0.2]), strict=True)
    segments = SegmentBatch.of([Segment([0] * rows, range(rows), end, shared_table([0])) for rows, end in sizes])
    plan = backend.plan(
        backend.new_cache(KvShape(1, 2, 16, "float16"), 1), segments, num_heads=8, sliding_window=window
    )
    own = plan.new_layout(plan.size._replace(rows=plan.size.rows + 9, segments=count + 3))
    long_chunks = [real_layout.LongChunk(0, slice(0, segments.num_rows[0]), 0)] * (count == 7)
    own.send(segments, long_chunks=long_chunks)
    own.lay_out()
    rows, lengths = np.append(segments.num_rows, 9), np.append(segments.seq_lens, 0)
    np.testing.assert_array_equal(own.items.cpu(), layout.work_items(own, rows, lengths, [0] * len(long_chunks)))
    np.testing.assert_array_equal(own.row_segments.cpu(), np.arange(count + 1).repeat(rows))
    np.testing.assert_array_equal(own.logit_rows.cpu(), segments.logit_rows)


def test_a_real_gpu_makes_up_the_models_samples():
    backend, samples, logits = MadeUpBackend(), MadeUpSamples(ACCEPTANCE), np.zeros((3, 99), np.float32)
    for seed, ranking in (3, (1, 0.0)), (1000, (4, 0.7)):
        batch = chain_batch(SamplerState(SamplerSettings(), seed, [0] * 9, 99), [1, 2])
        found = backend.sample(backend.from_host(logits), 99, batch, *ranking)
        for actual, expected in zip(found, samples.rankings(batch, 99, *ranking), strict=True):
            np.testing.assert_array_equal(actual, expected)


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
