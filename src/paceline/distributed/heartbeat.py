"""Finds a lost rank. A pass may take any time, so only these beats have a deadline."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, NoReturn, TypeAlias

import torch
import torch.distributed as dist

from paceline.distributed.rank import RankInfo

SILENT_SECONDS = 60.0
_BEAT_SECONDS = 1.0
_ALIVE, _ENDED = 0, 2**20  # rank 0 says one of these, or which rank was lost

Gloo: TypeAlias = Any  # a ProcessGroupGloo, whose methods have no types
NewPair = Callable[[str, int], Gloo]  # of a name and this side's rank in it


class DriverHeartbeat:
    """Rank 0 has a thread and a connection for each other rank, so that it knows which one is missing."""

    def __init__(self, store: dist.Store, size: int, new_pair: NewPair, on_loss: Callable[[str], None]) -> None:
        self.loss: str | None = None
        self.decided = threading.Event()
        self._store, self._on_loss = store, on_loss
        self._verdict, self._lock = _ALIVE, threading.Lock()
        self._threads = [
            threading.Thread(target=self._watch, args=(rank, new_pair(f"pulse{rank}", 0)), daemon=True)
            for rank in range(1, size)
        ]
        for thread in self._threads:
            thread.start()

    def end(self) -> None:
        self._decide(_ENDED, None)
        for thread in self._threads:
            thread.join(2 * _BEAT_SECONDS)

    def _watch(self, rank: int, pair: Gloo) -> None:
        try:
            while _exchange(pair, self._verdict) == _ALIVE:
                self.decided.wait(_BEAT_SECONDS)
        except RuntimeError:
            loss = last_words(self._store, rank) or describe_loss(rank)
            if self._decide(rank, loss):
                self._on_loss(loss)

    def _decide(self, verdict: int, loss: str | None) -> bool:
        with self._lock:
            if is_first := self._verdict == _ALIVE:
                self._verdict, self.loss = verdict, loss
                self.decided.set()
            return is_first


def start_worker_heartbeat(rank_info: RankInfo, new_pair: NewPair) -> None:
    """Its thread ends the process, since the main one may be in a wait that nothing interrupts."""
    pair = new_pair(f"pulse{rank_info.rank}", 1)

    def watch() -> None:
        try:
            while (verdict := _exchange(pair, _ALIVE)) == _ALIVE:
                pass
        except RuntimeError:
            leave(1, describe_loss(0))
        if verdict == _ENDED:
            leave(0)
        leave(1, describe_loss(verdict) if rank_info.by_torchrun else None)  # otherwise it shares rank 0's terminal

    threading.Thread(target=watch, daemon=True).start()


def describe_loss(rank: int) -> str:
    return f"rank {rank} of the model was lost: it ended, or was silent for {SILENT_SECONDS:g} s; start the model again"


def leave_last_words(store: dist.Store, rank: int, reason: str) -> None:
    with suppress(RuntimeError):
        store.set(f"last words/{rank}", f"rank {rank}: {reason}")


def leave(status: int, error: str | None = None) -> NoReturn:
    """At once: torch's own clean-up would wait for the collectives that are open."""
    with suppress(OSError, ValueError):
        sys.stdout.flush()
        if error:
            print(f"error: {error}", file=sys.stderr, flush=True)
    os._exit(status)


def last_words(store: dist.Store, rank: int) -> str | None:
    with suppress(RuntimeError):
        if store.check([f"last words/{rank}"]):
            return store.get(f"last words/{rank}").decode()
    return None


def _exchange(pair: Gloo, verdict: int) -> int:
    value, options = torch.tensor([verdict]), dist.AllreduceOptions()
    options.timeout = timedelta(seconds=SILENT_SECONDS)
    pair.allreduce([value], options).wait()
    return int(value)
