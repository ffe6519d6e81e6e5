"""The device: its memory, its queue of operations, and the passes that it records."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import NDArray

from paceline.backends.growth import AttentionGroup, DraftProgram, Grower
from paceline.backends.handles import (
    ActivationsT,
    TimeMarkT,
)
from paceline.backends.program import ProgramRunner

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Traits:
    """The engine's defaults that depend on a back end's hardware."""

    default_max_num_batched_tokens: int
    # The KV cache is no larger than this by default, unless one request of max_model_len needs more.
    default_max_kv_bytes: int
    # Memory that is set aside for activations, and for blocks of weights while they are loaded.
    workspace_bytes: int
    # The latency model times attention with this many rows over this many pages, which is enough work to measure.
    num_probe_rows: int
    num_probe_pages: int
    default_max_num_seqs: int = 64
    # A prompt gets this many rows in a step that others wait for, unless max_num_batched_tokens is given.
    shared_prefill_rows: int | None = None
    draft_model_format: str = "int8"  # the default
    has_fp8: bool = False  # whether matrices may have the format fp8
    keeps_fp8: bool = False  # whether it takes FP8_FORMATS; otherwise an FP8 checkpoint is converted to int8
    # Whether the KV cache takes the 16-bit dtype of the weights by default. Otherwise it is float16.
    kv_follows_weights: bool = False
    # Whether queued work runs while the host does other things. The host then runs one round behind.
    is_asynchronous: bool = False
    records_collectives: bool = True  # whether a recorded pass may hold those of tensor parallelism
    max_draft_tokens: int = 16  # that the adaptive policy verifies for one request
    probe_rows: Sequence[int] = (1, 4, 8, 16)  # the passes that the latency model is fitted to at startup
    # Entry n is the rows that a pass of n rows computes. Beyond its end there is no padding.
    padded_rows: Sequence[int] = ()


class DeviceOps(Protocol[ActivationsT, TimeMarkT]):
    """Operations may be queued, as on a CUDA stream. Only those that return values to the host wait for the queue."""

    name: str  # for logs and reports
    traits: Traits
    device: torch.device  # where `to_tensor` puts its results

    @property
    def compiled_files(self) -> list[Path]:
        """The code that the back end runs besides Python's."""
        return []

    def free_bytes(self, local_ranks: int) -> int:
        """Returns the memory that this process may take, if `local_ranks` ranks on its host are about to load."""

    def total_bytes(self, local_ranks: int) -> int:
        """Returns what `free_bytes` would if nothing else ran."""

    def workspace_bytes(self, worst_pass: Callable[[], None]) -> int:
        """Returns the memory to set aside for activations. A back end may run `worst_pass` to find out."""
        return self.traits.workspace_bytes

    def new_runner(self) -> ProgramRunner:
        """Returns a runner for one model's forward passes."""

    def new_grower(self, model: DraftProgram) -> Grower | None:
        """Returns None if the back end cannot run this model without Python. The caller then runs each level."""

    def warm_up_passes(self, groups: Sequence[AttentionGroup], logit_counts: range) -> list[tuple[int, int, int]]:
        """Returns the rows, segments and logit rows of passes to run at startup, since a first run is slow.

        A round's pass has logits for all of its rows, or for one of `logit_counts`, as a drafter's first pass has.
        """
        return []

    def drop_recordings(self) -> None:
        """Destroys every recorded pass, after which the back end's runners must not be used."""
        return

    def beside_queue(self) -> AbstractContextManager[object]:
        """The operations inside do not wait for queued work. So they may read only what the host has waited for."""
        return nullcontext()

    def mark_time(self) -> TimeMarkT:
        """Notes the time at which the work that is queued so far is done."""

    def seconds_between(self, start: TimeMarkT, end: TimeMarkT) -> float:
        """Returns the time between two marks, once the queue has reached the second."""

    def from_host(self, values: NDArray[np.float32]) -> ActivationsT:
        """Copies a [rows, width] array to the device."""

    def to_host(self, x: ActivationsT) -> NDArray[np.float32]:
        """Waits for x and returns it as an array, which may be x's own memory."""

    def to_tensor(self, x: ActivationsT) -> torch.Tensor:
        """Returns x as a tensor on `device`, for torch.distributed. It may be x's own memory."""

    def from_tensor(self, values: torch.Tensor) -> ActivationsT:
        """Turns a tensor on `device` back into activations."""

    def synchronize(self) -> None:
        """Waits for all queued work."""
