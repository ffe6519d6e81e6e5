"""Brings the ranks together. The workers are child processes of the driver, unless torchrun has started them."""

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

from paceline.backends.interfaces.device import DeviceOps
from paceline.config import EngineOptions
from paceline.distributed.group import JOIN_TIMEOUT, DriverGroup
from paceline.distributed.heartbeat import exit_now, read_error
from paceline.distributed.rank import RankInfo
from paceline.errors import ModelError, first_line

_GRACE_SECONDS = 10.0  # the time that running requests get to receive their error before the driver exits
_WORKER_OVERRIDES = {"draft": ["none"], "draft_key": None}  # only the driver drafts

_Children = Sequence["subprocess.Popen[bytes]"]


def start_driver(model: str, options: EngineOptions, rank_info: RankInfo, backend: DeviceOps) -> DriverGroup:
    """Starts the workers if torchrun has not, sends them the model and options, and waits until all have joined."""
    with ExitStack() as stack:
        children: list[subprocess.Popen[bytes]] = []
        if rank_info.by_torchrun:
            store = torchrun_store()
        else:
            path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="paceline-ranks-"))) / "store"
            store = file_store(str(path))
            stack.callback(_kill_and_reap, children)
            children.extend(_spawn_worker(path, rank, rank_info.size) for rank in range(1, rank_info.size))
        worker_options = {field.name: getattr(options, field.name) for field in fields(options)} | _WORKER_OVERRIDES
        store.set("job", json.dumps({"model": model, "options": worker_options}, default=dict))
        _wait_until_ready(store, rank_info, children)
        kill_unblocks_driver = bool(children) and backend.device.type == "cpu"
        on_loss = partial(_on_loss, children, kill_unblocks_driver)
        # The group takes over the clean-up only once it exists, so a failure to join leaves no worker behind.
        cleanup = ExitStack()
        group = DriverGroup(store, rank_info, backend, on_loss=on_loss, on_close=cleanup.close)
        cleanup.push(stack.pop_all())
        return group


def read_job(store: dist.Store) -> tuple[str, EngineOptions]:
    """Returns the driver's model and options. Workers use these, so that the ranks cannot disagree."""
    job = json.loads(store.get("job"))
    return job["model"], EngineOptions.from_keywords(job["options"])


def mark_ready(store: dist.Store, rank: int) -> None:
    store.set(f"ready/{rank}", "")


def torchrun_store() -> dist.Store:
    try:
        store, _, _ = next(dist.rendezvous("env://", timeout=JOIN_TIMEOUT))
    except (RuntimeError, ValueError) as error:
        raise ModelError(f"the ranks could not meet ({first_line(error)}); check torchrun's address") from error
    # The store may outlive a restart of the ranks, so each attempt has its own keys.
    return dist.PrefixStore(f"paceline/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}", store)


def file_store(path: str) -> dist.Store:
    store = dist.FileStore(path)
    store.set_timeout(JOIN_TIMEOUT)
    return store


def _spawn_worker(store: Path, rank: int, size: int) -> "subprocess.Popen[bytes]":
    """Starts a worker in its own process session, so that a terminal's signals reach only the driver."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "paceline.worker", str(store), str(rank), str(size)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,
    )


def _wait_until_ready(store: dist.Store, rank_info: RankInfo, children: _Children) -> None:
    """Fails as soon as a worker does. Creating the process group would wait out its whole timeout instead."""
    deadline = time.monotonic() + JOIN_TIMEOUT.total_seconds()
    for rank in range(1, rank_info.size):
        while not store.check([f"ready/{rank}"]):
            has_exited = bool(children) and children[rank - 1].poll() is not None
            error = read_error(store, rank)
            if error or has_exited or time.monotonic() > deadline:
                raise ModelError(error or f"rank {rank} of the model did not start; see its own output")
            time.sleep(0.05)


def _on_loss(children: _Children, kill_unblocks_driver: bool, error: str) -> None:
    """Kills the remaining workers, which makes a Gloo collective that waits for them fail.

    That does not unblock NCCL, and torchrun's workers cannot be killed from here. In those cases the driver exits.
    """
    for child in children:
        child.kill()
    if not kill_unblocks_driver:
        time.sleep(_GRACE_SECONDS)
        exit_now(1, error)


def _kill_and_reap(children: _Children) -> None:
    for child in children:
        child.kill()
    for child in children:
        child.wait()
