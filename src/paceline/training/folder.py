"""The output folder of a run. It holds the EAGLE-3 head, and under `training/` everything that resuming needs."""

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
from paceline.training.draft import TrainableEagle3
from paceline.training.tensor_files import open_tensors, write_tensors
from paceline.utils.textfiles import read_json_object, write_atomically

FORMAT_VERSION = 1
_START_ANEW = "give another --output to start anew"


@dataclass
class RunInfo:
    """The contents of run.json. The field names are its keys."""

    identity: dict[str, Any]  # the settings that a resumed run may not change, keyed by their flags
    version: int = FORMAT_VERSION
    seconds: float = 0.0  # spent so far, and counted against --max-minutes
    recording_seconds: float = 0.0
    recorded_for: list[float | None] | None = None  # the --max-minutes and --data-tokens of a finished recording


@dataclass
class Progress:
    """Totals over all optimizer steps so far. The field names are keys in the checkpoint's metadata."""

    steps: int = 0
    windows: int = 0
    rows: int = 0
    seconds: float = 0.0

    def add_step(self, windows: int, rows: int, seconds: float) -> None:
        self.steps += 1
        self.windows += windows
        self.rows += rows
        self.seconds += seconds


@dataclass(frozen=True)
class TrainingState:
    """The contents of the checkpoint, from which training resumes exactly."""

    draft: TrainableEagle3
    optimizer: dict[str, Tensor]
    progress: Progress


class RunFolder:
    """Reads and writes the files of a run. Use `claim` to get one, which also locks the folder."""

    def __init__(self, output: Path, identity: dict[str, Any]) -> None:
        self.output = output
        self.training_dir = output / "training"
        self.info = RunInfo(identity)
        if (self.training_dir / "run.json").exists():
            # The file is read even if there is nothing to resume, since it may belong to another program.
            stored = self._read_info()
            if any(self.training_dir.glob("*.safetensors")):
                self._check_identity(stored, identity)
                self.info = stored
        self._checkpoint_path = self.training_dir / "checkpoint.safetensors"

    @property
    def has_foreign_files(self) -> bool:
        """Whether the folder has files that belong to no resumable run.

        An EAGLE-3 head with no checkpoint counts, since training would start from scratch and overwrite it.
        """
        if (self.training_dir / "run.json").exists():
            return (self.output / "model.safetensors").exists() and not self._checkpoint_path.exists()
        return any(_visible_files(self.output))

    def save_info(self) -> None:
        write_atomically(self.training_dir / "run.json", json.dumps(asdict(self.info), indent=2) + "\n")

    def save_checkpoint(self, state: TrainingState) -> None:
        draft = state.draft
        tensors = {f"head/{name}": tensor for name, tensor in draft.tensors.items()}
        tensors |= {f"optimizer/{name}": tensor for name, tensor in state.optimizer.items()}
        tensors |= {"token_ids": draft.token_ids, "feature_scale": draft.feature_scale}
        metadata = {"config": json.dumps(draft.config_json), "progress": json.dumps(asdict(state.progress))}
        write_tensors(self._checkpoint_path, tensors, metadata)

    def publish(self, draft: TrainableEagle3, config: Eagle3Config) -> None:
        """Writes the EAGLE-3 head in the form that `--draft` loads."""
        write_tensors(self.output / "model.safetensors", draft.export_tensors(config), {})
        write_atomically(self.output / "config.json", json.dumps(draft.config_json, indent=2) + "\n")

    def discard_if_untrained(self) -> None:
        """Deletes a run that has no checkpoint, so that a command with other settings can use the folder."""
        if not self._checkpoint_path.exists():
            shutil.rmtree(self.training_dir)

    def load_checkpoint(self) -> TrainingState | None:
        if not self._checkpoint_path.exists():
            return None
        with open_tensors(self._checkpoint_path) as file:

            def read_group(prefix: str) -> dict[str, Tensor]:
                names = file.keys()
                return {
                    name.removeprefix(prefix): file.get_tensor(name).clone()
                    for name in names
                    if name.startswith(prefix)
                }

            metadata = file.metadata()
            draft = TrainableEagle3(
                config_json=json.loads(metadata["config"]),
                tensors=read_group("head/"),
                token_ids=file.get_tensor("token_ids").clone(),
                feature_scale=file.get_tensor("feature_scale").clone(),
            )
            return TrainingState(draft, read_group("optimizer/"), Progress(**json.loads(metadata["progress"])))

    def _read_info(self) -> RunInfo:
        path = self.training_dir / "run.json"
        kind = "the record of a training run"
        try:
            return msgspec.convert(
                read_json_object(path, kind, _START_ANEW, version=FORMAT_VERSION, max_bytes=2**16), RunInfo
            )
        except msgspec.ValidationError as error:
            raise FileError(f"{path} is damaged ({error}); {_START_ANEW}") from error

    def _check_identity(self, info: RunInfo, identity: dict[str, Any]) -> None:
        for name, value in identity.items():
            if info.identity.get(name) != value:
                raise FileError(
                    f"{self.output} holds a run with another {name}; repeat that run's command, or {_START_ANEW}"
                )


@contextmanager
def claim(output: Path, identity: dict[str, Any]) -> Iterator[RunFolder]:
    """Opens and locks the output folder. Refuses one that another process has locked, or that has foreign files."""
    try:
        output.mkdir(parents=True, exist_ok=True)
        lock = os.open(output, os.O_RDONLY)
    except OSError as error:
        raise FileError(f"cannot make the folder {output}: {error.strerror}") from error
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileError(f"another run is writing to {output}; wait for it, or {_START_ANEW}") from None
        folder = RunFolder(output, identity)
        if folder.has_foreign_files:
            raise FileError(f"{output} has files, but no run to resume; {_START_ANEW}, and --from to go on from a head")
        try:
            folder.training_dir.mkdir(exist_ok=True)
            # A crash in the middle of a write leaves a temporary file.
            for unfinished in (*output.glob(".model.safetensors.*.tmp"), *folder.training_dir.glob(".*")):
                unfinished.unlink()
        except OSError as error:
            raise FileError(f"cannot write to {output}: {error.strerror}") from error
        yield folder
    finally:
        os.close(lock)


def _visible_files(folder: Path) -> Iterator[Path]:
    """Ignores hidden files and empty folders, so that a fresh clone of a hub repository counts as empty."""
    visible = (path for path in folder.iterdir() if not path.name.startswith("."))
    return (path for path in visible if not path.is_dir() or any(_visible_files(path)))
