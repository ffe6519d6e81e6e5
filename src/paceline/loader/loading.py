"""Finds the models that the options name, checks that they fit, and loads them."""

import os
from dataclasses import dataclass

from paceline.backends.protocol import Backend, KvStore, pages_for
from paceline.config import EngineOptions
from paceline.distributed.shard import Shard, TensorParallelGroup
from paceline.engine.model_runner import ModelRunner
from paceline.errors import ModelError, OptionError
from paceline.kv_cache.allocator import PageAllocator
from paceline.kv_cache.manager import OffloadPool
from paceline.loader.checkpoint import Checkpoint
from paceline.loader.eagle3_checkpoint import Eagle3Checkpoint
from paceline.loader.siblings import known_siblings
from paceline.loader.source import ModelSource
from paceline.models.config import is_head
from paceline.models.eagle3 import Eagle3Model
from paceline.models.projections import WHOLE
from paceline.sampling.defaults import GenerationDefaults
from paceline.utils.progress import Reporter
from paceline.utils.resources import format_bytes

_MAX_PAGES = 2**24
_DRAFT_PAGES = 4  # beyond a request's tokens
_OFFLOADED_CONTEXTS = 2  # the file's limit, which cached prefixes would otherwise never reach
_HEAD_PAGES = 2  # for each of the target's, so that what the target has cached, the head has too


@dataclass(frozen=True)
class Found:
    """Checked against each other and the options, with no weights read yet."""

    target: Checkpoint
    small: Checkpoint | Eagle3Checkpoint | None
    defaults: GenerationDefaults
    max_model_len: int
    store: KvStore | None


@dataclass(frozen=True)
class Loaded:
    checkpoints: list[Checkpoint]  # the target, then any draft model
    models: list[ModelRunner]
    defaults: GenerationDefaults
    offload_pool: OffloadPool | None
    head: Eagle3Model | None

    @property
    def paged(self) -> list[ModelRunner | Eagle3Model]:
        """All that has weights and a KV cache."""
        return [*self.models, self.head] if self.head else [*self.models]


def find(model: str, options: EngineOptions, backend: Backend, rank: int = 0) -> Found:
    store = backend.new_store(os.fspath(options.kv_offload)) if options.kv_offload else None
    shard = Shard(rank, options.tensor_parallel_size)
    target = open_target(model, options, shard, kv_follows_weights=backend.traits.kv_follows_weights)
    defaults = GenerationDefaults.read(target.source, target.tokenizer.eos_token_id)
    max_model_len = _max_model_len(target, options)
    small = _find_draft_model(target, options, backend) if options.draft_tokens != 0 else None
    return Found(target, small, defaults, max_model_len, store)


def load(
    found: Found,
    options: EngineOptions,
    backend: Backend,
    tp_group: TensorParallelGroup,
    kind: type[ModelRunner] = ModelRunner,
) -> Loaded:
    """Only the target is shared with `tp_group`, and only it is of that `kind`."""
    target, small, reporter = found.target, found.small, Reporter(options.quiet)
    pages = tp_group.all_reduce_min(_kv_pages(found, options, backend, backend.free_bytes(tp_group.local_ranks)))

    def paged(
        kind: type[ModelRunner], checkpoint: Checkpoint, tp_group: TensorParallelGroup, max_model_len: int
    ) -> ModelRunner:
        decoder = checkpoint.load(backend, reporter, tp_group, dummy=options.load_format == "dummy")
        return kind(decoder, checkpoint.kv_shape, new_allocator(pages), max_model_len)

    def new_allocator(pages: int) -> PageAllocator:
        return PageAllocator(min(pages, _MAX_PAGES), prefix_caching=options.enable_prefix_caching)

    checkpoints, models = [target], [paged(kind, target, tp_group, found.max_model_len)]
    offload_pool, head, file_pages = None, None, 0
    if found.store:
        file_pages = min(_OFFLOADED_CONTEXTS, options.max_num_seqs) * (pages_for(found.max_model_len) + _DRAFT_PAGES)
        offload_pool = OffloadPool(
            found.store, new_allocator(file_pages), target.kv_shape.num_layers, backend.page_bytes(target.kv_shape)
        )
        models[0].enable_offloading(offload_pool)
    if isinstance(small, Eagle3Checkpoint):
        head = Eagle3Model(small, models[0].decoder, new_allocator(_HEAD_PAGES * pages + file_pages))
    elif small:
        checkpoints.append(small)
        models.append(paged(ModelRunner, small, TensorParallelGroup(), small.config.max_model_len))
    return Loaded(checkpoints, models, found.defaults, offload_pool, head)


