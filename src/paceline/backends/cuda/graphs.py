"""Replays forward passes as CUDA graphs, since launching a pass's kernels takes longer than running them.

A pass is padded to the next of a few sizes, and each size is recorded the first time that it occurs. The warm-up
compiles the kernels and meets every size of a steady round. Only a pass with a prefill or a refresh, or with a large
tree at a long context, may be recorded later.

A graph begins by laying out its rows and fetching its inputs, and ends by copying its outputs into new tensors. All
their addresses are in the layout's message, so a pass costs the host one upload and one replay.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from paceline.backends.cuda.activations import Values, computed, in_float32
from paceline.backends.cuda.device import Device, Work
from paceline.backends.cuda.kernels.layout import DTYPES, copy_in, copy_out
from paceline.backends.cuda.layout import Layout, Size, tile_pairs
from paceline.backends.cuda.messages import power_of_two
from paceline.backends.cuda.plan import Plan
from paceline.backends.growth import AttentionGroup
from paceline.backends.program import Outputs, Program, ProgramRunner, Rows
from paceline.backends.segments import SegmentBatch

MAX_ROWS = 1024  # in a larger pass, launching keeps ahead of the GPU and a graph gains nothing
_MAX_DECODE_SEGMENT_ROWS = 64  # a request's own row and its largest adaptive draft
_MAX_NEW_TOKENS = 16  # that a drafter's first pass has for a request, on average
_MIN_LOGIT_ROWS = 128  # fewer would take about as long, and need more graphs
_MIN_KEPT_ROWS = 256  # enough for the refreshes of a few requests


class SampledRows(NamedTuple):
    """The result of `SeatTable.take_sampled_rows`. It can only be the input of a pass, which then takes the rows."""

    of_pass: Tensor


# What a recording fixes about one KV cache group's plan: the address of its cache, its heads, its window and its size.
_PlanKey: TypeAlias = tuple[int, int, int | None, Size]


@dataclass(frozen=True)
class _Recording:
    plans: Sequence[Plan]  # these have the buffers that the graph reads its segments from, and keeps queries in
    layouts: Sequence[Layout]
    replay: Work


class CudaGraphRunner(ProgramRunner):
    """Records a graph for each variant and padded size."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._recordings: dict[tuple[Hashable, tuple[_PlanKey, ...]], _Recording] = {}
        self._compiled: set[Hashable] = set()
        self._output_widths: dict[Hashable, list[list[int]]] = {}  # by variant, in the groups of `Outputs`
        self._kept_queries: dict[tuple[int, int], Tensor | None] = {}  # by cache and number of rows

    def run(
        self, program: Program[Any], rows: Rows[Any, Any], inputs: Sequence[Any] = (), variant: Hashable = ()
    ) -> Outputs[Any]:
        plans: Sequence[Plan] = rows.plans
        counts = len(rows.logit_rows), len(rows.token_ids)
        if counts[1] > MAX_ROWS and not plans[0].segments.completion:
            return finished(program(rows, *inputs))
        # The transfers have only the addresses of these tensors, which must therefore outlive the launch.
        tensors = [(one.of_pass if isinstance(one, SampledRows) else computed(one)).contiguous() for one in inputs]
        transfers: list[int] = []
        for tensor, one in zip(tensors, inputs, strict=True):
            transfers += tensor.data_ptr(), counts[1], DTYPES.index(tensor.dtype), isinstance(one, SampledRows)
        if counts[1] > MAX_ROWS:
            layouts = [plan.fill(transfers) for plan in (*plans, *(rows.logit_plans or ()))]
            rows = rows._replace(token_ids=layouts[0].token_ids, logit_rows=layouts[0].logit_rows)
            return finished(program(rows, *_inputs(layouts[0], [tensor.shape[1] for tensor in tensors])))

        keys = tuple([(one.cache.data_ptr(), one.num_heads, one.sliding_window, padded(one.size)) for one in plans])
        outputs = None
        if not (recording := self._recordings.get((variant, keys))):
            sizes, widths = [key[-1] for key in keys], [tensor.shape[1] for tensor in tensors]
            recording, outputs = self._record(program, plans, variant, sizes, widths, transfers)
            self._recordings[variant, keys] = recording
        if outputs is None:
            outputs = Outputs([], [])
            for group, count, widths in zip(outputs, counts, self._output_widths[variant], strict=True):
                for width in widths:
                    group.append(output := self._device.empty(count, width))  # type: ignore[attr-defined]
                    transfers += output.data_ptr(), count, 0, 0
            _send(recording.layouts, plans, transfers)
            recording.replay()
        else:
            outputs = Outputs(*([one[:count] for one in group] for group, count in zip(outputs, counts, strict=True)))
        for plan, recorded in zip(plans, recording.plans, strict=True):
            if plan.segments.retrievals:  # They are queued now, since the next replay overwrites what they read.
                plan.layout, plan.kept_queries = recorded.layout, recorded.kept_queries
                plan.unscored_layers = list(range(len(plan.cache)))
                plan.choose_blocks()
        return outputs

    def _record(
        self,
        program: Program[Values],
        plans: Sequence[Plan],
        variant: Hashable,
        sizes: Sequence[Size],
        input_widths: Sequence[int],
        transfers: Sequence[int],
    ) -> tuple[_Recording, Outputs[Tensor] | None]:
        """If the pass must first be run, to compile its kernels, this also returns its padded outputs."""
        recorded = [self._recorded_plan(plan, size) for plan, size in zip(plans, sizes, strict=True)]
        layouts = [plan.filled_layout() for plan in recorded]

        def run_once() -> Outputs[Tensor]:  # It must not hold `self`, or a cycle would delay freeing the graphs.
            for layout in layouts:
                layout.lay_out()
            outputs = finished(program(recorded_rows(recorded), *_inputs(layouts[0], input_widths)))
            for index, values in enumerate(chain(*outputs), len(input_widths)):
                copy_out(layouts[0].message.values, index, values.contiguous())
            return outputs

        # Attention's kernels depend on the tiles, and all the others on the rows.
        tiles = (size._replace(rows=0, logit_rows=0, segments=0) for size in sizes)
        kernels, outputs = {(variant, sizes[0].rows, sizes[0].logit_rows), (variant, *tiles)}, None
        if not kernels <= self._compiled:
            _send(layouts, plans, transfers)
            outputs = run_once()
            self._compiled |= kernels
            self._output_widths[variant] = [[values.shape[1] for values in group] for group in outputs]
        return _Recording(recorded, layouts, self._device.record(run_once)), outputs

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


