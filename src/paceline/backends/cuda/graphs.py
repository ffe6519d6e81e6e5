"""Replays passes as CUDA graphs, since launching a pass's kernels takes longer than running them.

A pass is padded to the next of a few sizes, and each size is recorded when it first comes.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from paceline.backends.cuda.device import Device, Work
from paceline.backends.cuda.layout import Layout, Size
from paceline.backends.cuda.plan import Plan
from paceline.backends.protocol import Outputs, Program, ProgramRunner, Rows

_MAX_ROWS = 512  # past these, the GPU keeps ahead of the launches


@dataclass(frozen=True)
class _Recording:
    layout: Layout
    replay: Work


class CudaGraphRunner(ProgramRunner):
    """All sizes of a program share the buffers that it reads and writes."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._recordings: dict[tuple[Hashable, Size], _Recording] = {}
        self._inputs: dict[Hashable, list[Tensor]] = {}
        self._outputs: dict[Hashable, Outputs] = {}

    def run(self, program: Program, rows: Rows, inputs: Sequence[Tensor] = (), variant: Hashable = ()) -> Outputs:
        plan: Plan = rows.plan
        exact = Size.of(plan.segments)
        if exact.rows > _MAX_ROWS or any(segment.retrieval for segment in plan.segments):
            return program(rows, *inputs)
        size = padded(exact)
        if variant not in self._inputs:
            self._inputs[variant] = _buffers(inputs)
        _keep(inputs, self._inputs[variant])
        if recording := self._recordings.get((variant, size)):
            recording.layout.fill(plan.segments, rows)
            recording.replay()
        else:
            self._recordings[variant, size] = self._run_and_record(program, rows, variant, size)
        # Copies, since the caller may keep them beyond the next pass.
        of_logit_rows, of_all_rows = self._outputs[variant]
        return Outputs(
            [one[: exact.logit_rows].clone() for one in of_logit_rows],
            [one[: exact.rows].clone() for one in of_all_rows],
        )

    def _run_and_record(self, program: Program, rows: Rows, variant: Hashable, size: Size) -> _Recording:
        layout = Layout(self._device, rows.plan.cache, rows.plan.heads, size)
        layout.fill(rows.plan.segments, rows)
        fixed = Rows(layout.token_ids, layout.logit_rows, replace(rows.plan, segments=(), layout=layout))
        inputs, all_outputs = [one[: size.rows] for one in self._inputs[variant]], self._outputs

        def work() -> None:
            outputs = program(fixed, *inputs)
            if variant not in all_outputs:
                all_outputs[variant] = Outputs(*map(_buffers, outputs))
            for made, kept in zip(outputs, all_outputs[variant], strict=True):
                _keep(made, kept)

        work()  # which also compiles the kernels
        return _Recording(layout, self._device.record(work))


def padded(size: Size) -> Size:
    rows = _power_of_two(size.rows) if size.rows <= 16 else size.rows + -size.rows % (16 if size.rows <= 64 else 32)
    logit_rows = min(max(_power_of_two(size.logit_rows), 16), rows) if size.logit_rows else 0
    return Size(rows, logit_rows, _power_of_two(size.segments))


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _buffers(examples: Sequence[Tensor]) -> list[Tensor]:
    return [one.new_zeros((_MAX_ROWS, one.shape[1])) for one in examples]


def _keep(values: Sequence[Tensor], buffers: Sequence[Tensor]) -> None:
    for one, buffer in zip(values, buffers, strict=True):
        buffer[: len(one)].copy_(one)
