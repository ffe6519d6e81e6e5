"""A model's forward pass as a function of its rows, which a back end may record and replay."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Generic, NamedTuple, TypeAlias

from paceline.backends.handles import (
    Activations,
    ActivationsT,
    AttentionPlanT,
    HostIndices,
    IndicesT,
)


class Rows(NamedTuple, Generic[AttentionPlanT, IndicesT]):
    """Everything that a forward pass reads of its batch. A recording replaces these with its own placeholders."""

    token_ids: HostIndices | IndicesT
    logit_rows: HostIndices | IndicesT  # the rows of the batch that need logits
    plans: Sequence[AttentionPlanT]  # one for each KV cache group
    # The same for the logit rows alone. They are given where it pays to run only those through layers that write no KV.
    logit_plans: Sequence[AttentionPlanT] | None = None


class Outputs(NamedTuple, Generic[ActivationsT]):
    """The results of a forward pass, grouped by their number of rows so that a runner can strip its padding."""

    of_logit_rows: Sequence[ActivationsT]  # such as the logits
    of_all_rows: Sequence[ActivationsT] = ()  # such as auxiliary hidden states


# A model's forward function. It takes `Rows`, and then any inputs that were given to `ProgramRunner.run`.
Program: TypeAlias = Callable[..., Outputs[ActivationsT]]


class ProgramRunner:
    """Runs one model's forward passes. This one calls the program; the native and CUDA ones replay a recording."""

    def run(self, program: Program, rows: Rows, inputs: Sequence[Activations] = (), variant: Hashable = ()) -> Outputs:
        """Returns program(rows, *inputs). Each input has a row for every row of the batch.

        `variant` names the program, as the key of its recordings. Programs of one variant must always run the same
        operations, and none of these may move data to or from the host.
        """
        return program(rows, *inputs)