@lru_cache(2**12)
def padded(size: Size) -> Size:
    """Rounds a pass's size up to one of the few that are recorded."""
    rows = padded_count(size.rows)
    logit_rows = _padded_logit_rows(size.logit_rows, rows)
    kept_rows = max(power_of_two(size.kept_rows), _MIN_KEPT_ROWS) if size.kept_rows else 0
    return size._replace(rows=rows, logit_rows=logit_rows, segments=rows, kept_rows=kept_rows)


def decode_passes(
    groups: Sequence[AttentionGroup[Tensor]], max_rows: int, logit_counts: range
) -> list[tuple[int, int, int]]:
    """Implements `DeviceOps.warm_up_passes`, with one pass for each size that decoding can have and one prefill.

    The largest come first, so that the graphs of the others fit in the memory that those have used.
    """
    passes = {}
    for num_rows in padded_counts(max_rows):
        fewer = {_padded_logit_rows(count, num_rows) for count in logit_counts}
        for length in range(1, min(num_rows, _MAX_DECODE_SEGMENT_ROWS) + 1):
            num_segments = -(-num_rows // length)
            mean_length = -(-num_rows // num_segments)
            tiles = [tile_pairs(mean_length, group.num_heads, group.cache) for group in groups]
            for num_logit_rows in num_rows, *(fewer if length <= _MAX_NEW_TOKENS else ()):
                passes[num_rows, num_logit_rows, *tiles] = num_rows, num_segments, num_logit_rows
    most_rows = padded_counts(max_rows)[0]
    return list(dict.fromkeys([(most_rows, 1, most_rows), *passes.values()]))


def _padded_logit_rows(count: int, padded_rows: int) -> int:
    return min(max(power_of_two(count), _MIN_LOGIT_ROWS), padded_rows) if count else 0


def padded_counts(max_count: int) -> list[int]:
    """Returns all that `padded_count` gives for counts up to this one, the largest first."""
    return sorted(set(map(padded_count, range(1, min(max_count, MAX_ROWS) + 1))), reverse=True)


def padded_count(num_rows: int) -> int:
    if num_rows <= 16:
        return power_of_two(num_rows)
    multiple = 8 if num_rows <= 32 else 16 if num_rows <= 128 else 32 if num_rows <= 512 else 64
    return num_rows + -num_rows % multiple


def _send(layouts: Sequence[Layout], plans: Sequence[Plan], transfers: Sequence[int]) -> None:
    for layout, plan in zip(layouts, plans, strict=True):
        layout.send(plan.segments, transfers if layout is layouts[0] else ())


def _inputs(layout: Layout, widths: Sequence[int]) -> list[Tensor]:
    return [copy_in(layout.message.values, index, layout.sampled_rows, width) for index, width in enumerate(widths)]
