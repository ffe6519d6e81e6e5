"""Recognizes what a user of Ollama may give as a model, and says what to give instead."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from paceline.errors import FileError, ModelError
from paceline.utils.textfiles import read_text

_MAX_MODELFILE_BYTES = 2**20
_GUIDE = "See docs/migrating.md"
_REMEDY = (
    "give a model of the Hugging Face Hub, such as OWNER/NAME-GGUF:Q4_K_M, or the file that "
    f"`ollama show --modelfile NAME` prints after FROM. {_GUIDE}"
)


@contextmanager
def explaining_ollama_names(name: str) -> Iterator[None]:
    """Surrounds the search of the hub for a name that is no local path."""
    if on_hub := re.fullmatch(r"(?:hf|huggingface)\.co/([\w.-]+/[\w.-]+)(?::latest|(:[\w.-]+))?", name):
        instead = on_hub[1] + (on_hub[2] or ":TYPE, with a type such as Q4_K_M")
        raise ModelError(f"Paceline lacks Ollama's way to name a model of the hub; give {instead}")
    if re.fullmatch(r"(registry\.ollama\.ai/[\w-]+/)?\w[\w.-]+:\w[\w.-]*", name):
        raise ModelError(f"{name!r} is a name in Ollama's library, which Paceline lacks; {_REMEDY}")
    try:
        yield
    except ModelError as error:
        # Without a tag, or with an owner, a name of Ollama's has the form of one of the hub's.
        if re.fullmatch(r"[a-z][a-z\d.-]*(?<!\.gguf)|[\w-]+/[\w.-]+:(latest|[\d.]+[bm](-[\w-]+)?)", name):
            raise ModelError(
                f"{error}. If it is a name in Ollama's library, which Paceline lacks, {_REMEDY}"
            ) from error
        raise


def refuse_modelfile(name: str, path: Path) -> None:
    text = ""
    with suppress(FileError):
        text = read_text(path, _MAX_MODELFILE_BYTES)
    if "modelfile" in path.name.lower() or re.search(r"^FROM[ \t]+\S+[ \t]*$", text, re.MULTILINE):
        raise ModelError(
            f"{name} is a Modelfile of Ollama, which Paceline does not read; give the GGUF file or the folder that its "
            f"FROM names, and its parameters as flags or in each request. {_GUIDE}"
        )


def refuse_ollama_store(folder: Path) -> None:
    if all(os.path.isdir(folder / part) for part in ("blobs", "manifests")):  # noqa: PTH112 (Path's can raise)
        raise ModelError(
            f"{folder} is Ollama's store, whose manifests Paceline does not read; link its models into a folder under "
            f"their names, and give that to --models-dir. {_GUIDE}"
        )
