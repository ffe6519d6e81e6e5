"""Replays forward passes as CUDA graphs, since launching a pass's kernels takes longer than running them.

A pass is padded to the next of a few sizes, and each size is recorded the first time that it occurs. The warm-up
compiles the kernels and meets every size of a verifying pass. Only a refresh, or a pass with rows that need no
logits, such as a prefill or a drafter's first pass, may be recorded later.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline.backends.cuda.activations import Values, computed, in_float32
from paceline.backends.cuda.device import Device, Work
from paceline.backends.cuda.layout import Size, tile_pairs
from paceline.backends.cuda.plan import Plan
from paceline.backends.growth import AttentionGroup
from paceline.backends.program import Outputs, Program, ProgramRunner, Rows
from paceline.backends.segments import SegmentBatch

MAX_ROWS = 1024  # in a larger pass, launching keeps ahead of the GPU and a graph gains nothing
_MAX_DECODE_SEGMENT_ROWS = 64  # a request's own row and its largest adaptive draft
_MIN_LOGIT_ROWS = 128  # fewer would take about as long, and need more graphs
_MIN_KEPT_ROWS = 256  # enough for the refreshes of a few requests


class _PlanKey(NamedTuple):
    """What a recording fixes about one KV cache group's plan. The segments may change within the size."""

    cache_address: int
    num_heads: int
    sliding_window: int | None
    size: Size


@dataclass(frozen=True)
class _Recording:
    plans: Sequence[Plan]  # these have the buffers that the graph reads its segments from, and keeps queries in
    replay: Work


class CudaGraphRunner(ProgramRunner):
    """Records a graph for each variant and padded size. All sizes of a variant share its input and output buffers."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._recordings: dict[tuple[Hashable, tuple[_PlanKey, ...]], _Recording] = {}
        self._compiled: set[Hashable] = set()
        self._inputs: dict[Hashable, list[Tensor]] = {}
        self._outputs: dict[Hashable, Outputs[Tensor]] = {}
        self._kept_queries: dict[tuple[int, int], Tensor | None] = {}  # by cache and number of rows

    def run(
        self, program: Program[Any], rows: Rows[Any, Any], inputs: Sequence[Any] = (), variant: Hashable = ()
    ) -> Outputs[Any]:
        if len(rows.token_ids) > MAX_ROWS:
            return finished(program(_completed(rows), *inputs))
        tensors = list(map(computed, inputs))
        plans: Sequence[Plan] = rows.plans
        num_rows = len(rows.token_ids)
        num_logit_rows = len(rows.logit_rows)
        sizes = [padded(plan.size) for plan in plans]
        plan_keys = tuple(
            _PlanKey(plan.cache.data_ptr(), plan.num_heads, plan.sliding_window, size)
            for plan, size in zip(plans, sizes, strict=True)
        )
        if variant not in self._inputs:
            self._inputs[variant] = _new_buffers(tensors)
        _copy_into(self._inputs[variant], tensors)
        if recording := self._recordings.get((variant, plan_keys)):
            _fill(recording.plans, rows)
            recording.replay()
        else:
            recording = self._recordings[variant, plan_keys] = self._run_and_record(program, rows, variant, sizes)
        for plan, recorded in zip(plans, recording.plans, strict=True):
            if plan.segments.retrievals:
                plan.layout, plan.kept_queries = recorded.layout, recorded.kept_queries
                plan.unscored_layers = list(range(len(plan.cache)))
                plan.choose_blocks()
        # The caller gets copies, since it may keep them beyond the next pass.
        of_logit_rows, of_all_rows = self._outputs[variant]
        return Outputs(
            [buffer[:num_logit_rows].clone() for buffer in of_logit_rows],
            [buffer[:num_rows].clone() for buffer in of_all_rows],
        )

    def _run_and_record(
        self, program: Program[Values], rows: Rows[Plan, Tensor], variant: Hashable, sizes: Sequence[Size]
    ) -> _Recording:
        plans = [self._recorded_plan(plan, size) for plan, size in zip(rows.plans, sizes, strict=True)]
        _fill(plans, rows)
        inputs = [buffer[: sizes[0].rows] for buffer in self._inputs[variant]]
        output_buffers = self._outputs  # `work` must not hold `self`, or a cycle would delay freeing the graphs

        def work() -> None:
            outputs = finished(program(recorded_rows(plans), *inputs))
            if variant not in output_buffers:
                output_buffers[variant] = Outputs(*map(_new_buffers, outputs))
            for buffers, values in zip(output_buffers[variant], outputs, strict=True):
                _copy_into(buffers, values)

        # Running a pass compiles its kernels. Attention's depend on the tiles, and all the others on the rows.
        tiles = (size._replace(rows=0, logit_rows=0, segments=0) for size in sizes)
        kernels = {(variant, sizes[0].rows, sizes[0].logit_rows), (variant, *tiles)}
        if is_new := not kernels <= self._compiled:
            work()
            self._compiled |= kernels
        replay = self._device.record(work)
        if not is_new:
            replay()
        return _Recording(plans, replay)

    def _recorded_plan(self, plan: Plan, size: Size) -> Plan:
        key = plan.cache.data_ptr(), size.kept_rows
        if key not in self._kept_queries:
            self._kept_queries[key] = plan.new_kept_queries(size)
        return replace(
            plan, segments=SegmentBatch.of([]), layout=plan.new_layout(size), kept_queries=self._kept_queries[key]
        )


def finished(outputs: Outputs[Values]) -> Outputs[Tensor]:
    """Returns a program's outputs as tensors in float32, so that no work is left for after a recording."""
    return Outputs(*([in_float32(values) for values in group] for group in outputs))


