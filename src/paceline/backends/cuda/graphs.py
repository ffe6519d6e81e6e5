"""Replays forward passes as CUDA graphs, since launching a pass's kernels takes longer than running them.

A pass is padded to the next of a few sizes, and each size is recorded the first time that it occurs.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from paceline.backends.cuda.device import Device, Work
from paceline.backends.cuda.layout import Layout, Size
from paceline.backends.cuda.plan import Plan
from paceline.backends.protocol import Outputs, Program, ProgramRunner, Rows

_MAX_ROWS = 512  # in a larger pass, launching keeps ahead of the GPU and a graph gains nothing


class _PlanKey(NamedTuple):
    """What a recording fixes about one KV cache group's plan. The segments may change within the size."""

    cache_address: int
    num_heads: int
    sliding_window: int | None
    size: Size


@dataclass(frozen=True)
class _Recording:
    layouts: Sequence[Layout]  # the buffers that the graph reads its segments from, one for each plan
    replay: Work


class CudaGraphRunner(ProgramRunner):
    """Records a graph for each variant and padded size. All sizes of a variant share its input and output buffers."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._recordings: dict[tuple[Hashable, tuple[_PlanKey, ...]], _Recording] = {}
        self._inputs: dict[Hashable, list[Tensor]] = {}
        self._outputs: dict[Hashable, Outputs] = {}

    def run(self, program: Program, rows: Rows, inputs: Sequence[Tensor] = (), variant: Hashable = ()) -> Outputs:
        plans: Sequence[Plan] = rows.plans
        num_rows = len(rows.token_ids)
        num_logit_rows = len(rows.logit_rows)
        if num_rows > _MAX_ROWS or any(segment.retrieval for plan in plans for segment in plan.segments):
            return program(rows, *inputs)
        sizes = [padded(Size(num_rows, num_logit_rows, len(plan.segments))) for plan in plans]
        plan_keys = tuple(
            _PlanKey(plan.cache.data_ptr(), plan.num_heads, plan.sliding_window, size)
            for plan, size in zip(plans, sizes, strict=True)
        )
        if variant not in self._inputs:
            self._inputs[variant] = _new_buffers(inputs)
        _copy_into(self._inputs[variant], inputs)
        if recording := self._recordings.get((variant, plan_keys)):
            _fill(recording.layouts, rows)
            recording.replay()
        else:
            self._recordings[variant, plan_keys] = self._run_and_record(program, rows, variant, sizes)
        # The caller gets copies, since it may keep them beyond the next pass.
        of_logit_rows, of_all_rows = self._outputs[variant]
        return Outputs(
            [buffer[:num_logit_rows].clone() for buffer in of_logit_rows],
            [buffer[:num_rows].clone() for buffer in of_all_rows],
        )

    def _run_and_record(self, program: Program, rows: Rows, variant: Hashable, sizes: Sequence[Size]) -> _Recording:
        layouts = [plan.new_layout(size) for plan, size in zip(rows.plans, sizes, strict=True)]
        _fill(layouts, rows)
        plans = [replace(plan, segments=(), layout=layout) for plan, layout in zip(rows.plans, layouts, strict=True)]
        recorded_rows = Rows(layouts[0].token_ids, layouts[0].logit_rows, plans)
        inputs = [buffer[: sizes[0].rows] for buffer in self._inputs[variant]]
        output_buffers = self._outputs  # `work` must not hold `self`, or a cycle would delay freeing the graphs

        def work() -> None:
            outputs = program(recorded_rows, *inputs)
            if variant not in output_buffers:
                output_buffers[variant] = Outputs(*map(_new_buffers, outputs))
            for buffers, values in zip(output_buffers[variant], outputs, strict=True):
                _copy_into(buffers, values)

        work()  # this computes the pass and compiles its kernels; recording does neither
        return _Recording(layouts, self._device.record(work))


def padded(size: Size) -> Size:
    """Rounds a pass's size up to one of the few that are recorded."""
    if size.rows <= 16:
        rows = _power_of_two(size.rows)
    else:
        multiple = 16 if size.rows <= 64 else 32
        rows = size.rows + -size.rows % multiple
    logit_rows = min(max(_power_of_two(size.logit_rows), 16), rows) if size.logit_rows else 0
    return Size(rows, logit_rows, _power_of_two(size.segments))


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _fill(layouts: Sequence[Layout], rows: Rows) -> None:
    """Uploads each plan's segments. The token ids and logit rows travel in the first layout's buffer."""
    for index, (layout, plan) in enumerate(zip(layouts, rows.plans, strict=True)):
        layout.fill(plan.segments, rows if index == 0 else None)


def _new_buffers(examples: Sequence[Tensor]) -> list[Tensor]:
    return [example.new_zeros((_MAX_ROWS, example.shape[1])) for example in examples]


def _copy_into(buffers: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for buffer, value in zip(buffers, values, strict=True):
        buffer[: len(value)].copy_(value)
