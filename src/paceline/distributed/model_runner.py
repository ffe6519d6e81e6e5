"""The driver broadcasts each forward pass, and the workers repeat it on their shards.

Pages have the same numbers on every rank, so only the driver has a scheduler and an allocator that is in use.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import msgspec
import numpy as np

from paceline.backends.segments import Ints, PageArray, PageTable, Recurrence, Retrieval, SegmentBatch, TreeSlots
from paceline.distributed.group import DistributedGroup, DriverGroup
from paceline.errors import first_line
from paceline.kv_cache.groups import SlotCopies
from paceline.kv_cache.offload import OffloadStream
from paceline.models.decoder import Decoder
from paceline.runner.model_output import ModelOutput
from paceline.runner.model_runner import ModelRunner
from paceline.utils.interrupts import deferring_interrupts

# The msgpack extension types.
_RANGE = 1
_ARRAY = 2


class DriverModelRunner(ModelRunner):
    """The target's runner on rank 0."""

    tp_group: DriverGroup

    def __init__(self, decoder: Decoder, **settings: Any) -> None:
        super().__init__(decoder, **settings)
        # KV copies wait here, and travel with the next pass.
        self._copies: list[SlotCopies] = []
        _wait_until_all_have_loaded(self.tp_group)

    def run(
        self, segments: SegmentBatch, aux_layers: Sequence[int] = (), stream: OffloadStream | None = None
    ) -> ModelOutput:
        self.tp_group.check()
        command = self._copies, aux_layers, segments
        message = msgspec.msgpack.encode(command, enc_hook=_encode)
        with deferring_interrupts():  # Ctrl-C then ends the answer after the pass, and the workers stay in step.
            try:
                self.tp_group.broadcast(message)
                self._copies.clear()
                return super().run(segments, aux_layers, stream)
            except BaseException as error:  # the workers are left in the middle of the pass
                self.tp_group.close(f"rank 0 failed in a pass ({first_line(error)}); start the model again")
                raise

    def note_compaction(self, slots: TreeSlots, paths: Ints) -> None:
        self._copies += self.kv_cache.compaction(slots, paths)


def repeat_passes(runner: ModelRunner, group: DistributedGroup) -> NoReturn:
    """A worker's loop."""
    _wait_until_all_have_loaded(group)
    while True:
        copies, aux_layers, segments = msgspec.msgpack.decode(group.broadcast(), ext_hook=_decode)
        for fields in copies:
            runner.kv_cache.copy_slots(SlotCopies(*fields))
        runner.run(_segment_batch(**segments), aux_layers)
        runner.backend.synchronize()  # the CPU back end would otherwise leave the end of the pass in its queue


def _wait_until_all_have_loaded(group: DistributedGroup) -> None:
    """This collective has no timeout, whereas NCCL would give up on a rank that loads slowly."""
    group.all_reduce_min(0)


def _segment_batch(tables: list[Any], retrievals: dict[int, dict[str, Any]], **others: Any) -> SegmentBatch:
    decoded = {index: Retrieval(**fields) for index, fields in retrievals.items()}
    return SegmentBatch(**others, tables=[_page_table(*fields) for fields in tables], retrievals=decoded)


def _page_table(pages: PageArray, window: list[Any] | None, num_skipped_slots: int, recurrence: list[Any]) -> PageTable:
    table = PageTable(pages)
    table.window = _page_table(*window) if window else None
    table.num_skipped_slots = num_skipped_slots
    table.recurrence = Recurrence(*recurrence)
    return table


def _encode(value: Any) -> object:
    if isinstance(value, range):
        return msgspec.msgpack.Ext(_RANGE, msgspec.msgpack.encode([value.start, value.stop]))
    if isinstance(value, PageTable):
        return value.values, value.window, value.num_skipped_slots, value.recurrence
    if isinstance(value, np.ndarray):
        return msgspec.msgpack.Ext(_ARRAY, msgspec.msgpack.encode([value.dtype.str, value.shape, value.tobytes()]))
    return int(value)


def _decode(kind: int, data: memoryview) -> object:
    fields = msgspec.msgpack.decode(data)
    if kind == _RANGE:
        return range(*fields)
    dtype, shape, values = fields
    return np.frombuffer(values, dtype).reshape(shape).copy()
