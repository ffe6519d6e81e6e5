"""Where a model's files are: a local folder, or a repository on the Hugging Face hub."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import tqdm

from paceline.errors import FileError, ModelError, first_line
from paceline.utils.paths import expand_home
from paceline.utils.textfiles import read_text

ADAPTER_CONFIG = "adapter_config.json"
ENCODER_MODULES = "modules.json"
ENCODER_CONFIG = "config_sentence_transformers.json"
# Everything that the config and the tokenizer read from a folder. Weights are downloaded later, as they are needed.
_METADATA_PATTERNS = [
    "config.json",
    ADAPTER_CONFIG,
    ENCODER_MODULES,
    ENCODER_CONFIG,
    "generation_config.json",
    "*.index.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
]


class MissingFileError(ModelError):
    """A file of weights is absent from the model's folder or repository."""

    def __init__(self, model: str, filename: str | None) -> None:
        kind = "" if str(filename).endswith(".gguf") else ", as safetensors"
        super().__init__(f"{model} has no {filename}; Paceline needs all the weights{kind}")


class HiddenProgressBar(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "disable": True})  # type: ignore[no-untyped-call]


@dataclass(frozen=True)
class ModelSource:
    """Gives access to a model's files. A hub model's weights are downloaded only when `weights_file` asks for them."""

    generation_config_name: ClassVar[str] = "generation_config.json"  # for error messages

    name: str  # as the user gave it
    folder: Path
    on_hub: bool = False
    allows_pickle: bool = True  # which only a head that the user has named may be

    @classmethod
    def find(cls, name: str, revision: str | None = None) -> Self:
        """Opens the folder `name`. If there is none, downloads the config and tokenizer of that hub repository."""
        path = Path(expand_home(name))
        if name and os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
            return cls(name, path)
        if os.path.exists(path) and name:  # noqa: PTH110
            raise ModelError(f"{name} is a file; give the folder that holds config.json and safetensors weights")
        with hub_errors(name):
            # The config's download names the commit, as in transformers. A caching mirror's API can name an older
            # one, of which the mirror has no files. A missing config is reported when it is read.
            for filename in "config.json", ADAPTER_CONFIG:
                with suppress(errors.EntryNotFoundError):
                    config = huggingface_hub.hf_hub_download(
                        name, filename, revision=revision, tqdm_class=HiddenProgressBar
                    )
                    revision = Path(config).parent.name
                    break
            folder = huggingface_hub.snapshot_download(
                name, revision=revision, allow_patterns=_METADATA_PATTERNS, tqdm_class=HiddenProgressBar
            )
        return cls(name, Path(folder), on_hub=True)

    def read_json(self, filename: str) -> dict[str, Any] | None:
        """Returns the object in one of the model's JSON files, or None if the model has no such file."""
        if not (self.folder / filename).exists():
            return None
        try:
            value = json.loads(read_text(self.folder / filename), object_hook=_with_special_floats)
        except (ValueError, RecursionError, FileError) as error:
            raise ModelError(
                f"{filename} of {self.name} is damaged ({error}); repair it or download it again"
            ) from error
        if not isinstance(value, dict):
            raise ModelError(f"{filename} of {self.name} is not a JSON object; repair it or download it again")
        return value

    @property
    def has_adapter(self) -> bool:
        """transformers applies an adapter that lies beside a model, so the weights alone are another model."""
        return os.path.lexists(self.folder / ADAPTER_CONFIG)

    @property
    def adapter_base(self) -> str | None:
        """The model that an adapter says it was trained on."""
        base = (self.read_json(ADAPTER_CONFIG) or {}).get("base_model_name_or_path")
        if not isinstance(base, str | None):
            raise ModelError(f"{ADAPTER_CONFIG} of {self.name} is not valid: base_model_name_or_path must be text")
        return base

    def generation_config(self) -> dict[str, Any]:
        """Returns generation_config.json. If that names no end tokens, those of config.json are filled in."""
        config = self.read_json("generation_config.json") or {}
        model_config = self.read_json("config.json") or {}
        if "eos_token_id" not in model_config and isinstance(model_config.get("text_config"), dict):
            model_config = model_config["text_config"]
        return {"eos_token_id": model_config.get("eos_token_id")} | config

    def has_file(self, filename: str) -> bool:
        """Downloads nothing. Where the hub cannot be reached, only a file in the cache counts."""
        if (self.folder / filename).exists():
            return True
        if self.on_hub:
            with suppress(ModelError), hub_errors(self.name, filename):
                return huggingface_hub.file_exists(self.name, filename, revision=self.folder.name)
        return False

    def weights_file(self, filename: str, *, quiet: bool = False) -> Path:
        """Returns the local path of a file of weights, which is downloaded first if need be."""
        path = self.folder / filename
        if self.on_hub and not path.exists():
            with hub_errors(self.name, filename):
                # The folder is named after its commit, so the weights belong to the config that was read.
                bar = HiddenProgressBar if quiet else None
                huggingface_hub.hf_hub_download(self.name, filename, revision=self.folder.name, tqdm_class=bar)
        if not path.is_file():
            raise MissingFileError(self.name, filename)
        return path


@contextmanager
def hub_errors(name: str, filename: str | None = None) -> Iterator[None]:
    """Turns the hub client's exceptions into errors that tell the user what to do."""
    try:
        yield
    except errors.GatedRepoError as error:
        raise ModelError(f"{name} is gated; accept its terms on huggingface.co and run `hf auth login`") from error
    except errors.RevisionNotFoundError as error:
        raise ModelError(f"{name} has no such revision; check the branch, tag or commit") from error
    except errors.RemoteEntryNotFoundError as error:
        raise MissingFileError(name, filename) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise ModelError(
            f"{name!r} is neither a folder nor a model on the hub; check the name, or run `hf auth login`"
        ) from error
    except Exception as error:  # the hub's HTTP client changes between its releases, and so do the errors
        cause = first_line(error.__cause__ or error)
        raise ModelError(
            f"{name!r} is not a folder and could not be downloaded ({cause}); check the name, the network and the disk"
        ) from error


def _with_special_floats(value: dict[str, Any]) -> object:
    """JSON has no infinity, so transformers writes one as an object."""
    return float(str(value["__float__"])) if value.keys() == {"__float__"} else value
