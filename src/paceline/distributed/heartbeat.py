"""Detects a rank that has died or frozen. A forward pass may take any time, so only heartbeats have a timeout."""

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

TIMEOUT_SECONDS = 60.0
_INTERVAL_SECONDS = 1.0
# In each heartbeat the driver sends a status: one of these two, or else the rank of a worker that was lost.
_ALIVE = 0
_SHUT_DOWN = 2**20

Gloo: TypeAlias = Any  # a ProcessGroupGloo, whose methods have no types
NewPair = Callable[[str, int], Gloo]  # makes a two-rank group, given its name and this side's rank in it


class DriverHeartbeat:
    """The driver's side. It has a thread and a connection for each worker, so that it can tell which one was lost."""

    def __init__(self, store: dist.Store, size: int, new_pair: NewPair, on_loss: Callable[[str], None]) -> None:
        self.error: str | None = None  # set once a worker is lost
        self.stopped = threading.Event()  # set on a loss, and on shutdown
        self._store = store
        self._on_loss = on_loss
        self._status = _ALIVE
        self._lock = threading.Lock()
        self._threads = [
            threading.Thread(target=self._watch, args=(rank, new_pair(f"heartbeat{rank}", 0)), daemon=True)
            for rank in range(1, size)
        ]
        for thread in self._threads:
            thread.start()

    def shut_down(self) -> None:
        """Tells the workers to exit."""
        self._set_final_status(_SHUT_DOWN, None)
        for thread in self._threads:
            thread.join(2 * _INTERVAL_SECONDS)

    def _watch(self, rank: int, pair: Gloo) -> None:
        try:
            while _exchange(pair, self._status) == _ALIVE:
                self.stopped.wait(_INTERVAL_SECONDS)
        except RuntimeError:
            error = read_error(self._store, rank) or _describe_loss(rank)
            if self._set_final_status(rank, error):
                self._on_loss(error)

    def _set_final_status(self, status: int, error: str | None) -> bool:
        """Only the first call has an effect, and returns True. Later losses are consequences of the first."""
        with self._lock:
            if self._status != _ALIVE:
                return False
            self.error = error
            self._status = status
            self.stopped.set()
            return True


def start_worker_heartbeat(rank_info: RankInfo, new_pair: NewPair) -> None:
    """Starts a thread that answers the driver's heartbeats, and that ends the process when the group ends.

    The main thread cannot do that, since it may be blocked in a collective that nothing interrupts.
    """
    pair = new_pair(f"heartbeat{rank_info.rank}", 1)

    def watch() -> None:
        try:
            while (status := _exchange(pair, _ALIVE)) == _ALIVE:
                pass
        except RuntimeError:
            exit_now(1, _describe_loss(0))
        if status == _SHUT_DOWN:
            exit_now(0)
        # A worker that the driver started shares its terminal, where the driver reports the loss.
        exit_now(1, _describe_loss(status) if rank_info.by_torchrun else None)

    threading.Thread(target=watch, daemon=True).start()


def _describe_loss(rank: int) -> str:
    return (
        f"rank {rank} of the model was lost: it ended, or was silent for {TIMEOUT_SECONDS:g} s; start the model again"
    )


def publish_error(store: dist.Store, rank: int, reason: str) -> None:
    """Stores the reason why a worker is about to exit, so that the driver can report it."""
    with suppress(RuntimeError):
        store.set(f"error/{rank}", f"rank {rank}: {reason}")


def exit_now(status: int, error: str | None = None) -> NoReturn:
    """Ends the process without torch's clean-up, which would wait for the pending collectives."""
    with suppress(OSError, ValueError):
        sys.stdout.flush()
        if error:
            print(f"error: {error}", file=sys.stderr, flush=True)
    os._exit(status)


def read_error(store: dist.Store, rank: int) -> str | None:
    """Returns what a worker stored with `publish_error`, if anything."""
    with suppress(RuntimeError):
        if store.check([f"error/{rank}"]):
            return store.get(f"error/{rank}").decode()
    return None


def _exchange(pair: Gloo, status: int) -> int:
    """Runs one heartbeat, and returns the driver's status. A worker sends 0, so an all_reduce delivers it."""
    value = torch.tensor([status])
    options = dist.AllreduceOptions()
    options.timeout = timedelta(seconds=TIMEOUT_SECONDS)
    pair.allreduce([value], options).wait()
    return int(value)
