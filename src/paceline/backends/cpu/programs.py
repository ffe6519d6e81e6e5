"""Records forward passes, so that a whole pass, or all the levels of a draft, is one native call."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from paceline.backends.cpu import _kernels
from paceline.backends.cpu.arguments import native_indices, native_samplers, recurrences
from paceline.backends.growth import DraftTexts, Grower, Growth, StopRule
from paceline.backends.program import Outputs, Program, ProgramRunner, Rows
from paceline.backends.segments import window_tables

# A pass with this many rows is not recorded. It returns to Python after each layer, so that Ctrl-C can interrupt it.
INTERRUPTIBLE_ROWS = 64


@dataclass(frozen=True)
class Recording:
    native: _kernels.Program
    num_logit_outputs: int  # the first of the program's outputs, which are `Outputs.of_logit_rows`


def record(program: Program[Any], num_plans: int, num_logit_plans: int | None, num_inputs: int) -> Recording:
    """Calls the program on placeholders, which runs nothing. The recording serves any number of rows."""
    native = _kernels.Program(num_plans + (num_logit_plans or 0), num_inputs)
    token_ids, logit_rows, plans, inputs = native.placeholders()
    logit_plans = None if num_logit_plans is None else plans[num_plans:]
    outputs = program(Rows(token_ids, logit_rows, plans[:num_plans], logit_plans), *inputs)
    for output in (*outputs.of_logit_rows, *outputs.of_all_rows):
        native.add_output(output)
    return Recording(native, len(outputs.of_logit_rows))


class CpuRunner(ProgramRunner):
    """Records a program once for each variant, and for each form of `Rows.logit_plans`, on which a model branches."""

    def __init__(self, device: _kernels.Device) -> None:
        self._device = device
        self._recordings: dict[tuple[Hashable, int | None], Recording] = {}

    def run(
        self, program: Program[Any], rows: Rows[Any, Any], inputs: Sequence[Any] = (), variant: Hashable = ()
    ) -> Outputs[Any]:
        if len(rows.token_ids) >= INTERRUPTIBLE_ROWS:
            return program(rows, *inputs)
        num_logit_plans = None if rows.logit_plans is None else len(rows.logit_plans)
        key = variant, num_logit_plans
        if not (recording := self._recordings.get(key)):
            recording = self._recordings[key] = record(program, len(rows.plans), num_logit_plans, len(inputs))
        token_ids, logit_rows = native_indices(rows.token_ids), native_indices(rows.logit_rows)
        plans = [*rows.plans, *(rows.logit_plans or ())]
        outputs = self._device.replay(recording.native, token_ids, logit_rows, plans, inputs)
        return Outputs(outputs[: recording.num_logit_outputs], outputs[recording.num_logit_outputs :])


@dataclass(frozen=True)
class CpuGrower(Grower):
    device: _kernels.Device
    program: _kernels.DraftProgram
    has_windows: bool

    def grow(
        self,
        growth: Growth,
        texts: DraftTexts,
        root_outputs: Sequence[Any],
        levels: int,
        width: int,
        rule: StopRule | None,
    ) -> list[int]:
        tables, samplers = [table.values for table in texts.tables], native_samplers(texts.samplers)
        windows = window_tables(texts.tables) if self.has_windows else []
        arguments = (
            tables,
            [table.values for table in windows],
            recurrences(windows),
            samplers,
            texts.num_slots,
            texts.ends,
            texts.vocab_size,
        )
        return _kernels.grow(self.device, self.program, growth, *arguments, root_outputs, levels, width, rule)
