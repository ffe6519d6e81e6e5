"""A model's config and tokenizer, which say whether it can run and will fit before any weights are downloaded."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

from paceline.backends.interfaces.operations import ModelOps
from paceline.backends.protocol import Backend
from paceline.errors import ModelError, OptionError
from paceline.kv_cache.groups import KvCacheLayout
from paceline.loader.gguf.config import read_gguf_spec
from paceline.loader.gguf.source import GgufSource
from paceline.loader.gguf.weights import FLOAT_TYPES, GgufWeights
from paceline.loader.lora.adapter import Adapter, find_base, open_adapter
from paceline.loader.lora.base import Base
from paceline.loader.mxfp4 import Mxfp4Weights
from paceline.loader.quantization_config import QuantizationConfig, parse_quantization_config
from paceline.loader.quantized import QuantizedWeights
from paceline.loader.source import ModelSource
from paceline.loader.tokenizer import Tokenizer
from paceline.loader.weights import FALLBACK_FORMAT, SafetensorsWeights, StoredWeights
from paceline.models.config import parse_config
from paceline.models.decoder import Decoder
from paceline.models.draft_head import is_draft_head
from paceline.models.lora import Adapters
from paceline.models.mtp import MtpConfig
from paceline.models.spec import ModelSpec
from paceline.models.weight_loader import TensorReader, WeightFormats, WeightInventory, WeightLoader
from paceline.sharding import UNSHARDED, Shard
from paceline.utils.progress import Reporter

# Engines that quantize KV, or attention itself, by calibration read these.
_ATTENTION_SCALE = re.compile(r"\.(q|k|v|kv|prob)_(scale|zero_point)$")


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    source: ModelSource | GgufSource
    spec: ModelSpec
    tokenizer: Tokenizer
    quantization_config: QuantizationConfig | None
    formats: WeightFormats  # with a `quantization_config`, only an estimate until the weights are fetched
    kv_format: str
    shard: Shard
    adapter: Adapter | None = None  # if the user named that, and `source` is its base
    lora_modules: Mapping[str, Adapter] = field(default_factory=dict)  # those that a request may choose in its place

    @classmethod
    def open(
        cls,
        source: ModelSource | GgufSource,
        *,
        quantization: str,
        dtype: str,
        kv_cache_dtype: str,
        tokenizer: Tokenizer | None = None,
        overrides: Mapping[str, Any] | None = None,
        kv_follows_weights: bool = False,
        shard: Shard = UNSHARDED,
        max_model_len: int | None = None,
        lora_modules: Mapping[str, str] | None = None,
        quiet: bool = False,
    ) -> Self:
        """A `tokenizer` takes the place of the model's, and its chat template the place of any adapter's."""
        own_adapter = source if isinstance(source, ModelSource) and source.has_adapter else None
        source = find_base(own_adapter, quiet=quiet) if own_adapter else source
        spec = read_spec(source, overrides).for_context(max_model_len)
        if shard.size > (max_size := spec.max_tensor_parallel_size):
            raise OptionError(
                f"tensor_parallel_size must be at most {max_size} for {source.name}, not {shard.size}",
                "tensor_parallel_size",
            )
        requested_format = dtype if quantization == "none" else quantization
        formats = WeightFormats(spec.dtype if requested_format == "auto" else requested_format)
        quantization_config = None
        if isinstance(source, GgufSource):
            weights = GgufWeights(source, spec, _tensor_shapes(spec) | _mtp_shapes(spec))
            formats = stored_formats(
                formats.default, weights, weights.float_formats() if requested_format == "auto" else {}
            )
        else:
            config_json = {**(source.read_json("config.json") or {}), **(overrides or {})}
            if quantization_config := parse_quantization_config(source.name, config_json):
                in_layers = (name for name in _tensor_shapes(spec) if name.startswith(spec.names.layers))
                names = (name.removesuffix(".weight") for name in in_layers)
                formats = replace(formats, by_tensor=quantization_config.smallest_formats(names))
        dtype = spec.dtype if dtype == "auto" else dtype
        if kv_cache_dtype == "auto":
            # Quantized weights bring larger errors of their own, so there the KV's bytes would buy nothing.
            has_float_weights = quantization == "none" and not _has_quantized_files(source, quantization_config)
            needs_float32 = dtype == "float32" or (spec.magnifies_kv_rounding and has_float_weights)
            kv_cache_dtype = dtype if kv_follows_weights else "float32" if needs_float32 else "float16"
        base_tokenizer = tokenizer or Tokenizer(source)
        base = Base(
            source.name, spec, source.get("general.architecture", str) if isinstance(source, GgufSource) else None
        )
        opened = partial(open_adapter, base=base, tokenizer=base_tokenizer, takes_template=not tokenizer, quiet=quiet)
        adapter = opened(own_adapter) if own_adapter else None
        return cls(
            source=source,
            spec=spec,
            tokenizer=adapter.tokenizer if adapter else base_tokenizer,
            quantization_config=quantization_config,
            formats=formats,
            kv_format=kv_cache_dtype,
            shard=shard,
            adapter=adapter,
            lora_modules={name: opened(path) for name, path in (lora_modules or {}).items()},
        )

    @property
    def name(self) -> str:
        """As the user gave it."""
        return (self.adapter or self.source).name

    @property
    def adapters(self) -> list[Adapter]:
        return [*filter(None, [self.adapter]), *self.lora_modules.values()]

    @property
    def vocabulary(self) -> Mapping[int, str]:
        """The token that the model means by each id."""
        if isinstance(self.source, GgufSource) and self.source.vocabulary:
            return self.source.vocabulary
        return self.tokenizer.vocabulary

    @cached_property
    def inventory(self) -> WeightInventory:
        """The weights that this rank will hold."""
        return list_weights(self.spec, self.formats, self.shard)

    @cached_property
    def kv_layout(self) -> KvCacheLayout:
        return self.spec.kv_layout(self.kv_format, self.shard)

    @property
    def is_quantized(self) -> bool:
        """Whether the files have quantized weights."""
        return _has_quantized_files(self.source, self.quantization_config)

    def weight_bytes(self, backend: ModelOps) -> int:
        """Each rank is charged all of an adapter's file. It keeps one of A and B whole, and a part of the other."""
        return self.inventory.num_bytes(backend) + sum(adapter.num_bytes for adapter in self.adapters)

    def fetch(self, reporter: Reporter, *, keeps_fp8: bool = False) -> tuple[Self, StoredWeights]:
        """Downloads the weights, and checks that their names and shapes are the ones that the config asks for.

        The checkpoint is returned with them, because the tensors decide whether its embeddings are really tied.
        """
        if isinstance(self.source, GgufSource):
            return self, GgufWeights(self.source, self.spec, _tensor_shapes(self.spec) | _mtp_shapes(self.spec))
        files = SafetensorsWeights(self.source, quiet=reporter.quiet, stacking=self.spec.names.expert_stacking)
        weights: StoredWeights = files
        formats = self.formats
        if self.quantization_config:
            if self.quantization_config.method == "mxfp4":
                weights = Mxfp4Weights(self.source.name, files)
            else:
                with_lm_head = _tensor_shapes(replace(self.spec, tied_embeddings=False)) | _mtp_shapes(self.spec)
                weights = QuantizedWeights(self.source.name, files, self.quantization_config, with_lm_head, keeps_fp8)
            formats = stored_formats(formats.default, weights, {})
        spec = _resolve_tied_embeddings(self.spec, weights)
        if spec.tied_embeddings != self.spec.tied_embeddings:
            reporter.notice(f"{self.source.name} has an LM head of its own, so tie_word_embeddings is ignored.")
        needed = _tensor_shapes(spec)
        for name, shape in needed.items():
            weights.check_shape(name, shape)
        for name in sorted(weights.shapes.keys() - needed.keys()):
            if _would_change_result(name, spec, weights):
                raise ModelError(
                    f"{self.source.name} has the tensor {name}, which its config has no place for; "
                    "its weights and config.json must belong together"
                )
        return replace(self, spec=spec, formats=formats), weights

    def load(self, weights: TensorReader, backend: Backend, reporter: Reporter) -> Decoder:
        quantized = weights.quantized.values() if isinstance(weights, StoredWeights) else ()
        if kinds := sorted({matrix.kind for matrix in quantized if matrix.format == FALLBACK_FORMAT}):
            reporter.notice(
                f"The {', '.join(kinds)} weights of {self.source.name} are converted to int8, "
                "so they are rounded again and take a byte each."
            )
        if isinstance(weights, StoredWeights):
            for adapter in self.adapters:
                adapter.check_copies(weights, self.spec)
        backend.prepare_linears(self.inventory.shapes())
        with reporter.task(f"Loading {self.source.name}", self.inventory.num_bytes(backend)) as advance:
            loader = WeightLoader(
                backend=backend, tensors=weights, formats=self.formats, shard=self.shard, on_packed=advance
            )
            decoder = Decoder(self.spec, loader)
            if self.adapters:
                decoder.adapters = Adapters(loader, [self.adapter, *self.lora_modules.values()])
            return decoder


