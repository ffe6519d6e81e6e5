"""Downloads the GGUF file that `REPO:TYPE` names."""

import re
from collections.abc import Iterable
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from paceline.errors import ModelError
from paceline.loader.source import HiddenProgressBar, hub_errors
from paceline.models.registry import find_gguf_family

_SUFFIX = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE)
_DRAFTER = re.compile(r"(^|/)(mtp|dflash|eagle3|dspark)-[^/]*$", re.IGNORECASE)  # a draft head's file beside its model


def part_suffix(index: int, num_parts: int) -> str:
    """The end of the name of a split file's part."""
    return f"-{index + 1:05}-of-{num_parts:05}.gguf"


def download(repository: str, file_type: str, revision: str | None, *, quiet: bool) -> Path:
    """Returns the local path of the file, or of its first part. Without a network, the cached files are used."""
    name = f"{repository}:{file_type}"
    with hub_errors(repository):
        try:
            info = huggingface_hub.model_info(repository, revision=revision)
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
            raise
        except Exception:  # offline mode, or any of the HTTP client's errors
            if (folder := _cached_snapshot(repository, revision)) is None:
                raise
            info = None
    if info is None:
        assert folder is not None
        cached = [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
        return folder / _choose(f"the hub cannot be reached, and the cache of {repository}", cached, file_type)[0]

    listed = [file.rfilename for file in info.siblings or []]
    filenames = _choose(repository, listed, file_type)
    # The hub has read the header of one of the files, so a model that cannot run need not be downloaded.
    # That file may have been a drafter's, which has an architecture of its own.
    architecture = (info.gguf or {}).get("architecture")
    if architecture not in (None, "clip") and not any(map(_DRAFTER.search, listed)):
        find_gguf_family(name, architecture)
    bar = HiddenProgressBar if quiet else None
    with hub_errors(repository, " or ".join(filenames)):
        paths = [
            huggingface_hub.hf_hub_download(repository, filename, revision=revision, tqdm_class=bar)
            for filename in filenames
        ]
    return Path(paths[0])


def _cached_snapshot(repository: str, revision: str | None) -> Path | None:
    try:
        folder = huggingface_hub.snapshot_download(
            repository, revision=revision, local_files_only=True, allow_patterns=[]
        )
    except errors.LocalEntryNotFoundError:
        return None
    return Path(folder)


def _choose(place: str, filenames: Iterable[str], file_type: str) -> list[str]:
    """Returns the parts, in order, of the one model whose name ends in `file_type`. Errors name the `place`."""
    parts_by_stem: dict[str, list[str]] = {}
    for filename in sorted(filenames):
        if _SUFFIX.search(filename) and not re.search(r"mmproj|imatrix\.gguf$", filename, re.IGNORECASE):
            parts_by_stem.setdefault(_SUFFIX.sub("", filename), []).append(filename)
    if not parts_by_stem:
        raise ModelError(f"{place} has no GGUF model; leave out :{file_type}, or name a repository of GGUF files")

    ending = re.compile(rf"(^|[-._/]){re.escape(_SUFFIX.sub('', file_type))}$", re.IGNORECASE)
    matches = [stem for stem in parts_by_stem if ending.search(stem)]
    # A file that only looks like a drafter's can be had by its whole name.
    stems = sorted((stem for stem in matches if _DRAFTER.search(file_type) or not _DRAFTER.search(stem)), key=len)
    if not stems:
        types = sorted({re.split(r"[-./]", stem)[-1] for stem in parts_by_stem if not _DRAFTER.search(stem)})
        aside = f" but the drafter {min(matches)}" if matches else ""
        raise ModelError(
            f"{place} has no GGUF file of the type {file_type}{aside}; it has {', '.join(types) or 'no model'}"
        )
    # Of NAME-Q4_K_M and a variant such as NAME-UD-Q4_K_M, the plain one is meant.
    if not all(stem.startswith(ending.sub(r"\1", stems[0])) for stem in stems):
        raise ModelError(f"{place} has several {file_type} files; give one of {', '.join(stems)} as the type")
    parts = parts_by_stem[stems[0]]
    # Some repositories hold a model both whole and split.
    return [part for part in parts if len(part) == len(f"{stems[0]}.gguf")] or parts
