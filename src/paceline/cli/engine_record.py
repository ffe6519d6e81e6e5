"""What a batch's answers depend on besides their requests. It is found without loading the model."""

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from paceline.config import EngineOptions
from paceline.errors import FileError, ModelError
from paceline.loader.source import ModelSource
from paceline.utils.paths import expand_home
from paceline.utils.textfiles import read_text

# The other options change an answer by no more than rounding, or decide only whether a line has room to run.
_OPTIONS = ("quantization", "dtype", "kv_cache_dtype", "revision", "tokenizer", "allow_control_tokens", "hf_overrides")
_PARTIAL_OPTIONS = (
    *("verify", "kv_budget", "kv_sink", "kv_window", "kv_score", "kv_reduction", "kv_lookahead"),
    *("refresh", "refresh_interval"),
)
_MODEL_FILES = ("*config.json", "tokenizer.*", "chat_template.*", "*.safetensors", "*.gguf", "adapter_model.bin")
# Weights are too large to read at each start. Other weights differ nearly everywhere, so samples tell them apart.
_NUM_SAMPLES = 256
_SAMPLE_BYTES = 2**14


def engine_record(model: str, options: EngineOptions) -> dict[str, Any]:
    """Returns a JSON object. It is stored, so it leaves out defaults: a later release may add options."""
    names = [*_OPTIONS, *(_PARTIAL_OPTIONS if options.verify == "partial" else ())]
    record = {name: getattr(options, name) for name in names if getattr(options, name) != getattr(EngineOptions, name)}
    if options.load_format == "dummy":
        record["load_format"] = "dummy"
    if template := options.chat_template:
        is_pipe = Path(template).is_fifo()  # which only the engine may read, since it can be read once
        record["chat_template"] = template if is_pipe else _digest([read_text(Path(template)).encode()])
    for name, source in ("model", model), ("tokenizer", options.tokenizer):
        if source and (digest := _local_digest(source)):
            record[name] = digest
    if (base := _base_of(model)) and (digest := _local_digest(base)):
        record["model"] += digest
    if options.lora_modules:
        record["lora_modules"] = {name: _local_digest(path) or path for name, path in options.lora_modules.items()}
    return dict(json.loads(json.dumps(record)))


def _local_digest(source: str) -> str | None:
    """Returns None for a name on the hub."""
    if not os.path.exists(path := Path(expand_home(source))):  # noqa: PTH110 (Path's raises on a long name)
        return None
    return _digest(sample for file in _model_files(path) for sample in _samples(file))


def _base_of(model: str) -> str | None:
    """Returns the base that an adapter's folder names. Loading the model reports whatever is wrong with it."""
    with suppress(ModelError, OSError):
        return ModelSource(model, Path(expand_home(model))).adapter_base
    return None


def _model_files(path: Path) -> list[Path]:
    files = sorted({file for pattern in _MODEL_FILES for file in path.glob(pattern)}) if path.is_dir() else [path]
    return [file for file in files if file.is_file()]


def _samples(path: Path) -> Iterable[bytes]:
    """The samples of a small file are all of it."""
    try:
        size = path.stat().st_size
        yield str(size).encode()
        with path.open("rb") as file:
            for offset in range(0, size, max(size // _NUM_SAMPLES, _SAMPLE_BYTES)):
                file.seek(offset)
                yield file.read(_SAMPLE_BYTES)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from error


def _digest(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:16]
