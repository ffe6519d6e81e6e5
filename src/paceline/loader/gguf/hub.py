"""Downloads the GGUF file that `REPO:TYPE` names."""

import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
from huggingface_hub import errors

from paceline.errors import ModelError
from paceline.loader.gguf.file_names import DRAFTER, HEAD_KINDS, NO_MODEL, SUFFIX, head_kind
from paceline.loader.source import HiddenProgressBar, hub_errors
from paceline.models.registry import find_gguf_family

HEAD_ARCHITECTURES = ("dflash", "eagle3", "gemma4-assistant")  # An MTP layer's file has that of its model.


class Listing(NamedTuple):
    """A repository's files. Where the hub cannot be reached, they are those in the cache."""

    repository: str
    folder: Path  # in the cache
    sizes: Mapping[str, int]  # in bytes, by the path within the repository

    def missing_parts(self, filename: str) -> list[str]:
        """Returns the parts of a file that are not in the cache."""
        stem = SUFFIX.sub("", filename)
        parts = [name for name in self.sizes if SUFFIX.sub("", name) == stem and len(name) == len(filename)]
        return [part for part in parts if not (self.folder / part).is_file()]

    def download(self, filename: str, *, quiet: bool) -> Path:
        """Gives the local path of a file of this commit. One that is in the cache costs no request."""
        _download(self.repository, self.missing_parts(filename), self.folder.name, quiet)
        return self.folder / filename


def head_preference(file_type: str, model_type: str) -> int:
    """Ranks a head's types, the lowest first. One of a quantized model's type may have been trained for that type.

    A head in floats would be quantized to 8 bits, so Q8_0 gives the same for half the download.
    """
    return 0 if file_type == model_type and "Q" in file_type else 1 if file_type == "Q8_0" else 2


def part_suffix(index: int, num_parts: int) -> str:
    """The end of the name of a split file's part."""
    return f"-{index + 1:05}-of-{num_parts:05}.gguf"


def download(
    repository: str, file_type: str, revision: str | None, *, quiet: bool, target: str | None = None
) -> tuple[Path, Listing]:
    """Gives the local path of the file, or of its first part. Without a network, the cached files are used.

    `target` is as in `find_source`.
    """
    name = f"{repository}:{file_type}"

    def choose(place: str, filenames: Collection[str]) -> list[str]:
        is_targets_own = str(target).lower().startswith(f"{repository}:".lower())
        head = target and _head_meant(filenames, file_type, is_targets_own=is_targets_own)
        return _choose(place, filenames, head or file_type)

    with hub_errors(repository):
        try:
            info = huggingface_hub.model_info(repository, revision=revision, files_metadata=True)
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
            raise
        except Exception:  # offline mode, or any of the HTTP client's errors
            if (folder := _cached_snapshot(repository, revision)) is None:
                raise
            info = None
    if info is None:
        assert folder is not None
        files = filter(Path.is_file, folder.rglob("*"))
        cached = {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}
        filename = choose(f"the hub cannot be reached, and the cache of {repository}", cached)[0]
        return folder / filename, Listing(repository, folder, cached)

    listed = {file.rfilename: file.size or 0 for file in info.siblings or []}
    filenames = choose(repository, listed)
    # The hub has read the header of one of the files, so a model that cannot run need not be downloaded.
    # That file may have been a drafter's, which has an architecture of its own.
    architecture = (info.gguf or {}).get("architecture")
    if architecture not in (None, "clip", *HEAD_ARCHITECTURES * bool(target)) and not any(map(DRAFTER.search, listed)):
        find_gguf_family(name, architecture)
    path = Path(_download(repository, filenames, revision, quiet)[0])
    return path, Listing(repository, path.parents[filenames[0].count("/")], listed)


def _download(repository: str, filenames: Collection[str], revision: str | None, quiet: bool) -> list[str]:
    bar = HiddenProgressBar if quiet else None
    with hub_errors(repository, " or ".join(filenames)):
        return [
            huggingface_hub.hf_hub_download(repository, filename, revision=revision, tqdm_class=bar)
            for filename in filenames
        ]


def _cached_snapshot(repository: str, revision: str | None) -> Path | None:
    try:
        folder = huggingface_hub.snapshot_download(
            repository, revision=revision, local_files_only=True, allow_patterns=[]
        )
    except errors.LocalEntryNotFoundError:
        return None
    return Path(folder)


def _head_meant(filenames: Collection[str], file_type: str, *, is_targets_own: bool) -> str | None:
    """Returns the file of the best head that a drafter's `REPO:KIND`, `REPO:KIND-TYPE` or `REPO:TYPE` can mean.

    A type alone means the repository's model if there is one, unless that is the target.
    """
    named_kind, _, rest = file_type.lower().partition("-")
    kinds, own_type = ([named_kind], rest) if named_kind in HEAD_KINDS else (list(HEAD_KINDS), file_type)
    matches = [name for name in filenames if not own_type or _ending(own_type).search(SUFFIX.sub("", name))]
    has_model = any(SUFFIX.search(name) and not DRAFTER.search(name) and not NO_MODEL.search(name) for name in matches)
    if has_model and len(kinds) > 1 and not is_targets_own:
        return None
    heads = [
        (kinds.index(kind), "Q8_0" not in name.upper(), name) for name in matches if (kind := head_kind(name)) in kinds
    ]
    return min(heads)[-1] if heads else None


def _ending(file_type: str) -> re.Pattern[str]:
    return re.compile(rf"(^|[-._/]){re.escape(SUFFIX.sub('', file_type))}$", re.IGNORECASE)


def _choose(place: str, filenames: Iterable[str], file_type: str) -> list[str]:
    """Returns the parts, in order, of the one model whose name ends in `file_type`. Errors name the `place`."""
    parts_by_stem: dict[str, list[str]] = {}
    for filename in sorted(filenames):
        if SUFFIX.search(filename) and not NO_MODEL.search(filename):
            parts_by_stem.setdefault(SUFFIX.sub("", filename), []).append(filename)
    if not parts_by_stem:
        raise ModelError(f"{place} has no GGUF model; leave out :{file_type}, or name a repository of GGUF files")

    ending = _ending(file_type)
    matches = [stem for stem in parts_by_stem if ending.search(stem)]
    # A file that only looks like a drafter's can be had by its whole name.
    stems = sorted((stem for stem in matches if DRAFTER.search(file_type) or not DRAFTER.search(stem)), key=len)
    if not stems:
        types = sorted({re.split(r"[-./]", stem)[-1] for stem in parts_by_stem if not DRAFTER.search(stem)})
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
