"""Runs a worker, whether the driver or torchrun has started its process."""

import signal
import traceback
from dataclasses import replace
from typing import NoReturn

import torch.distributed as dist

from paceline.build import new_backend
from paceline.distributed.group import WorkerGroup
from paceline.distributed.heartbeat import exit_now, publish_error
from paceline.distributed.launch import file_store, mark_ready, read_job, torchrun_store
from paceline.distributed.model_runner import repeat_passes
from paceline.distributed.rank import RankInfo
from paceline.errors import PacelineError, first_line
from paceline.loader.discovery import find_checkpoints
from paceline.startup.loading import load_models


def run_if_worker(size: int) -> None:
    """Never returns in a worker. Under torchrun every rank runs the user's program, which only the driver needs."""
    rank_info = RankInfo.find(size)
    if rank_info.rank != 0:
        _run_worker(torchrun_store(), rank_info)


def run_child(store_path: str, rank: int, size: int) -> NoReturn:
    """Runs a worker that the driver has started on its own host."""
    _run_worker(file_store(store_path), RankInfo(rank=rank, size=size, local_rank=rank, local_size=size))


def _run_worker(store: dist.Store, rank_info: RankInfo) -> NoReturn:
    """Loads this rank's shard and repeats the driver's forward passes, until the process is ended."""
    try:
        model, options = read_job(store)
        backend = new_backend(options, rank_info)
        options = replace(options, quiet=True)  # Only the back end's notices can differ from the driver's.
        checkpoints = find_checkpoints(model, options, backend, rank_info.rank)
        mark_ready(store, rank_info.rank)
        group = WorkerGroup(store, rank_info, backend)
        # The driver gets these signals too, and may need the workers to finish its requests.
        for signal_number in signal.SIGINT, signal.SIGTERM:
            signal.signal(signal_number, signal.SIG_IGN)
        repeat_passes(load_models(checkpoints, options, backend, group).models[0], group)
    except Exception as error:
        is_expected = isinstance(error, PacelineError)
        if not is_expected:
            traceback.print_exc()
        reason = str(error) if is_expected else f"{type(error).__name__}: {first_line(error)}"
        publish_error(store, rank_info.rank, reason)
        exit_now(1, reason if rank_info.by_torchrun else None)