def open_target(
    model: str, options: EngineOptions, shard: Shard = WHOLE, *, kv_follows_weights: bool = False
) -> Checkpoint:
    return Checkpoint.open(
        ModelSource.find(model, options.revision),
        quantization=options.quantization,
        dtype=options.dtype,
        kv_cache_dtype=options.kv_cache_dtype,
        overrides=options.hf_overrides,
        kv_follows_weights=kv_follows_weights,
        shard=shard,
    )


def check_same_tokens(small: Checkpoint, target: Checkpoint) -> None:
    if difference := small.tokenizer.difference_from(target.tokenizer):
        raise ModelError(
            f"{small.source.name} cannot draft for {target.source.name}: their tokenizers differ ({difference}); "
            "choose a drafter of the same family, or draft lookup"
        )


def _max_model_len(target: Checkpoint, options: EngineOptions) -> int:
    limit = target.config.max_model_len
    if (options.max_model_len or limit) > limit:
        raise OptionError(
            f"max_model_len {options.max_model_len:,} is past the model's limit of {limit:,}; "
            "lower it, or stretch the model with a YaRN rope_scaling in hf_overrides",
            "max_model_len",
        )
    return options.max_model_len or limit


def _find_draft_model(
    target: Checkpoint, options: EngineOptions, backend: Backend
) -> Checkpoint | Eagle3Checkpoint | None:
    reporter = Reporter(options.quiet)

    def open_matching(source: ModelSource) -> Checkpoint:
        small = Checkpoint.open(
            source,
            quantization=options.draft_quantization,
            dtype=options.dtype,
            kv_cache_dtype=options.kv_cache_dtype,
            kv_follows_weights=backend.traits.kv_follows_weights,
        )
        check_same_tokens(small, target)
        return small

    if options.draft_model:
        source = ModelSource.find(options.draft_model)
        if not is_head(stated := source.read_json("config.json") or {}):
            if stated.get("num_hidden_layers") == 1 and not any(source.folder.glob("tokenizer*")):
                raise ModelError(
                    f"{source.name} looks like an EAGLE-1 or EAGLE-2 head; give an EAGLE-3 head or a model"
                )
            return open_matching(source)
        return Eagle3Checkpoint.open(
            source, target, quantization=options.draft_quantization, dtype=options.dtype, quiet=options.quiet
        )
    if options.draft == ("auto",) and options.load_format != "dummy":
        for name in known_siblings(target.config):
            try:
                sibling = open_matching(ModelSource.find(name))
                sibling.weights(reporter)  # fetched now, while a failure still costs only speed
                return sibling
            except ModelError as error:
                reporter.notice(f"Not using the usual draft model: {error}")
    return None


def _kv_pages(found: Found, options: EngineOptions, backend: Backend, available: int) -> int:
    """Each model gets this many. On a CPU a page takes memory only once it is used, but all must fit."""
    checkpoints, traits = [one for one in (found.target, found.small) if one], backend.traits
    needed = sum(checkpoint.weight_bytes(backend) for checkpoint in checkpoints) + traits.workspace_bytes
    page_bytes = sum(
        backend.page_bytes(one.kv_shape) * (_HEAD_PAGES if isinstance(one, Eagle3Checkpoint) else 1)
        for one in checkpoints
    )
    spare = available - needed
    if spare < page_bytes:
        remedy = "quantization int8, a smaller model" if options.quantization == "none" else "a smaller model"
        more = "a machine with more" if backend.device.type == "cpu" else "a higher tensor_parallel_size"
        raise ModelError(
            f"{found.target.source.name} does not fit in memory: it needs {format_bytes(needed)} "
            f"and {format_bytes(available)} is free; try {remedy}, or {more}"
        )
    if options.kv_cache_memory_bytes is None:
        context = pages_for(found.max_model_len) + _DRAFT_PAGES
        wanted = min(max(context, traits.default_max_kv_bytes // page_bytes), context * options.max_num_seqs)
        return max(1, min(wanted, int(0.9 * spare) // page_bytes))
    target_page = backend.page_bytes(found.target.kv_shape)
    pages = options.kv_cache_memory_bytes // target_page
    if not 1 <= pages <= spare // page_bytes:
        raise OptionError(
            f"kv_cache_memory_bytes must be from {target_page} (one page) to {spare // page_bytes * target_page} "
            f"(the memory left beside the weights), not {options.kv_cache_memory_bytes}",
            "kv_cache_memory_bytes",
        )
    return pages
