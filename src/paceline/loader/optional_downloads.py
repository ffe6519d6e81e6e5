"""Fetches files that the user has not asked for: from the cache if they are there, and never with a long wait."""

import os
from dataclasses import replace
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from paceline.errors import ModelError
from paceline.loader.source import HiddenProgressBar, ModelSource, hub_errors
from paceline.loader.weights import WHOLE, shard_names


class OfflineError(ModelError):
    """The files are not in the cache, and the hub cannot be reached."""


class OptionalDownloads:
    """The hub's client retries for half a minute where there is no network. This asks once in all."""

    def __init__(self) -> None:
        self._is_offline = huggingface_hub.constants.HF_HUB_OFFLINE

    def find(self, name: str, *, has_tokenizer: bool) -> tuple[ModelSource, int]:
        """Returns a model that has safetensors, and how many bytes of those are yet to be downloaded."""
        source = self._source(name, has_tokenizer)
        missing = _missing_weights(source) if source.on_hub else []
        num_bytes = sum(self._size(name, filename, source.folder.name) for filename in missing)
        return replace(source, allows_pickle=False), num_bytes

    def file(self, source: ModelSource, filename: str) -> Path:
        """Returns the path of one of a model's small files."""
        if source.on_hub and not (source.folder / filename).exists():
            self._size(source.name, filename, source.folder.name)
            with hub_errors(source.name, filename):
                huggingface_hub.hf_hub_download(
                    source.name, filename, revision=source.folder.name, tqdm_class=HiddenProgressBar
                )
        return source.folder / filename

    def _source(self, name: str, has_tokenizer: bool) -> ModelSource:
        if os.path.isdir(name):  # noqa: PTH112 (as in ModelSource.find)
            return ModelSource.find(name)
        if isinstance(config := huggingface_hub.try_to_load_from_cache(name, "config.json"), str):
            source = ModelSource(name, Path(config).parent, on_hub=True)
            if not _missing_weights(source) and (not has_tokenizer or (source.folder / "tokenizer.json").exists()):
                return source
        self._size(name, "config.json")
        return ModelSource.find(name)

    def _size(self, name: str, filename: str, revision: str | None = None) -> int:
        if not self._is_offline:
            with hub_errors(name, filename):
                url = huggingface_hub.hf_hub_url(name, filename, revision=revision)
                try:
                    return huggingface_hub.get_hf_file_metadata(url).size or 0
                except errors.HfHubHTTPError:
                    raise
                except Exception:  # any of the HTTP client's errors, which change between its releases
                    self._is_offline = True
        raise OfflineError("the hub cannot be reached, and the cache has no copy")


def _missing_weights(source: ModelSource) -> list[str]:
    filenames = [WHOLE] if (source.folder / WHOLE).exists() else shard_names(source) or [WHOLE]
    return [filename for filename in filenames if not (source.folder / filename).exists()]
