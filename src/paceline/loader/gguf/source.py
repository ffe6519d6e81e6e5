"""Opens a GGUF model: one file, all the parts of a split file, or `REPO:TYPE` on the hub."""

import os
import re
import reprlib
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

from paceline.errors import ModelError
from paceline.loader.gguf import hub
from paceline.loader.gguf.header import GgufTensor, has_gguf_magic, read_header
from paceline.loader.gguf.ollama import in_llama_cpp_form
from paceline.loader.gguf.token_types import NORMAL_TOKEN, corrected_types, end_token_ids
from paceline.loader.ollama_names import explaining_ollama_names, refuse_modelfile, refuse_ollama_store
from paceline.loader.source import ModelSource
from paceline.utils.paths import expand_home

_Value = TypeVar("_Value")
_TYPE_NAMES = {int: "whole number", float: "number", str: "string", bool: "boolean"}

# For each key under general.sampling, its name in generation_config.json.
_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


@dataclass(frozen=True, kw_only=True)
class GgufSource:
    """The metadata and the list of tensors of a GGUF model, all of whose files are on this machine."""

    generation_config_name: ClassVar[str] = "the metadata"

    name: str  # as the user gave it
    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]
    path: Path  # of the only file, or of the first part
    listing: hub.Listing | None = None  # of its repository, if it is from the hub

    @property
    def on_hub(self) -> bool:
        return self.listing is not None

    @classmethod
    def open(cls, name: str, path: Path, listing: hub.Listing | None = None) -> Self:
        header = read_header(path)
        source = cls(name=name, metadata=header.metadata, tensors={}, path=path, listing=listing)
        source._check_is_model()
        for tensor in header.tensors + source._tensors_of_later_parts(path):
            if source.tensors.setdefault(tensor.name, tensor) is not tensor:
                raise ModelError(f"{name} is damaged: it has the tensor {tensor.name} twice; download it again")
        if (num_tensors := source.get("split.tensors.count", int)) not in (None, 0, len(source.tensors)):
            raise ModelError(
                f"the parts of {name} hold {len(source.tensors):,} tensors, not {num_tensors:,}; download them again"
            )
        architecture = source.get("general.architecture", str)
        metadata, tensors = in_llama_cpp_form(architecture, source.metadata, source.tensors)
        return replace(source, metadata=metadata, tensors=tensors)

    @property
    def architecture(self) -> str:
        return self.get("general.architecture", str) or ""

    @property
    def holds_only_mtp_layer(self) -> bool:
        names = self.tensors.keys()
        return any(".nextn." in name for name in names) and not any(name.startswith("blk.0.") for name in names)

    @property
    def is_head(self) -> bool:
        return self.architecture in hub.HEAD_ARCHITECTURES or self.holds_only_mtp_layer

    def get(self, key: str, value_type: type[_Value]) -> _Value | None:
        """Returns a value of the metadata, or None if the file lacks the key."""
        value: Any = self.metadata.get(key)
        if value is not None and not _has_type(value, value_type):
            raise ModelError(f"{key} of {self.name} is {reprlib.repr(value)}, not a {_TYPE_NAMES[value_type]}")
        return value  # type: ignore[no-any-return]

    def get_list(self, key: str, item_type: type[_Value]) -> list[_Value]:
        """Returns an array of the metadata, which is empty if the file lacks the key."""
        items = self.metadata.get(key, [])
        if not isinstance(items, list) or (items and not _has_type(items[0], item_type)):
            raise ModelError(f"{key} of {self.name} is not a list of {_TYPE_NAMES[item_type]}s")
        return items

    @cached_property
    def vocabulary(self) -> dict[int, str]:
        """Every token by its id, without those that the converter made up to fill the rows of the embedding."""
        tokens = self.get_list("tokenizer.ggml.tokens", str)
        # llama.cpp numbers them by their ids, and Ollama from zero.
        last = re.fullmatch(r"\[PAD(\d{1,9})\]", tokens[-1]) if tokens else None
        first = len(tokens) - 1 - int(last[1]) if last else 0
        return {i: token for i, token in enumerate(tokens) if token not in (f"[PAD{i}]", f"[PAD{i - first}]")}

    @cached_property
    def token_types(self) -> list[int]:
        tokens = self.get_list("tokenizer.ggml.tokens", str)
        stated = self.get_list("tokenizer.ggml.token_type", int) or [NORMAL_TOKEN] * len(tokens)
        if len(stated) != len(tokens):
            raise ModelError(f"{self.name} is damaged: it has {len(stated):,} types for {len(tokens):,} tokens")
        return corrected_types(tokens, stated)

    def generation_config(self) -> dict[str, Any]:
        """The sampling defaults and the end tokens, as generation_config.json would give them."""
        config = {name: self.metadata.get(f"general.sampling.{key}") for key, name in _SAMPLING_KEYS.items()}
        end_tokens = [self.get(f"tokenizer.ggml.{role}_token_id", int) for role in ("eos", "eot", "eom")]
        end_tokens += self.get_list("tokenizer.ggml.eos_token_ids", int)  # Ollama's converter writes this
        end_tokens += end_token_ids(self.vocabulary, self.token_types)
        suppressed = self.get_list("tokenizer.ggml.suppress_tokens", int)
        return config | {"eos_token_id": end_tokens, "suppress_tokens": suppressed}

    def _check_is_model(self) -> None:
        kind = self.get("general.type", str)
        if kind == "adapter":
            raise ModelError(
                f"{self.name} is a LoRA adapter, not a model; give its base as the model, and it in lora_modules"
            )
        if kind in ("mmproj", "projector") or self.get("general.architecture", str) == "clip":
            raise ModelError(f"{self.name} is a vision projector, not a model; give the language model's GGUF file")
        if kind == "imatrix":
            raise ModelError(f"{self.name} is an importance matrix, not a model; give the model's GGUF file")

    def _tensors_of_later_parts(self, path: Path) -> list[GgufTensor]:
        """Only the first part has the model's metadata. The others are found beside it by their names."""
        num_parts = self.get("split.count", int) or 1
        if num_parts == 1:
            return []
        if index := self.get("split.no", int):
            raise ModelError(f"{self.name} is part {index + 1} of {num_parts}; give the first part")
        stem = path.name.removesuffix(hub.part_suffix(0, num_parts))
        if stem == path.name:
            raise ModelError(
                f"{self.name} is the first of {num_parts} parts, so its name must end in "
                f"{hub.part_suffix(0, num_parts)}, with the other parts beside it"
            )
        tensors = []
        for index in range(1, num_parts):
            part_path = path.with_name(stem + hub.part_suffix(index, num_parts))
            if not part_path.is_file():
                raise ModelError(f"part {index + 1} of {num_parts} of {self.name} is missing; download {part_path}")
            part = read_header(part_path)
            if (part.metadata.get("split.no"), part.metadata.get("split.count")) != (index, num_parts):
                raise ModelError(f"{part_path} is not part {index + 1} of {num_parts}; download it again")
            tensors += part.tensors
        return tensors


