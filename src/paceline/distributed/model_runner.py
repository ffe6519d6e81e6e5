"""Rank 0 tells the others of each pass, and they run it too. Pages have the same numbers on every rank."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import msgspec
import numpy as np

from paceline.backends.protocol import KvShape, Retrieval, Segment
from paceline.distributed.group import DistributedGroup, DriverGroup
from paceline.engine.model_runner import ModelOutput, ModelRunner
from paceline.errors import first_line
from paceline.kv_cache.allocator import PageAllocator
from paceline.models.attention import Attend, Attention
from paceline.models.decoder import Decoder

_RANGE, _TABLE = 1, 2


class DriverModelRunner(ModelRunner):
    def __init__(self, decoder: Decoder, kv_shape: KvShape, allocator: PageAllocator, max_model_len: int) -> None:
        super().__init__(decoder, kv_shape, allocator, max_model_len)
        assert isinstance(decoder.tp_group, DriverGroup)
        self._group = decoder.tp_group
        self._sources: list[int] = []  # of copies that the others make before their next pass
        self._targets: list[int] = []
        self._group.all_reduce_min(0)  # waits until all have loaded, which NCCL would not

    def run(self, attention: Attention, aux_layers: Sequence[int] = (), attend: Attend | None = None) -> ModelOutput:
        self._group.check()
        command = self._sources, self._targets, aux_layers, attention.segments
        message = msgspec.msgpack.encode(command, enc_hook=_encode)
        with _deferring_interrupts():
            try:
                self._group.broadcast(message)
                self._sources, self._targets = [], []
                return super().run(attention, aux_layers, attend)
            except BaseException as error:  # the others are left in the middle of the pass
                self._group.close(f"rank 0 failed in a pass ({first_line(error)}); start the model again")
                raise

    def copy_slots(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        super().copy_slots(sources, targets)
        self._sources, self._targets = [*self._sources, *sources], [*self._targets, *targets]


def repeat_passes(model: ModelRunner, group: DistributedGroup) -> NoReturn:
    group.all_reduce_min(0)
    while True:
        sources, targets, aux_layers, segments = msgspec.msgpack.decode(group.broadcast(), ext_hook=_decode)
        if sources:
            model.copy_slots(sources, targets)
        model.run(model.attention([_segment(**one) for one in segments]), aux_layers)
        model.backend.synchronize()  # a CPU would otherwise only queue the end of the pass


def _segment(retrieval: dict[str, Any] | None, **others: Any) -> Segment:
    return Segment(**others, retrieval=Retrieval(**retrieval) if retrieval else None)


def _encode(value: Any) -> object:
    if isinstance(value, range):
        return msgspec.msgpack.Ext(_RANGE, np.array([value.start, value.stop], np.int32).tobytes())
    if isinstance(value, np.ndarray):
        return msgspec.msgpack.Ext(_TABLE, np.concatenate([value.shape, value.ravel()], dtype=np.int32).tobytes())
    return int(value)


def _decode(kind: int, data: memoryview) -> object:
    numbers = np.frombuffer(data, np.int32).copy()
    return range(*numbers.tolist()) if kind == _RANGE else numbers[3:].reshape(numbers[:3])


@contextmanager
def _deferring_interrupts() -> Iterator[None]:
    """So that Ctrl-C ends an answer, and not the model."""
    if threading.current_thread() is not threading.main_thread() or not callable(signal.getsignal(signal.SIGINT)):
        yield
        return
    heard = []
    usual = signal.signal(signal.SIGINT, lambda number, frame: heard.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
        if heard:
            signal.raise_signal(signal.SIGINT)
