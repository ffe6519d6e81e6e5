"""The adapter of sentence-transformers, which tokenizes, runs and pools as each model's own files say."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Normalize, Transformer

from paceline.config import EngineOptions
from paceline.encoders.messages import EncoderReady, Input
from paceline.errors import ModelError, OptionError, PacelineError, first_line
from paceline.hosting.room import Neighbours
from paceline.loader.encoders import EncoderKind, encoder_kind
from paceline.loader.source import ENCODER_MODULES, ModelSource
from paceline.loader.weights import WHOLE, shard_names
from paceline.models.registry import FAMILIES
from paceline.utils.resources import available_memory
from paceline.utils.textfiles import read_text

_PICKLE = "pytorch_model.bin"  # which transformers reads with weights_only, so that it can run no code
_MEMORY_MARGIN = 1.25  # for the activations, and the later modules
_NEEDS_CODE = "needs code of its own, which Paceline never runs; choose another model"
_UNCUT = {"text": {"truncation": False, "padding": False, "verbose": False}, "common": {"return_tensors": None}}


class LibraryEncoder:
    """Implements the batcher's `Encoder`."""

    def __init__(self, name: str, options: EngineOptions, neighbours: Neighbours | None = None) -> None:
        source = ModelSource.find(name, options.revision)
        self._kind = cast(EncoderKind, encoder_kind(source))
        self.device = _device(options)
        # Most CPUs are many times slower in 16 bits.
        dtype = options.dtype if self.device == "cuda" else "float32"
        with _as_model_error(name):
            num_bytes = _weight_bytes(source, dtype, quiet=options.quiet)
            if neighbours:
                neighbours.wait_for_room(int(_MEMORY_MARGIN * num_bytes), partial(_free_bytes, self.device))
            self._model = _load(source, self._kind, self.device, dtype)
            self._prompt = self._model.prompts.get(self._model.default_prompt_name)
            self.max_model_len = min(filter(None, [_max_length(self._model), options.max_model_len]))
            self.ready = self._describe(name)

    def count_tokens(self, inputs: Sequence[Input]) -> list[int]:
        features = self._model.preprocess(list(inputs), prompt=self._prompt, processing_kwargs=_UNCUT)
        return [len(ids) for ids in features["input_ids"]]

    @torch.inference_mode()
    def encode(self, inputs: Sequence[Input], max_length: int) -> NDArray[np.float32]:
        model = self._model
        if isinstance(inputs[0], list):
            features = model.tokenizer.pad({"input_ids": inputs}, return_attention_mask=True, return_tensors="pt")
            outputs = model(dict(features.to(self.device)))["sentence_embedding"][:, : model.truncate_dim]
        else:
            outputs = (model.encode if self._kind == "embedding" else model.predict)(
                list(inputs),
                batch_size=len(inputs),
                processing_kwargs={"text": {"max_length": max_length, "truncation": "longest_first"}},
                convert_to_tensor=True,
                show_progress_bar=False,
            )
        return cast(NDArray[np.float32], outputs.float().cpu().numpy().reshape(len(inputs), -1))

    def _describe(self, name: str) -> EncoderReady:
        model, is_embedder = self._model, self._kind == "embedding"
        sample: Input = "a" if is_embedder else ("a", "a")
        num_added_tokens = self.count_tokens([sample])[0] - len(sample) * len(model.tokenizer.tokenize("a"))
        dimensions = self.encode([sample], self.max_model_len).shape[1]  # This is the warm-up too.
        if not is_embedder and dimensions != 1:
            raise ModelError(f"{name} is a classifier with {dimensions} labels; a reranker has one, for its score")
        tokens = model.tokenizer("a", return_special_tokens_mask=True)
        ids, is_special = tokens["input_ids"], tokens["special_tokens_mask"]
        dtype = str(model.dtype).removeprefix("torch.")
        what = f"embeddings of {dimensions:,} dimensions" if is_embedder else "reranking"
        return EncoderReady(
            kind=self._kind,
            description=f"{name}: {what}, up to {self.max_model_len:,} tokens, {dtype} on {self.device}",
            max_model_len=self.max_model_len,
            num_added_tokens=num_added_tokens,
            dimensions=dimensions,
            normalizes=isinstance(model[-1], Normalize),
            vocab_size=min(len(model.tokenizer), model.transformers_model.get_input_embeddings().num_embeddings),
            first_ids=ids[: is_special.index(0)],
            last_ids=ids[len(ids) - is_special[::-1].index(0) :],
        )


