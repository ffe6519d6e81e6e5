"""Lists the models of `--models-dir`."""

import os
from collections.abc import Iterator
from pathlib import Path

from paceline.errors import FileError
from paceline.loader.gguf import file_names
from paceline.loader.gguf.header import has_gguf_magic
from paceline.loader.ollama_names import refuse_ollama_store

_CONFIGS = ("config.json", "adapter_config.json", "modules.json")


def list_models(folder: Path) -> list[tuple[str, Path]]:
    """Returns each model's name and path, in the order of the names.

    GGUF files may also lie one folder down, as a download of a repository leaves them.
    """
    refuse_ollama_store(folder)
    try:
        models = sorted(_models_in(folder.absolute(), may_descend=True))
    except OSError as error:
        raise FileError(f"cannot read the folder {folder}: {error.strerror}") from error
    if not models:
        raise FileError(
            f"{folder} has no GGUF file, and no folder with a config.json; a model itself is given as MODEL"
        )
    return models


def _models_in(folder: Path, *, may_descend: bool) -> Iterator[tuple[str, Path]]:
    for path in folder.iterdir():
        if path.name.startswith(".") or not path.name.isprintable() or not os.access(path, os.R_OK):
            continue
        if not path.is_dir():
            if _is_gguf_model(path):
                yield file_names.SUFFIX.sub("", path.name), path
        elif may_descend:
            yield from _models_of_subfolder(path)


def _models_of_subfolder(folder: Path) -> list[tuple[str, Path]]:
    """Many repositories of GGUF files have a config.json too, but no safetensors to go with it."""
    files = list(_models_in(folder, may_descend=False))
    if any((folder / name).is_file() for name in _CONFIGS) and (not files or any(folder.glob("*.safetensors"))):
        return [(folder.name, folder)]
    return [(folder.name, files[0][1])] if len(files) == 1 else files


def _is_gguf_model(path: Path) -> bool:
    """A damaged file is listed by its suffix, so that a request for it is told what is wrong."""
    name = path.name
    if file_names.NO_MODEL.search(name) or file_names.DRAFTER.search(name) or file_names.is_later_part(name):
        return False
    is_unfinished = path.suffix in (".part", ".partial", ".incomplete", ".crdownload", ".downloadInProgress")
    return path.is_file() and not is_unfinished and bool(file_names.SUFFIX.search(name) or has_gguf_magic(path))
