"""Finds the draft heads whose GGUF files lie beside a model's. It goes by their names."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from paceline.errors import ModelError
from paceline.loader.gguf.file_names import HEAD_KINDS, head_kind
from paceline.loader.gguf.hub import head_preference
from paceline.loader.gguf.source import GgufSource

_TYPE = r"(?:B?F\d+|[IT]?Q\d\w*|[MN][XV]FP\d\w*)"
_NAME = re.compile(rf"(?P<model>.*?)(?:[-._](?P<type>{_TYPE}))?(?:-00001-of-\d{{5}})?\.gguf", re.IGNORECASE)


class HeadBeside(NamedTuple):
    name: str  # a path, or REPO:FILE
    kind: str  # one of HEAD_KINDS
    download_bytes: int  # zero if the file is on this machine


def heads_beside(model: GgufSource) -> list[HeadBeside]:
    """Returns one file of each kind of head, the best kind first. This uses no network.

    A folder may hold many models, so there a head's name must be the start of the model's, apart from their types.
    """
    own_name, own_type = _split(model.path.name)
    sizes = model.listing.sizes if model.listing else _sizes_in(model.path.parent)
    ranked = []
    for filename, size in sizes.items():
        if (kind := head_kind(filename)) and Path(filename).name != model.path.name:
            name, file_type = _split(Path(filename).name.partition("-")[2])
            is_named_for_it = re.match(rf"{re.escape(name)}($|[-_])", own_name)
            if is_named_for_it or model.listing:
                closeness = len(name) if is_named_for_it else 0
                ranked.append((-closeness, head_preference(file_type, own_type), size, filename, kind))
    best = {kind: filename for *_, filename, kind in sorted(ranked, reverse=True)}
    return [_head(model, best[kind], kind) for kind in HEAD_KINDS if kind in best]


def open_head_beside(model: GgufSource, head: HeadBeside, *, quiet: bool) -> GgufSource:
    listing = model.listing
    path = listing.download(head.name.partition(":")[2], quiet=quiet) if listing else Path(head.name)
    if not (source := GgufSource.open(head.name, path, listing)).is_head:
        raise ModelError("it is named like a draft head, but is a whole model")
    return source


def _head(model: GgufSource, filename: str, kind: str) -> HeadBeside:
    if not (listing := model.listing):
        return HeadBeside(str(model.path.with_name(filename)), kind, 0)
    num_bytes = sum(listing.sizes[part] for part in listing.missing_parts(filename))
    return HeadBeside(f"{listing.repository}:{filename}", kind, num_bytes)


def _split(filename: str) -> tuple[str, str]:
    """Returns the model's name and the type, both in upper case."""
    match = _NAME.fullmatch(filename)
    return (match["model"].upper(), (match["type"] or "").upper()) if match else (filename.upper(), "")


def _sizes_in(folder: Path) -> dict[str, int]:
    with suppress(OSError):  # A file may be readable in a folder that is not.
        return {path.name: path.stat().st_size for path in folder.iterdir() if head_kind(path.name) and path.is_file()}
    return {}
