"""The main loop of a rank other than 0, which ends with its process. Rank 0 starts one by running this module."""

import signal
import sys
import traceback
from typing import NoReturn

import torch.distributed as dist

from paceline.build import new_backend
from paceline.distributed.group import WorkerGroup
from paceline.distributed.heartbeat import leave, leave_last_words
from paceline.distributed.launch import file_store, read_job, say_ready, torchrun_store
from paceline.distributed.model_runner import repeat_passes
from paceline.distributed.rank import RankInfo
from paceline.errors import PacelineError, first_line
from paceline.loader.loading import find, load


def run_if_worker(size: int) -> None:
    """Under torchrun every process runs the user's command or program, and only rank 0 goes on from here."""
    if (rank_info := RankInfo.find(size)).rank:
        _follow(torchrun_store(), rank_info)


def _follow(store: dist.Store, rank_info: RankInfo) -> NoReturn:
    try:
        model, options = read_job(store)
        backend = new_backend(options, rank_info)
        found = find(model, options, backend, rank_info.rank)
        say_ready(store, rank_info.rank)
        group = WorkerGroup(store, rank_info, backend)
        for number in signal.SIGINT, signal.SIGTERM:  # rank 0 hears them too, and may have answers to finish
            signal.signal(number, signal.SIG_IGN)
        repeat_passes(load(found, options, backend, group).models[0], group)
    except Exception as error:
        is_foreseen = isinstance(error, PacelineError)
        if not is_foreseen:
            traceback.print_exc()
        reason = str(error) if is_foreseen else f"{type(error).__name__}: {first_line(error)}"
        leave_last_words(store, rank_info.rank, reason)
        leave(1, reason if rank_info.by_torchrun else None)


if __name__ == "__main__":
    path, rank, size = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    _follow(file_store(path), RankInfo(rank, size, rank, size))
