"""Reads a checkpoint's tensors a few megabytes at a time, so that loading takes little beyond the packed weights."""

import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open

from paceline.errors import ModelError, first_line
from paceline.loader.source import MissingFileError, ModelSource

_BLOCK_ELEMENTS = 2**24
_INDEX = "model.safetensors.index.json"
_PICKLE = "pytorch_model.bin"


class Weights(Protocol):
    def matrix(self, name: str, rows: int, columns: int, own: range | None = None) -> Iterator[torch.Tensor]:
        """Consecutive blocks of its `own` rows, or of all."""

    def vector(self, name: str, size: int) -> torch.Tensor: ...


class StoredWeights(ABC):
    def __init__(self, model: str) -> None:
        self.shapes: dict[str, list[int]] = {}
        self._model = model

    def matrix(self, name: str, rows: int, columns: int, own: range | None = None) -> Iterator[torch.Tensor]:
        for start, stop in _blocks(own or range(rows), columns):
            yield self._floats(name, [rows, columns], slice(start, stop))

    def vector(self, name: str, size: int) -> torch.Tensor:
        return self._floats(name, [size], slice(None)).clone()

    def whole(self, name: str) -> torch.Tensor:
        """A tensor that is in `shapes`, of any type."""
        return self._read(name, slice(None)).clone()

    def _floats(self, name: str, shape: list[int], rows: slice) -> torch.Tensor:
        if name not in self.shapes:
            raise ModelError(f"{self._model} lacks the tensor {name}; its weights and config.json must belong together")
        if self.shapes[name] != shape:
            raise ModelError(
                f"{name} of {self._model} has the shape {self.shapes[name]} where its config needs {shape}; "
                "its weights and config.json must belong together"
            )
        block = self._read(name, rows)
        if block.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            found = str(block.dtype).removeprefix("torch.")
            raise ModelError(f"{name} of {self._model} is {found}; give float32, float16 or bfloat16 weights")
        return block

    @abstractmethod
    def _read(self, name: str, rows: slice) -> torch.Tensor: ...


class SafetensorsWeights(StoredWeights):
    def __init__(self, source: ModelSource, *, quiet: bool = False) -> None:
        super().__init__(source.name)
        self._files: dict[str, Path] = {}
        # Opening every file now finds a cut-off one before any time goes into packing.
        for filename in _shard_names(source):
            path = source.weights_file(filename, quiet=quiet)
            with _open(path) as file:
                names = file.keys()
                self._files.update(dict.fromkeys(names, path))
                self.shapes.update({name: file.get_slice(name).get_shape() for name in names})

    def _read(self, name: str, rows: slice) -> torch.Tensor:
        # Opened anew each time: a file that stays mapped keeps all that was read in this process's memory.
        with _open(self._files[name]) as file:
            block: torch.Tensor = file.get_slice(name)[rows]
            return block


class PickledWeights(StoredWeights):
    """Read with torch's restricted unpickler, which runs none of the file's code."""

    def __init__(self, model: str, path: Path) -> None:
        super().__init__(model)
        try:
            stored = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
            self._tensors: dict[str, torch.Tensor] = {str(name): one.detach() for name, one in stored.items()}
        except Exception as error:  # an unpickler may fail in any way
            raise ModelError(f"{path} is damaged, or holds more than tensors; download it again") from error
        self.shapes = {name: list(tensor.shape) for name, tensor in self._tensors.items()}

    def _read(self, name: str, rows: slice) -> torch.Tensor:
        return self._tensors[name][rows]


def open_any_weights(source: ModelSource, *, quiet: bool = False) -> StoredWeights:
    """Safetensors if there are any. The authors of EAGLE publish only a pickle."""
    if not (source.folder / _PICKLE).exists() or any(source.folder.glob("*.safetensors")):
        try:
            return SafetensorsWeights(source, quiet=quiet)
        except MissingFileError as missing:
            try:
                source.weights_file(_PICKLE, quiet=quiet)
            except MissingFileError:
                raise missing from None
    return PickledWeights(source.name, source.folder / _PICKLE)


class DummyWeights:
    """Random values of a realistic size, for timing a model's shapes with no download."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self._noise = torch.randn(_BLOCK_ELEMENTS + 2**16, generator=self._generator).mul_(0.02)

    def matrix(self, name: str, rows: int, columns: int, own: range | None = None) -> Iterator[torch.Tensor]:
        for start, stop in _blocks(own or range(rows), columns):
            offset = int(torch.randint(2**16, (), generator=self._generator))
            yield self._noise[offset : offset + (stop - start) * columns].view(-1, columns)

    def vector(self, name: str, size: int) -> torch.Tensor:
        return torch.zeros(size) if name.endswith(".bias") else torch.ones(size)


def _blocks(rows: range, columns: int) -> Iterator[tuple[int, int]]:
    step = max(1, _BLOCK_ELEMENTS // columns)
    return ((start, min(start + step, rows.stop)) for start in rows[::step])


def _shard_names(source: ModelSource) -> list[str]:
    index = None if (source.folder / "model.safetensors").exists() else source.read_json(_INDEX)
    if index is None:
        return ["model.safetensors"]
    shards = index.get("weight_map")
    if not isinstance(shards, dict) or not all(
        isinstance(name, str) and Path(name).name == name for name in shards.values()
    ):
        raise ModelError(f"{_INDEX} of {source.name} does not map tensors to files beside it; download it again")
    return sorted(set(shards.values()))


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise ModelError(
            f"{path} is cut off or damaged ({first_line(error)}); delete it and download it again"
        ) from error
