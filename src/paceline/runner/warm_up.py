"""The passes that run at start-up, to compile kernels, to record graphs and to find the peak of memory."""

from collections.abc import Sequence
from itertools import product

import numpy as np

from paceline.backends.growth import BRANCHES, SPREAD
from paceline.backends.handles import Activations
from paceline.backends.sampling import SampleBatch, SamplerSettings, SamplerState
from paceline.backends.segments import (
    ROOT,
    PageTable,
    SegmentBatch,
    TreeSlots,
    shared_table,
)
from paceline.runner.model_runner import ModelRunner


def warm_up(runner: ModelRunner, aux_layers: Sequence[int] = ()) -> None:
    """Compiles kernels and records graphs now, so that the first requests do not wait for that."""
    runner.backend.warm_up_kernels()
    logits = None
    with runner.allocator.borrowed(1) as (page,):
        for num_rows, num_segments in runner.backend.warm_up_passes(runner.kv_cache.attention_groups):
            logits = runner.run(SegmentBatch.of_one_page(page, num_rows, num_segments), aux_layers).logits
        if logits is None:
            return
        for top_p, presence_penalty in product((1.0, 0.5), (0.0, 1.0)):
            _sample_rows(runner, logits, 1, page, SamplerSettings(1.0, top_p=top_p, presence_penalty=presence_penalty))


def run_worst_pass(runner: ModelRunner, num_rows: int) -> None:
    """Runs the pass that takes the most memory: every row has logits, and is sampled with edits and filters.

    Every rank must call this itrunner.
    """
    with runner.allocator.borrowed(1) as (page,):
        rows = runner.kv_cache.plan(SegmentBatch.of_one_page(page, num_rows, 1))
        (logits,), _ = runner.forward_program(runner.backend, (), runner.backend.attend, rows)
        _sample_rows(runner, logits, num_rows, page, SamplerSettings(1.0, top_p=0.5, presence_penalty=1.0))


def _sample_rows(runner: ModelRunner, logits: Activations, num_rows: int, page: int, settings: SamplerSettings) -> None:
    """Runs both of the back end's samplers. Each request has one draft token, and samples the first row twice."""
    num_requests = -(-num_rows // 2)
    nodes = np.tile([ROOT, 0], num_requests)
    batch = SampleBatch(
        states=[SamplerState(settings, 0, [0], runner.vocab_size)] * num_requests,
        tokens=np.zeros((num_requests, 1), np.int64),
        parents=np.full((num_requests, 1), ROOT),
        rows=0 * nodes,
        requests=np.arange(num_requests).repeat(2),
        nodes=nodes,
        depths=nodes - ROOT,
        masks={},
    )
    slots = TreeSlots([PageTable(shared_table([page]))] * num_requests, np.zeros(num_requests, np.int64))
    cache = runner.kv_cache
    runner.backend.verify(logits, runner.vocab_size, batch, cache.full_tensors, slots, cache.window_tensors)()
    runner.backend.sample(logits, runner.vocab_size, batch, min(BRANCHES, runner.vocab_size), SPREAD)