def is_head(source: ModelSource | GgufSource) -> bool:
    return source.is_head if isinstance(source, GgufSource) else is_draft_head(source.read_json("config.json") or {})


def read_spec(source: ModelSource | GgufSource, overrides: Mapping[str, Any] | None = None) -> ModelSpec:
    if is_head(source):
        raise ModelError(f"{source.name} is a draft head, not a model; name its model, and give the head as the draft")
    if isinstance(source, GgufSource):
        return read_gguf_spec(source, overrides)
    config_json = source.read_json("config.json")
    if config_json is None:
        gguf = f"{source.name}:TYPE, such as :Q4_K_M" if source.on_hub else "the file itself"
        raise ModelError(
            f"{source.name} has no config.json; give a Hugging Face model's name or folder, or for GGUF {gguf}"
        )
    return parse_config(source.name, config_json, overrides)


def list_weights(spec: ModelSpec, formats: WeightFormats, shard: Shard = UNSHARDED) -> WeightInventory:
    inventory = WeightInventory(formats, shard)
    Decoder(spec, inventory)
    return inventory


def _has_quantized_files(source: ModelSource | GgufSource, config: QuantizationConfig | None) -> bool:
    if isinstance(source, GgufSource):
        return any(tensor.ggml_type not in FLOAT_TYPES for tensor in source.tensors.values())
    return config is not None