def recorded_rows(plans: Sequence[Plan]) -> Rows[Plan, Tensor]:
    """Returns the rows that are in the plans' layouts, with a new copy of each plan for one run of a pass."""
    assert plans[0].layout is not None
    return Rows(plans[0].layout.token_ids, plans[0].layout.logit_rows, [replace(p, unscored_layers=[]) for p in plans])


def _completed(rows: Rows[Plan, Tensor]) -> Rows[Plan, Tensor]:
    """Returns the rows of a pass that is not recorded. If they depend on an outcome, only the layouts have them."""
    segments = rows.plans[0].segments
    if not (segments.ending_with or segments.following):
        return rows
    plans = [replace(plan, layout=plan.new_layout(plan.size)) for plan in rows.plans]
    _fill(plans, rows)
    return recorded_rows(plans)


def padded(size: Size) -> Size:
    """Rounds a pass's size up to one of the few that are recorded."""
    rows = padded_count(size.rows)
    logit_rows = min(max(_power_of_two(size.logit_rows), _MIN_LOGIT_ROWS), rows) if size.logit_rows else 0
    kept_rows = max(_power_of_two(size.kept_rows), _MIN_KEPT_ROWS) if size.kept_rows else 0
    return size._replace(rows=rows, logit_rows=logit_rows, segments=rows, kept_rows=kept_rows)


def decode_passes(groups: Sequence[AttentionGroup[Tensor]], max_rows: int) -> list[tuple[int, int]]:
    """Returns the rows and segments of one pass for each size that decoding can have, and of one prefill.

    The largest come first, so that the graphs of the others fit in the memory that those have used.
    """
    passes = {}
    for num_rows in padded_counts(max_rows):
        for length in range(1, min(num_rows, _MAX_DECODE_SEGMENT_ROWS) + 1):
            num_segments = -(-num_rows // length)
            mean_length = -(-num_rows // num_segments)
            tiles = [tile_pairs(mean_length, group.num_heads, group.cache) for group in groups]
            passes[num_rows, *tiles] = num_rows, num_segments
    return list(dict.fromkeys([(padded_counts(max_rows)[0], 1), *passes.values()]))


def padded_counts(max_count: int) -> list[int]:
    """Returns all that `padded_count` gives for counts up to this one, the largest first."""
    return sorted(set(map(padded_count, range(1, min(max_count, MAX_ROWS) + 1))), reverse=True)


def padded_count(num_rows: int) -> int:
    if num_rows <= 16:
        return _power_of_two(num_rows)
    multiple = 8 if num_rows <= 32 else 16 if num_rows <= 128 else 32 if num_rows <= 512 else 64
    return num_rows + -num_rows % multiple


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _fill(recorded_plans: Sequence[Plan], rows: Rows[Plan, Tensor]) -> None:
    for recorded, plan in zip(recorded_plans, rows.plans, strict=True):
        assert recorded.layout is not None
        recorded.layout.fill(plan.segments, rows.logit_rows)


def _new_buffers(examples: Sequence[Tensor]) -> list[Tensor]:
    return [example.new_zeros((MAX_ROWS, example.shape[1]), dtype=torch.float32) for example in examples]


def _copy_into(buffers: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for buffer, value in zip(buffers, values, strict=True):
        buffer[: len(value)].copy_(value)
