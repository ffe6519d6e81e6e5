"""Finds the target and the drafter that the options name, and checks them against each other and the options."""

from dataclasses import dataclass, replace
from pathlib import Path

from paceline.backends.protocol import Backend
from paceline.config import EngineOptions
from paceline.errors import ModelError, OptionError
from paceline.kv_cache.groups import KvCacheLayout
from paceline.loader.chat_template import check_chat_template, read_chat_template
from paceline.loader.checkpoint import Checkpoint, is_head
from paceline.loader.encoders import refuse_encoder
from paceline.loader.gguf.source import GgufSource, find_source
from paceline.loader.gguf.tokenizer import check_fits
from paceline.loader.head_checkpoint import HeadCheckpoint, HeadFiles, MtpCheckpoint
from paceline.loader.source import ADAPTER_CONFIG, ModelSource
from paceline.loader.tokenizer import Tokenizer
from paceline.loader.weights import stored_names
from paceline.models.mtp import MTP_PREFIX
from paceline.sharding import UNSHARDED, Shard
from paceline.utils.progress import Reporter


@dataclass(frozen=True, kw_only=True)
class Checkpoints:
    """The models that one process will load."""

    target: Checkpoint
    drafter: Checkpoint | HeadCheckpoint | None  # That of `auto` is chosen later, once the target is loaded.
    max_model_len: int


def find_checkpoints(model: str, options: EngineOptions, backend: Backend, rank: int = 0) -> Checkpoints:
    """Downloads the target's safetensors only if they have no index, and may hold an MTP layer."""
    for name in "quantization", "draft_quantization", "kv_cache_dtype":
        if getattr(options, name) == "fp8" and not backend.traits.has_fp8:
            raise OptionError(f"{name} fp8 needs a GPU of the Ada or Hopper generation or later; use int8", name)
    shard = Shard(rank, options.tensor_parallel_size)
    target = open_target(model, options, shard, kv_follows_weights=backend.traits.kv_follows_weights)
    for notice in target.spec.notices:
        Reporter(options.quiet).notice(notice)
    if target.adapter and target.adapter.source is target.source:
        notice = f"applies its adapter to the model beside it. If that is merged already, remove {ADAPTER_CONFIG}."
        Reporter(options.quiet).notice(f"{target.name} {notice}")
    for adapter in target.lora_modules.values():
        if adapter.names_other_base(target.source.name):
            notice = f"has the shapes of {target.source.name}, but says that it was trained on {adapter.base_model}."
            Reporter(options.quiet).notice(f"{adapter.name} {notice}")
    if target.is_quantized and options.quantization != "none":
        notice = f"is already quantized, so {options.quantization} applies only to the matrices that are not."
        Reporter(options.quiet).notice(f"{target.source.name} {notice}")
    check_long_context_options(target.source.name, target.kv_layout, options, options.verify)
    max_model_len = _max_model_len(target, options)
    drafter = _named_drafter(target, options, backend) if options.draft_tokens != 0 else None
    return Checkpoints(target=target, drafter=drafter, max_model_len=max_model_len)


def open_target(
    model: str, options: EngineOptions, shard: Shard = UNSHARDED, *, kv_follows_weights: bool = False
) -> Checkpoint:
    source = find_source(model, options.revision, quiet=options.quiet)
    refuse_encoder(source)
    if isinstance(source, GgufSource) and options.load_format == "safetensors":
        raise OptionError(f"{model} is a GGUF model, not safetensors; leave out load_format", "load_format")
    tokenizer = None
    if options.tokenizer:
        tokenizer = Tokenizer(find_source(options.tokenizer, quiet=options.quiet))
        if isinstance(source, GgufSource):
            check_fits(source, options.tokenizer, tokenizer.vocabulary)
    target = Checkpoint.open(
        source,
        tokenizer=tokenizer,
        quantization=options.quantization,
        dtype=options.dtype,
        kv_cache_dtype=options.kv_cache_dtype,
        overrides=options.hf_overrides,
        kv_follows_weights=kv_follows_weights,
        shard=shard,
        max_model_len=options.max_model_len,
        lora_modules=options.lora_modules,
        quiet=options.quiet,
    )
    template = read_chat_template(Path(options.chat_template)) if options.chat_template else None
    for one in {target.tokenizer, *(adapter.tokenizer for adapter in target.adapters)}:
        one.configure_chat(template, allows_control_tokens=options.allow_control_tokens)
    if options.chat_template:
        check_chat_template(target.tokenizer, Path(options.chat_template))
    return target


