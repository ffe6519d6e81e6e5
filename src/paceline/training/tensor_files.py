"""Reads and writes the safetensors files of a training run."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from paceline.errors import FileError, first_line
from paceline.utils.textfiles import replacing


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    """Replaces the file atomically."""
    stored = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with replacing(path) as temporary:
        mode = temporary.stat().st_mode
        try:
            save_file(stored, temporary, {"format": "pt", **metadata})
        except SafetensorError as error:
            raise FileError(f"cannot write {path}: {first_line(error)}") from error
        temporary.chmod(mode)  # safetensors makes the file readable by its owner only


@contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    """Opens a safetensors file. A lookup or parsing error in the `with` body is reported as damage to the file."""
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except OSError as error:
        raise FileError(f"cannot read {path}: {first_line(error)}") from error
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise FileError(f"{path} is damaged ({first_line(error)}); delete it, and run the command again") from error
