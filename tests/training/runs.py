"""Short training runs, bounded by tokens and epochs so that they do not depend on the machine's speed."""

import time

from paceline.config import EngineOptions
from paceline.training.run import train_draft
from paceline.training.settings import TrainSettings

SHORT = {"data_tokens": 4000, "epochs": 2, "context": 128, "max_minutes": 1e6}


def train(model, output, options=(), **settings):
    engine = EngineOptions(**{"quiet": True, "threads": 1, "max_num_seqs": 16, "device": "cpu"} | dict(options))
    return train_draft(str(model), engine, TrainSettings(output=output, **SHORT | settings), time.monotonic())


def flags(**settings):
    """A run sets the number of torch's threads for the whole process, and so for every later test."""
    return [
        part
        for name, value in (SHORT | {"threads": 1} | settings).items()
        for part in ("--" + name.replace("_", "-"), value)
    ]