def have_same_tokens(draft_model: Checkpoint, target: Checkpoint) -> bool:
    """Whether the draft model can take the target's token ids. The names of added tokens make no difference."""
    tokens, added = draft_model.vocabulary, target.tokenizer.added_token_ids
    return all(id_ in added or tokens.get(id_, token) == token for id_, token in target.vocabulary.items())


def check_long_context_options(name: str, kv_layout: KvCacheLayout, options: EngineOptions, verify: str) -> None:
    if options.kv_offload and not kv_layout.is_uniform:
        raise OptionError(
            f"kv_offload needs the same full attention in every layer, which {name} does not have; leave it out",
            "kv_offload",
        )
    if verify != "full" and len(kv_layout.full_groups) != 1:
        raise OptionError(
            f"{verify} verification needs layers with full attention, all of one shape, which {name} does not have; "
            "leave out verify",
            "verify",
        )


def _max_model_len(target: Checkpoint, options: EngineOptions) -> int:
    limit = target.spec.max_model_len
    if (options.max_model_len or limit) > limit:
        remedy = " ".join(target.spec.notices)
        remedy = remedy or "lower it, or stretch the model with a YaRN rope_scaling in hf_overrides"
        raise OptionError(
            f"max_model_len {options.max_model_len:,} is past the model's limit of {limit:,}; {remedy}", "max_model_len"
        )
    return options.max_model_len or limit


def _named_drafter(target: Checkpoint, options: EngineOptions, backend: Backend) -> Checkpoint | HeadCheckpoint | None:
    if options.draft_model:
        source = find_source(options.draft_model, quiet=options.quiet, target=target.source.name)
        return open_drafter(source, target, options, backend)
    if "mtp" not in options.draft:
        return None
    if not has_mtp_layer(target, options):
        raise OptionError(f"{target.source.name} has no MTP layer; choose another drafter, such as auto", "draft")
    return MtpCheckpoint.of(target, options.draft_format())


def open_drafter(
    source: ModelSource | GgufSource, target: Checkpoint, options: EngineOptions, backend: Backend
) -> Checkpoint | HeadCheckpoint:
    """Opens a draft model, or a draft head of any kind. A head's weights are downloaded, and a model's are not."""
    if is_head(source):
        return HeadFiles.open(
            source, target, quantization=options.draft_format(), dtype=options.dtype, quiet=options.quiet
        )
    if isinstance(source, ModelSource):
        config_json = source.read_json("config.json") or {}
        if config_json.get("num_hidden_layers") == 1 and not any(source.folder.glob("tokenizer*")):
            raise ModelError(f"{source.name} looks like an EAGLE-1 or EAGLE-2 head; give an EAGLE-3 head or a model")
    # A draft model with the target's tokens splits no text, so a GGUF file's tokenizer need not be built for it.
    borrows_tokenizer = isinstance(source, GgufSource) and bool(source.vocabulary)
    draft_model = Checkpoint.open(
        source,
        tokenizer=target.tokenizer if borrows_tokenizer else None,
        quantization=options.draft_format(backend.traits.draft_model_format),
        dtype=options.dtype,
        kv_cache_dtype=options.kv_cache_dtype,
        kv_follows_weights=backend.traits.kv_follows_weights,
    )
    if borrows_tokenizer and not have_same_tokens(draft_model, target):
        return replace(draft_model, tokenizer=Tokenizer(source))
    return draft_model


def has_mtp_layer(target: Checkpoint, options: EngineOptions) -> bool:
    """transformers drops the layer when it saves a fine-tune, and leaves the config as it was."""
    if not target.spec.mtp_layer or isinstance(target.source, GgufSource) or options.load_format == "dummy":
        return bool(target.spec.mtp_layer)
    return any(name.startswith(MTP_PREFIX) for name in stored_names(target.source, quiet=options.quiet))
