"""A run's output folder: the head, and under `training/` all that resuming needs."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import msgspec
from torch import Tensor

from paceline.errors import FileError
from paceline.models.eagle3_config import Eagle3Config
from paceline.training.draft import Draft
from paceline.training.tensor_files import open_tensors, write_tensors
from paceline.utils.textfiles import read_json_object, write_atomically

FORMAT_VERSION = 1
_ANEW = "give another --output to start anew"


@dataclass
class Ledger:
    """run.json"""

    identity: dict[str, Any]  # what a resumed run may not change, by the flag that sets it
    version: int = FORMAT_VERSION
    seconds: float = 0.0  # of --max-minutes
    recording_seconds: float = 0.0
    recorded_for: list[float | None] | None = None  # the limits under which the recording came to its end


@dataclass
class Progress:
    steps: int = 0
    windows: int = 0
    rows: int = 0
    seconds: float = 0.0

    def add(self, windows: int, rows: int, seconds: float) -> None:
        self.steps += 1
        self.windows += windows
        self.rows += rows
        self.seconds += seconds


@dataclass(frozen=True)
class Saved:
    draft: Draft
    optimizer: dict[str, Tensor]
    progress: Progress


class RunFolder:
    def __init__(self, output: Path, identity: dict[str, Any]) -> None:
        self.output = output
        self.work = output / "training"
        self.ledger = Ledger(identity)
        if (self.work / "run.json").exists():
            found = self._read_ledger()  # even with nothing to resume, since the file may be another program's
            if any(self.work.glob("*.safetensors")):
                self.ledger = self._matching(found, identity)
        self._checkpoint = self.work / "checkpoint.safetensors"

    @property
    def holds_other_work(self) -> bool:
        """A head with no checkpoint counts, since training would begin anew and write over it."""
        if (self.work / "run.json").exists():
            return (self.output / "model.safetensors").exists() and not self._checkpoint.exists()
        return any(_files_in(self.output))

    def save_ledger(self) -> None:
        write_atomically(self.work / "run.json", json.dumps(asdict(self.ledger), indent=2) + "\n")

    def save(self, saved: Saved) -> None:
        draft = saved.draft
        tensors = {f"head/{name}": tensor for name, tensor in draft.tensors.items()}
        tensors |= {f"optimizer/{name}": tensor for name, tensor in saved.optimizer.items()}
        tensors |= {"token_ids": draft.token_ids, "feature_scale": draft.feature_scale}
        metadata = {"config": json.dumps(draft.stated), "progress": json.dumps(asdict(saved.progress))}
        write_tensors(self._checkpoint, tensors, metadata)

    def publish(self, draft: Draft, config: Eagle3Config) -> None:
        write_tensors(self.output / "model.safetensors", draft.published(config), {})
        write_atomically(self.output / "config.json", json.dumps(draft.stated, indent=2) + "\n")

    def discard_if_untrained(self) -> None:
        """So that another command may have the folder."""
        if not self._checkpoint.exists():
            shutil.rmtree(self.work)

    def load(self) -> Saved | None:
        if not self._checkpoint.exists():
            return None
        with open_tensors(self._checkpoint) as file:
            names, metadata = file.keys(), file.metadata()
            head, optimizer = (
                {name.removeprefix(group): file.get_tensor(name).clone() for name in names if name.startswith(group)}
                for group in ("head/", "optimizer/")
            )
            token_ids, scale = file.get_tensor("token_ids").clone(), file.get_tensor("feature_scale").clone()
            draft = Draft(json.loads(metadata["config"]), head, token_ids, scale)
            return Saved(draft, optimizer, Progress(**json.loads(metadata["progress"])))

    def _read_ledger(self) -> Ledger:
        path, kind = self.work / "run.json", "the record of a training run"
        try:
            return msgspec.convert(
                read_json_object(path, kind, _ANEW, version=FORMAT_VERSION, most_bytes=2**16), Ledger
            )
        except msgspec.ValidationError as error:
            raise FileError(f"{path} is damaged ({error}); {_ANEW}") from error

    def _matching(self, ledger: Ledger, identity: dict[str, Any]) -> Ledger:
        for name, value in identity.items():
            if ledger.identity.get(name) != value:
                raise FileError(f"{self.output} holds a run with another {name}; repeat that run's command, or {_ANEW}")
        return ledger


@contextmanager
def claim(output: Path, identity: dict[str, Any]) -> Iterator[RunFolder]:
    """For one process at a time, and never a folder that holds something else."""
    try:
        output.mkdir(parents=True, exist_ok=True)
        lock = os.open(output, os.O_RDONLY)
    except OSError as error:
        raise FileError(f"cannot make the folder {output}: {error.strerror}") from error
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileError(f"another run is writing to {output}; wait for it, or {_ANEW}") from None
        folder = RunFolder(output, identity)
        if folder.holds_other_work:
            raise FileError(f"{output} has files, but no run to resume; {_ANEW}, and --from to go on from a head")
        try:
            folder.work.mkdir(exist_ok=True)
            for unfinished in (*output.glob(".model.safetensors.*.tmp"), *folder.work.glob(".*")):  # that a crash left
                unfinished.unlink()
        except OSError as error:
            raise FileError(f"cannot write to {output}: {error.strerror}") from error
        yield folder
    finally:
        os.close(lock)


def _files_in(folder: Path) -> Iterator[Path]:
    """Hidden ones do not count, so a new clone of a hub repository will do."""
    shown = (path for path in folder.iterdir() if not path.name.startswith("."))
    return (path for path in shown if not path.is_dir() or any(_files_in(path)))
