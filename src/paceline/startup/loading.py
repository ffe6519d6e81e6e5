"""Loads the weights, and allocates the KV caches."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from paceline.backends.interfaces.kv_memory import KvMover, KvStore
from paceline.backends.pool_memory import pool_memories
from paceline.backends.protocol import Backend
from paceline.config import EngineOptions
from paceline.engine.input_processor import ServedAdapter
from paceline.errors import ModelError, first_line
from paceline.kv_cache.allocator import PageAllocator
from paceline.kv_cache.disk_cache import DiskCache, DiskTier, PageMemory
from paceline.kv_cache.manager import OffloadPool
from paceline.loader import memory_plan
from paceline.loader.checkpoint import Checkpoint
from paceline.loader.default_drafters import DefaultDrafters
from paceline.loader.discovery import Checkpoints, have_same_tokens
from paceline.loader.fetching import Drafter, FetchedDrafter, FetchedTarget
from paceline.loader.head_checkpoint import HeadCheckpoint
from paceline.loader.identity import engine_identity, model_identity
from paceline.loader.lora.adapter import Adapter
from paceline.models.draft_head import DraftHead
from paceline.models.weight_loader import TensorReader
from paceline.runner.model_runner import ModelRunner
from paceline.runner.warm_up import run_worst_pass
from paceline.sampling.defaults import GenerationDefaults
from paceline.sharding import TensorParallelGroup
from paceline.spec_decode.translation import TokenizerData, Translation, Vocabulary
from paceline.utils.progress import Reporter


@dataclass(frozen=True, kw_only=True)
class LoadedModels:
    """The weights and KV caches. Several engines may share them, if they take turns."""

    checkpoints: list[Checkpoint]  # the target's, and then any draft model's
    models: list[ModelRunner]  # in the same order
    draft_head: DraftHead | None
    offload_pool: OffloadPool | None
    defaults: GenerationDefaults
    adapters: Mapping[str, ServedAdapter] = field(default_factory=dict)
    offload_mover: KvMover | None = None
    translation: Translation | None = None  # for a draft model with another tokenizer
    head_checkpoint: HeadCheckpoint | None = None

    @property
    def all_models(self) -> list[ModelRunner | DraftHead]:
        """Everything that has weights and a KV cache."""
        return [*self.models, self.draft_head] if self.draft_head else [*self.models]


@dataclass(frozen=True)
class _Memory:
    """All that the memory plan depends on, but the drafter."""

    checkpoints: Checkpoints
    options: EngineOptions
    backend: Backend
    free_bytes: int
    workspace_bytes: int = 0

    def budget(self, drafter: Drafter | None) -> memory_plan.MemoryBudget:
        """Raises an error if the target and this drafter do not fit."""
        checkpoints = replace(self.checkpoints, drafter=drafter)
        return memory_plan.MemoryBudget(checkpoints, self.options, self.backend, self.free_bytes, self.workspace_bytes)


def load_models(
    checkpoints: Checkpoints,
    options: EngineOptions,
    backend: Backend,
    tp_group: TensorParallelGroup,
    *,
    runner_class: type[ModelRunner] = ModelRunner,
    store: KvStore | None = None,
    max_pages: int | None = None,
) -> LoadedModels:
    """Downloads and packs the weights. Only the target is split among `tp_group`, and only it gets `runner_class`."""
    defaults = _generation_defaults(checkpoints.target, checkpoints.target.adapter)
    adapters = {
        name: ServedAdapter(number, one.name, one.digest, one.tokenizer, _generation_defaults(checkpoints.target, one))
        for number, (name, one) in enumerate(checkpoints.target.lora_modules.items(), 1)
    }
    memory = _Memory(checkpoints, options, backend, backend.free_bytes(tp_group.local_ranks))

    # The pages are planned once the workspace is measured. A model that cannot fit is refused sooner: by its config
    # before the download, and by the formats in its files before they are read into memory.
    memory.budget(checkpoints.drafter)
    fetched_target = FetchedTarget.fetch(checkpoints.target, options, backend)
    fetched = fetched_target.fetch_drafter(checkpoints.drafter) if checkpoints.drafter else None
    target = fetched_target.checkpoint
    memory = replace(memory, checkpoints=replace(checkpoints, target=target))
    memory.budget(fetched and fetched.drafter)

    decoder = target.load(fetched_target.weights, backend, Reporter(options.quiet))
    runner_settings: dict[str, Any] = {
        "inventory": target.inventory,
        "backend": backend,
        "tp_group": tp_group,
        "kv_layout": target.kv_layout,
        "max_model_len": checkpoints.max_model_len,
    }

    def probe() -> None:
        tp_group.all_reduce_min(0)  # This has no timeout, whereas NCCL would give up on a rank that loads slowly.
        runner = ModelRunner(decoder, allocator=PageAllocator(1, prefix_caching=False), **runner_settings)
        run_worst_pass(runner, batched_tokens_limit(options, backend))

    memory = replace(memory, workspace_bytes=backend.workspace_bytes(probe))
    choices = None
    if "auto" in options.draft and options.draft_tokens != 0:
        choices = DefaultDrafters(fetched_target, memory.budget)
        fetched = choices.next(memory.budget(None).min_pages_beside_drafter())
    budget = memory.budget(fetched and fetched.drafter)
    target_pools = budget.target_pools
    num_pages = tp_group.all_reduce_min(min(budget.target_pages(), max_pages or memory_plan.MAX_PAGES))
    num_offload_pages = memory_plan.offload_pages(budget.checkpoints, options)
    runner = runner_class(decoder, allocator=target_pools.new_allocator(num_pages), **runner_settings)
    loaded = LoadedModels(
        checkpoints=[target], models=[runner], draft_head=None, offload_pool=None, defaults=defaults, adapters=adapters
    )
    if store:
        num_layers, page_bytes = target.kv_layout.num_layers, runner.kv_cache.page_bytes
        offload_pool = OffloadPool(store, target_pools.new_allocator(num_offload_pages), num_layers, page_bytes)
        loaded = replace(loaded, offload_pool=offload_pool, offload_mover=runner.kv_cache.new_mover(store))
    return _with_first_that_loads(loaded, fetched, choices, options)


def _with_first_that_loads(
    loaded: LoadedModels, fetched: FetchedDrafter | None, choices: DefaultDrafters | None, options: EngineOptions
) -> LoadedModels:
    """Some damage shows only as a drafter's weights are read. One that `auto` chose then gives way to the next."""
    while fetched:
        try:
            return load_drafter(loaded, *fetched, options)
        except ModelError as error:
            if not choices:
                raise
            choices.give_way(error)
        fetched = choices.next(loaded.models[0].allocator.pool.size)  # The target's KV cache now has its size.
    return loaded


