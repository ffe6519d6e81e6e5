"""Brings the ranks together: as children of rank 0 on one host, or wherever torchrun has put them."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import fields
from functools import partial
from pathlib import Path

import torch.distributed as dist

from paceline.backends.protocol import Backend
from paceline.config import EngineOptions
from paceline.distributed.group import JOIN_TIME, DriverGroup
from paceline.distributed.heartbeat import last_words, leave
from paceline.distributed.rank import RankInfo
from paceline.errors import ModelError, first_line

_GRACE_SECONDS = 10.0  # for open requests to be told of a loss
_RANK_0_ALONE = {"draft": ["none"], "draft_key": None, "quiet": True}

_Children = Sequence["subprocess.Popen[bytes]"]


def lead(model: str, options: EngineOptions, rank_info: RankInfo, backend: Backend) -> DriverGroup:
    with ExitStack() as stack:
        children: list[subprocess.Popen[bytes]] = []
        if rank_info.by_torchrun:
            store = torchrun_store()
        else:
            path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="paceline-ranks-"))) / "store"
            store = file_store(str(path))
            stack.callback(_stop, children)
            children.extend(_start(path, rank, rank_info.size) for rank in range(1, rank_info.size))
        shared = {one.name: getattr(options, one.name) for one in fields(options)} | _RANK_0_ALONE
        store.set("job", json.dumps({"model": model, "options": shared}, default=dict))
        _wait_until_ready(store, rank_info, children)
        can_wake = bool(children) and backend.device.type == "cpu"
        on_loss, on_end = partial(_on_loss, children, can_wake), stack.pop_all().close
        return DriverGroup(store, rank_info, backend, on_loss, on_end)


def read_job(store: dist.Store) -> tuple[str, EngineOptions]:
    """Rank 0's own model and options, so that the ranks cannot disagree."""
    job = json.loads(store.get("job"))
    return job["model"], EngineOptions.from_keywords(job["options"])


def say_ready(store: dist.Store, rank: int) -> None:
    store.set(f"ready/{rank}", "")


def torchrun_store() -> dist.Store:
    try:
        store, _, _ = next(dist.rendezvous("env://", timeout=JOIN_TIME))
    except (RuntimeError, ValueError) as error:
        raise ModelError(f"the ranks could not meet ({first_line(error)}); check torchrun's address") from error
    # The store may outlive a restart of the ranks.
    return dist.PrefixStore(f"paceline/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}", store)


def file_store(path: str) -> dist.Store:
    store = dist.FileStore(path)
    store.set_timeout(JOIN_TIME)
    return store


def _start(store: Path, rank: int, size: int) -> "subprocess.Popen[bytes]":
    """In a session of its own, since Ctrl-C and SIGTERM are for rank 0 to act on."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "paceline.distributed.worker", str(store), str(rank), str(size)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,
    )


def _wait_until_ready(store: dist.Store, rank_info: RankInfo, children: _Children) -> None:
    """Making a group would wait out its whole time for a rank that has already failed."""
    deadline = time.monotonic() + JOIN_TIME.total_seconds()
    for rank in range(1, rank_info.size):
        while not store.check([f"ready/{rank}"]):
            has_ended = bool(children) and children[rank - 1].poll() is not None
            if (words := last_words(store, rank)) or has_ended or time.monotonic() > deadline:
                raise ModelError(words or f"rank {rank} of the model did not start; see its own output")
            time.sleep(0.05)


def _on_loss(children: _Children, can_wake: bool, loss: str) -> None:
    """Killing the others wakes a wait for them, unless it is NCCL's or they are out of reach."""
    for child in children:
        child.kill()
    if not can_wake:
        time.sleep(_GRACE_SECONDS)
        leave(1, loss)


def _stop(children: _Children) -> None:
    for child in children:
        child.kill()
    for child in children:
        child.wait()