def _tensor_shapes(spec: ModelSpec) -> dict[str, list[int]]:
    return list_weights(spec, WeightFormats(spec.dtype)).tensor_shapes()


def _mtp_shapes(spec: ModelSpec) -> dict[str, list[int]]:
    return MtpConfig.of(spec).shapes if spec.mtp_layer else {}


def stored_formats(default: str, weights: StoredWeights, float_formats: Mapping[str, str]) -> WeightFormats:
    """A quantized matrix keeps its codes, whatever the options say. Others take `float_formats`, or the default."""
    by_tensor = {name.removesuffix(".weight"): weight_format for name, weight_format in float_formats.items()}
    column_orders = {}
    for name, matrix in weights.quantized.items():
        by_tensor[name.removesuffix(".weight")] = matrix.format
        if matrix.column_order is not None:
            column_orders[name.removesuffix(".weight")] = matrix.column_order
    return WeightFormats(default, by_tensor, column_orders)


def _resolve_tied_embeddings(spec: ModelSpec, weights: StoredWeights) -> ModelSpec:
    """Follows transformers: two stored matrices that differ are not tied, and either one alone serves as both."""
    embedding, lm_head = f"{spec.names.embedding}.weight", f"{spec.names.lm_head}.weight"
    if not spec.tied_embeddings or lm_head not in weights.shapes:
        return spec
    if embedding not in weights.shapes:
        return replace(spec, names=replace(spec.names, embedding=spec.names.lm_head))
    return replace(spec, tied_embeddings=weights.are_equal(embedding, lm_head, spec.vocab_size, spec.hidden_size))


def _would_change_result(name: str, spec: ModelSpec, weights: StoredWeights) -> bool:
    """Judges a stored tensor that the config does not ask for.

    One inside the decoder means that the config describes another model: one with fewer layers, say, or no biases.
    One outside it, such as a reward head, plays no part in the logits.
    """
    names = spec.names
    in_decoder = name.startswith((names.layers, f"{names.embedding}.", f"{names.final_norm}.", f"{names.lm_head}."))
    is_tied_copy = name == f"{names.lm_head}.weight"
    is_rope_buffer = ".rotary_emb." in name  # older versions of transformers saved these
    is_attention_scale = bool(_ATTENTION_SCALE.search(name))
    # Layers that share KV are often published with projections of their own, which nothing uses.
    kv_parts = names.key, names.value, names.key_norm
    is_unused_kv = name.startswith(
        tuple(f"{names.layer_prefix(i)}{part}." for i in spec.shared_kv_layers for part in kv_parts)
    )
    if not in_decoder or is_unused_kv or is_tied_copy or is_rope_buffer or is_attention_scale:
        return False
    is_zero_bias = name.endswith(".bias") and len(weights.shapes[name]) == 1 and not weights.whole(name).any()
    return not is_zero_bias