def _device(options: EngineOptions) -> str:
    if options.device == "cuda" and not torch.cuda.is_available():
        raise OptionError("torch finds no GPU; use device cpu", "device")
    return "cuda" if options.device != "cpu" and options.backend == "auto" and torch.cuda.is_available() else "cpu"


def _free_bytes(device: str) -> int:
    return torch.cuda.mem_get_info()[0] if device == "cuda" else available_memory()


@contextmanager
def _as_model_error(name: str) -> Iterator[None]:
    try:
        yield
    except (PacelineError, MemoryError):
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise ModelError(f"{name} {_NEEDS_CODE}") from None
        raise ModelError(f"sentence-transformers could not load {name}: {first_line(error)}") from error


def _weight_bytes(source: ModelSource, dtype: str, *, quiet: bool) -> int:
    """Downloads the first module's weights. Those of any later one are small beside them."""
    modules = source.folder / ENCODER_MODULES
    folder = Path(json.loads(read_text(modules))[0]["path"] if modules.exists() else "")
    whole, pickle = str(folder / WHOLE), str(folder / _PICKLE)
    names = [whole] if source.has_file(whole) else shard_names(source) or [pickle if source.has_file(pickle) else whole]
    num_bytes = sum(source.weights_file(name, quiet=quiet).stat().st_size for name in names)
    config = source.read_json("config.json") or {}
    is_widened = dtype == "float32" and (config.get("dtype") or config.get("torch_dtype")) in ("float16", "bfloat16")
    return num_bytes * (2 if is_widened else 1)


def _load(source: ModelSource, kind: EncoderKind, device: str, dtype: str) -> Any:
    model = (SentenceTransformer if kind == "embedding" else CrossEncoder)(
        source.name if source.on_hub else str(source.folder),
        revision=source.folder.name if source.on_hub else None,
        local_files_only=not source.on_hub,
        trust_remote_code=False,
        device=device,
        model_kwargs={"dtype": dtype},
    )
    _check(source.name, model)
    model[0].unpad_inputs = False  # Token counts are read from each input's own row.
    model.tokenizer.truncation_side = "right"
    return model.eval()


def _check(name: str, model: Any) -> None:
    if not isinstance(model[0], Transformer):
        raise ModelError(f"{name} begins with a {type(model[0]).__name__} module; Paceline serves a Transformer")
    # The library would take a client's text that looks like an image's address or path for that, and fetch it.
    if not set(model.modalities) <= {"text", "message"}:
        raise ModelError(f"{name} takes more than text; Paceline serves only models of text")
    # Code that replaces a decoder's makes it attend both ways. Without it, the weights would load and be wrong.
    config = model.transformers_model.config
    if config.model_type in FAMILIES and any(key.startswith("AutoModel") for key in getattr(config, "auto_map", ())):
        raise ModelError(f"{name} {_NEEDS_CODE}")
    # transformers fills a missing tensor with random values, and marks those that it has read.
    parameters = dict(model.transformers_model.named_parameters())
    unread = [key for key, one in parameters.items() if not getattr(one, "_is_hf_initialized", False)]
    if (missing := [key for key in unread if not key.startswith("pooler.")]) and len(unread) < len(parameters):
        raise ModelError(f"{name} has no tensor {missing[0]}; its weights and config.json must belong together")


def _max_length(model: Any) -> int:
    """A tokenizer's limit may be past the table of positions, whose first rows RoBERTa leaves unused."""
    limit: int = model.max_seq_length
    for name, table in model.transformers_model.named_modules():
        if name.endswith("position_embeddings") and isinstance(table, torch.nn.Embedding):
            limit = min(limit, table.num_embeddings - (0 if table.padding_idx is None else table.padding_idx + 1))
    return limit
