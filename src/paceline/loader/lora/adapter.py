"""Opens whatever a user may name as an adapter, and finds the base of one that is named as a model."""

import hashlib
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import huggingface_hub
import torch

from paceline.backends.lora import LoraPart
from paceline.errors import ModelError
from paceline.loader.gguf.source import GgufPath, GgufSource, find_files, find_source
from paceline.loader.lora.base import Base, Pairs, unsupported
from paceline.loader.lora.gguf_weights import read_gguf_weights
from paceline.loader.lora.peft_config import PeftConfig
from paceline.loader.lora.peft_weights import BaseCopy, read_peft_weights
from paceline.loader.lora.tokenizer import adapters_tokenizer
from paceline.loader.quantization_config import parse_quantization_config
from paceline.loader.source import ModelSource
from paceline.loader.tokenizer import Tokenizer
from paceline.loader.weights import StoredWeights
from paceline.models.lora import EMBEDDING
from paceline.models.spec import ModelSpec

_MODEL_FILES = "model.safetensors", "model.safetensors.index.json"
# Models of the same shapes often differ by one of these words alone. Instruct is "it" in Gemma's names.
_TUNING_WORDS = {"base", "pt", "instruct", "it", "chat", "thinking", "reasoning", "sft", "dpo", "distill", "coder"}


@dataclass(frozen=True, kw_only=True)
class Adapter:
    """A `LoraReader` that is known to fit its base, and to be whole."""

    name: str  # of its files, as the user gave it
    pairs: Pairs
    digest: bytes  # of all that it does to the base, however its files hold that
    num_bytes: int
    tokenizer: Tokenizer
    base_model: str | None = None
    # A GGUF file has none of the rest.
    source: ModelSource | None = None
    end_tokens: Sequence[int] = ()
    copies: Sequence[BaseCopy] = ()

    def parts(self, matrix: str) -> list[LoraPart]:
        return [LoraPart(pair.first_output, *pair.read(), pair.scale) for pair in self.pairs.get(matrix, ())]

    def check_copies(self, base: StoredWeights, spec: ModelSpec) -> None:
        for copy in self.copies:
            matrix = spec.names.embedding if spec.tied_embeddings or copy.matrix == EMBEDDING else copy.matrix
            if not copy.equals(base, matrix, spec.vocab_size, is_quantized=f"{matrix}.weight" in base.quantized):
                reason = "as added tokens, modules_to_save or another base give"
                raise unsupported(self.name, f"weights of its own for {copy.matrix} ({reason})")

    def names_other_base(self, name: str) -> bool:
        """Copies of a model keep its name within theirs, as NAME-bnb-4bit and NAME-Q4_K_M.gguf do."""
        words = [re.split(r"[\W_]+", Path(one).name.lower()) for one in (self.base_model or name, name)]
        own, given = map("".join, words)
        return (own not in given and given not in own) or bool((set(words[0]) ^ set(words[1])) & _TUNING_WORDS)


def open_adapter(
    found: str | ModelSource, base: Base, tokenizer: Tokenizer, *, takes_template: bool, quiet: bool
) -> Adapter:
    """Reads every tensor, so that a damaged adapter is refused before its base is loaded."""
    files = find_files(found, quiet=quiet) if isinstance(found, str) else found
    if isinstance(files, GgufPath):
        pairs, base_model = read_gguf_weights(files.name, files.path, base)
        if base_model:
            _check_named_base(files.name, base_model, base)
        return replace(_new_adapter(files.name, pairs, tokenizer), base_model=base_model)
    config = PeftConfig.read(files)
    pairs, copies = read_peft_weights(files, config, base, quiet=quiet)
    if config.base_model and config.base_model != base.name:
        _check_named_base(files.name, config.base_model, base)
    own_tokenizer, end_tokens = adapters_tokenizer(files, tokenizer, takes_template=takes_template)
    adapter = _new_adapter(files.name, pairs, own_tokenizer)
    return replace(adapter, source=files, base_model=config.base_model, end_tokens=end_tokens, copies=copies)


def find_base(source: ModelSource, *, quiet: bool) -> ModelSource | GgufSource:
    """As in transformers, an adapter that lies beside a model's files is for that model, except on the hub.

    There, such files are most often the result of merging it.
    """
    config = PeftConfig.read(source)
    may_hold_base = not source.on_hub or config.base_model == source.name
    if may_hold_base and (source.folder / "config.json").exists() and any(map(source.has_file, _MODEL_FILES)):
        return source
    remedy = "give its base as the model, and the adapter in lora_modules"
    if not config.base_model:
        raise ModelError(f"the adapter {source.name} has no base_model_name_or_path; {remedy}")
    try:
        base = find_source(config.base_model, config.revision, quiet=quiet)
        if isinstance(base, ModelSource):  # QLoRA's base is often a copy in a format of bitsandbytes.
            parse_quantization_config(base.name, base.read_json("config.json") or {})
    except ModelError as error:
        raise ModelError(
            f"the base_model_name_or_path of {source.name} cannot be used: {error}. Or {remedy}"
        ) from error
    if isinstance(base, ModelSource) and base.has_adapter:
        raise unsupported(source.name, f"an adapter as its base_model_name_or_path ({base.name})")
    return base


def _new_adapter(name: str, pairs: Pairs, tokenizer: Tokenizer) -> Adapter:
    if not pairs:
        raise ModelError(f"{name} updates no matrix of a text model; give a LoRA adapter that does")
    digest, num_bytes = hashlib.sha256(), 0
    for matrix in sorted(pairs):
        for pair in pairs[matrix]:
            for factor in pair.read():
                digest.update(repr((matrix, pair.first_output, pair.scale, factor.shape, factor.dtype)).encode())
                digest.update(factor.contiguous().view(torch.uint8).numpy().data)
                num_bytes += factor.nbytes
    return Adapter(name=name, pairs=pairs, digest=digest.digest(), num_bytes=num_bytes, tokenizer=tokenizer)


def _check_named_base(adapter: str, name: str, base: Base) -> None:
    """Mistral 7B and Llama 3 8B, for two, have layers of the same shapes. Nothing is downloaded to tell them apart."""
    config = {}
    with suppress(ModelError, ValueError, OSError):  # The name may be of a folder on the machine that trained it.
        if os.path.isdir(name):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
            config = ModelSource(name, Path(name)).read_json("config.json") or {}
        elif isinstance(path := huggingface_hub.try_to_load_from_cache(name, "config.json"), str):
            config = ModelSource(name, Path(path).parent).read_json("config.json") or {}
    own: dict[str, object] = {"vocab_size": base.spec.vocab_size, "num_hidden_layers": len(base.spec.layers)}
    if not (base.gguf_architecture or "text_config" in config):  # GGUF has one name for several families.
        own["model_type"] = base.spec.model_type
    if isinstance(vocab_size := config.get("vocab_size"), int) and base.has_vocab_size(vocab_size):
        del own["vocab_size"]
    for key, value in own.items():
        if config.get(key, value) != value:
            raise base.mismatch(adapter, f"it is for {name}, whose {key} is {config[key]} and not {value}")