def load_drafter(
    loaded: LoadedModels, drafter: Drafter, drafter_weights: TensorReader, options: EngineOptions
) -> LoadedModels:
    """Returns the same target with this drafter, in place of any other."""
    target, runner = loaded.checkpoints[0], loaded.models[0]
    loaded = replace(
        loaded, checkpoints=[target], models=[runner], draft_head=None, head_checkpoint=None, translation=None
    )
    backend, decoder, num_pages = runner.backend, runner.decoder, runner.allocator.pool.size
    num_offload_pages = loaded.offload_pool.allocator.pool.size if loaded.offload_pool else 0
    target_pools, draft_pools = (memory_plan.Pools(one.kv_layout, options, backend) for one in (target, drafter))
    if isinstance(drafter, HeadCheckpoint):
        allocator = draft_pools.new_allocator(memory_plan.head_pages(drafter, num_pages, num_offload_pages))
        return replace(
            loaded,
            draft_head=drafter.load(backend, decoder, runner.kv_cache, allocator, drafter_weights),
            head_checkpoint=drafter,
        )
    translation = None if have_same_tokens(drafter, target) else _translation(target, drafter)
    draft_decoder = drafter.load(drafter_weights, backend, Reporter(options.quiet))
    draft_decoder.use_shortlist(backend)
    draft_runner = ModelRunner(
        draft_decoder,
        inventory=drafter.inventory,
        backend=backend,
        tp_group=TensorParallelGroup(),
        kv_layout=drafter.kv_layout,
        allocator=draft_pools.new_allocator(
            memory_plan.draft_model_pages(num_pages, target_pools, draft_pools, options)
        ),
        max_model_len=drafter.spec.max_model_len,
    )
    return replace(loaded, checkpoints=[target, drafter], models=[runner, draft_runner], translation=translation)


def use_disk_cache(disk_cache: DiskCache, loaded: LoadedModels, options: EngineOptions) -> None:
    engine = engine_identity(loaded.models[0].backend) + b"dummy" * (options.load_format == "dummy")
    identities = [model_identity(checkpoint, engine) for checkpoint in loaded.checkpoints]
    if loaded.head_checkpoint:
        identities.append(model_identity(loaded.head_checkpoint, identities[0]))

    def tiers(identity: bytes, memories: Sequence[PageMemory]) -> list[DiskTier]:
        return [DiskTier(disk_cache, identity + bytes([pool]), memory) for pool, memory in enumerate(memories)]

    for model, identity in zip(loaded.all_models, identities, strict=True):
        kv = model.kv_cache
        memories = pool_memories(model.backend, [kv.full_tensors, kv.window_tensors], kv.states)
        model.allocator.use_disk(tiers(identity, memories))
    if loaded.offload_pool:  # Its pages have the same bytes as those in memory, so they share their entries.
        loaded.offload_pool.allocator.use_disk(tiers(identities[0], [loaded.offload_pool]))


def tokenizer_data(model: Checkpoint) -> TokenizerData:
    end_tokens = _generation_defaults(model, model.adapter).eos_token_ids
    return TokenizerData.of(model.tokenizer, model.spec.vocab_size, end_tokens)


def _generation_defaults(model: Checkpoint, adapter: Adapter | None) -> GenerationDefaults:
    """An adapter may bring a generation config and an end token of its own. The base's end tokens still end a text."""
    defaults = GenerationDefaults.read(
        model.source, [*model.tokenizer.end_token_ids, *(adapter.end_tokens if adapter else ())]
    )
    if adapter and adapter.source and (adapter.source.folder / adapter.source.generation_config_name).exists():
        return GenerationDefaults.read(adapter.source, list(defaults.eos_token_ids))
    return defaults


def _translation(target: Checkpoint, draft_model: Checkpoint) -> Translation:
    def vocabulary(model: Checkpoint) -> Vocabulary:
        try:
            return Vocabulary(tokenizer_data(model))
        except ValueError as error:
            raise ModelError(
                f"{draft_model.source.name} cannot draft for {target.source.name}: their tokenizers differ, and that "
                f"of {model.source.name} cannot be translated ({first_line(error)}); choose another drafter"
            ) from error

    return Translation.between(vocabulary(target), vocabulary(draft_model))


def batched_tokens_limit(options: EngineOptions, backend: Backend) -> int:
    return options.max_num_batched_tokens or backend.traits.default_max_num_batched_tokens
