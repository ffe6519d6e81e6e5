"""The driver starts a worker with `python -m paceline.worker STORE RANK SIZE`."""

import os
import sys

from paceline.utils.imports import import_quickly

os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # or it would warn that torch is missing
import_quickly("paceline.worker.run")

from paceline.worker.run import run_child  # noqa: E402

run_child(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