class GgufPath(NamedTuple):
    """The arguments of `GgufSource.open`."""

    name: str
    path: Path
    listing: hub.Listing | None = None


def find_source(
    name: str, revision: str | None = None, *, quiet: bool = False, target: str | None = None
) -> ModelSource | GgufSource:
    """Opens whatever a user may name as a model.

    With the name of a `target`, this is its drafter, and `REPO:TYPE` may mean a head's file.
    """
    files = find_files(name, revision, quiet=quiet, target=target)
    return GgufSource.open(*files) if isinstance(files, GgufPath) else files


def find_files(
    name: str, revision: str | None = None, *, quiet: bool = False, target: str | None = None
) -> ModelSource | GgufPath:
    """Finds a model or an adapter. A GGUF file is known by its content, whatever it is called."""
    path = Path(expand_home(name))
    if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
        if not has_gguf_magic(path):
            refuse_modelfile(name, path)
            raise ModelError(
                f"{name} is a file, but not a GGUF file; give one, or the folder that holds config.json and safetensors"
            )
        return GgufPath(name, path)
    if os.path.exists(path):  # noqa: PTH110
        refuse_ollama_store(path)
        return ModelSource.find(name, revision)
    with explaining_ollama_names(name):
        if match := re.fullmatch(r"(\w[\w.-]*/[\w.-]+):([\w./-]+)", name):
            repository, file_type = match.groups()
            return GgufPath(name, *hub.download(repository, file_type, revision, quiet=quiet, target=target))
        if name.endswith(".gguf"):
            raise ModelError(f"there is no file {name}; check the path, or give REPO:TYPE for a file on the hub")
        return ModelSource.find(name, revision)


def _has_type(value: object, value_type: type) -> bool:
    return type(value) is value_type or (value_type is float and type(value) is int)
