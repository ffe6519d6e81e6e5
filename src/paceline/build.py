"""Loads the models and assembles an engine. This is the one place that names concrete back ends and drafters."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch

from paceline.backends.interfaces.kv_memory import KvMover, KvStore
from paceline.backends.pool_memory import pool_memories
from paceline.backends.protocol import Backend
from paceline.backends.reference import ReferenceBackend
from paceline.backends.segments import ints
from paceline.config import EngineOptions
from paceline.distributed.rank import RankInfo
from paceline.engine.aux_workload import GuardedWorkload, NoAuxWorkload
from paceline.engine.engine import Engine
from paceline.engine.executor import Executor
from paceline.engine.input_processor import InputProcessor
from paceline.engine.scheduler import Scheduler
from paceline.engine.speculator import Speculator
from paceline.engine.sync_engine import SyncEngine
from paceline.engine.text_engine import TextEngine
from paceline.errors import ModelError, OptionError, first_line
from paceline.kv_cache.allocator import PageAllocator
from paceline.kv_cache.disk_cache import DiskCache, DiskTier, PageMemory
from paceline.kv_cache.manager import KvCacheManager, OffloadPool
from paceline.kv_cache.partial.deferred_view import DeferredView
from paceline.kv_cache.partial.full_view import FullView
from paceline.kv_cache.partial.partial_view import PartialView
from paceline.kv_cache.partial.protocol import KvView
from paceline.loader import memory_plan
from paceline.loader.checkpoint import Checkpoint
from paceline.loader.discovery import Checkpoints, check_long_context_options, find_checkpoints, have_same_tokens
from paceline.loader.head_checkpoint import HeadCheckpoint, HeadFiles, MtpCheckpoint
from paceline.loader.identity import engine_identity, model_identity
from paceline.loader.weights import DummyWeights
from paceline.models.dflash import DFlashModel
from paceline.models.draft_head import AutoregressiveHead, DraftHead
from paceline.models.weight_loader import TensorReader
from paceline.runner.latency_model import LatencyModel
from paceline.runner.model_runner import ModelRunner
from paceline.runner.profiling import measure_latency
from paceline.runner.warm_up import run_worst_pass, warm_up
from paceline.sampling.defaults import GenerationDefaults
from paceline.sharding import TensorParallelGroup
from paceline.spec_decode.drafters.dflash import DFlashDrafter
from paceline.spec_decode.drafters.draft_model import ModelDrafter
from paceline.spec_decode.drafters.eagle3 import Eagle3Drafter
from paceline.spec_decode.drafters.history import History
from paceline.spec_decode.drafters.lookup import LookupDrafter
from paceline.spec_decode.drafters.merged import MergedDrafter
from paceline.spec_decode.drafters.translating import TranslatingDrafter
from paceline.spec_decode.policy.holding import HoldPolicy
from paceline.spec_decode.policy.policies import AdaptivePolicy, FixedPolicy, Policy
from paceline.spec_decode.protocol import Drafter
from paceline.spec_decode.translation import TokenizerData, Translation, Vocabulary
from paceline.utils.progress import Reporter
from paceline.utils.resources import usable_cores

# What needs Triton, the compiled kernels, ZeroMQ or msgspec is imported where it is used: a machine may lack them.
if TYPE_CHECKING:
    from paceline.draft_service.service import DraftService
    from paceline.draft_service.sessions import ServiceOptions
    from paceline.spec_decode.remote.client.drafter import RemoteDrafter
    from paceline.spec_decode.remote.client.drafter_client import Handshake
    from paceline.spec_decode.remote.client.pool import DrafterPool

    Connect = Callable[[Handshake], DrafterPool]


@dataclass(frozen=True, kw_only=True)
class LoadedModels:
    """The weights and KV caches. Several engines may share them, if they take turns."""

    checkpoints: list[Checkpoint]  # the target's, and then any draft model's
    models: list[ModelRunner]  # in the same order
    draft_head: DraftHead | None
    offload_pool: OffloadPool | None
    defaults: GenerationDefaults
    offload_mover: KvMover | None = None
    translation: Translation | None = None  # for a draft model with another tokenizer
    head_checkpoint: HeadCheckpoint | None = None

    @property
    def all_models(self) -> list[ModelRunner | DraftHead]:
        """Everything that has weights and a KV cache."""
        return [*self.models, self.draft_head] if self.draft_head else [*self.models]


@dataclass(frozen=True, kw_only=True)
class Runtime:
    """An engine with all that its front ends need."""

    engine: Engine
    text_engine: TextEngine
    sync_engine: SyncEngine
    input_processor: InputProcessor
    loaded: LoadedModels
    description: str  # the line that is printed at start
    local_drafters: list[str]
    latency_model: LatencyModel | None  # of the target's forward passes; every engine with a drafter has one
    remote: RemoteDrafter | None
    service: DraftService | None
    # Only the runtime that started the workers has their group here, and ends them when it is closed.
    tp_group: TensorParallelGroup = field(default_factory=TensorParallelGroup)
    disk_cache: DiskCache | None = None

    @property
    def models(self) -> list[ModelRunner]:
        """The target, and then any draft model."""
        return self.loaded.models

    def close(self) -> None:
        self.sync_engine.close()
        if self.remote:
            self.remote.close()
        if self.loaded.offload_pool:
            self.loaded.offload_pool.store.close()
        if self.disk_cache:
            self.disk_cache.flush()
        self.tp_group.close()


def build(
    model: str,
    options: EngineOptions,
    drafter: Drafter | None = None,
    service: ServiceOptions | None = None,
    connect: Connect | None = None,
) -> Runtime:
    """Loads `model` and returns an engine that is ready for requests.

    A `drafter` takes the place of those that the options name, and `connect` the place of their addresses.
    With `service`, the engine also drafts for remote targets.
    """
    if options.draft_key:  # a bad file is reported before the long load
        from paceline.spec_decode.remote.keys import read_keys

        read_keys(options.draft_key)
    options = replace(options, device=_device(options), draft=("none",) if drafter else options.draft)
    rank_info = RankInfo.find(options.tensor_parallel_size)
    backend = new_backend(options, rank_info)
    store = backend.new_store(os.fspath(options.kv_offload)) if options.kv_offload else None
    folder = options.prefix_cache_dir
    disk_cache = DiskCache(Path(folder), options.prefix_cache_disk_bytes) if folder else None
    checkpoints = find_checkpoints(model, options, backend)
    tp_group = TensorParallelGroup()
    runner_class = ModelRunner
    with ExitStack() as on_failure:
        if rank_info.size > 1:
            from paceline.distributed.launch import start_driver
            from paceline.distributed.model_runner import DriverModelRunner

            tp_group = start_driver(model, options, rank_info, backend)
            runner_class = DriverModelRunner
            on_failure.callback(tp_group.close)
        loaded = load_models(checkpoints, options, backend, tp_group, runner_class=runner_class, store=store)
        if disk_cache:
            _use_disk_cache(disk_cache, loaded, options)
        runtime = replace(
            assemble(loaded, options, drafter, service, connect), tp_group=tp_group, disk_cache=disk_cache
        )
        warm_up(runtime.engine.runner, runtime.engine.speculator.aux_layers)
        runtime.engine.speculator.warm_up(runtime.engine.scheduler.max_num_seqs)
        if runtime.service:
            runtime.service.warm_up()
        on_failure.pop_all()
    Reporter(options.quiet).notice(runtime.description)
    if not options.draft_model and runtime.loaded.translation:
        Reporter(options.quiet).notice("Paceline chose that draft model. To do without it, set draft to lookup.")
    return runtime


def new_backend(options: EngineOptions, rank_info: RankInfo) -> Backend:
    if options.device == "cuda":
        if not find_spec("triton"):
            raise OptionError("a GPU needs Triton; pip install 'paceline[cuda]', or use device cpu", "device")
        from paceline.backends.cuda.backend import CudaBackend

        reporter, prefix = Reporter(options.quiet), f"Rank {rank_info.rank}: " if rank_info.rank else ""
        return cast(Backend, CudaBackend(rank_info.local_rank, lambda notice: reporter.notice(prefix + notice)))
    if options.backend == "reference":
        return cast(Backend, ReferenceBackend())
    from paceline.backends.cpu.backend import CpuBackend

    return cast(Backend, CpuBackend(_threads(options, rank_info.local_size), options.backend))


def load_models(
    checkpoints: Checkpoints,
    options: EngineOptions,
    backend: Backend,
    tp_group: TensorParallelGroup,
    *,
    runner_class: type[ModelRunner] = ModelRunner,
    store: KvStore | None = None,
) -> LoadedModels:
    """Downloads and packs the weights. Only the target is split among `tp_group`, and only it gets `runner_class`."""
    reporter = Reporter(options.quiet)
    defaults = GenerationDefaults.read(checkpoints.target.source, checkpoints.target.tokenizer.eos_token_id)
    free_bytes = backend.free_bytes(tp_group.local_ranks)

    def fit(checkpoints: Checkpoints, workspace_bytes: int = 0) -> tuple[Checkpoints, int]:
        """Returns the models that fit, and the target's pages. A drafter that nobody asked for gives way."""
        plan = partial(memory_plan.target_pages, options=options, backend=backend, free_bytes=free_bytes)
        try:
            return checkpoints, plan(checkpoints, workspace_bytes=workspace_bytes)
        except (ModelError, OptionError):
            if "auto" not in options.draft or not checkpoints.drafter:
                raise
        alone = replace(checkpoints, drafter=None)
        num_pages = plan(alone, workspace_bytes=workspace_bytes)
        reporter.notice("Not using the usual draft model: it does not fit in memory beside the target.")
        return alone, num_pages

    # This refuses a model that cannot fit before it is downloaded. The plan is made again once the files are known.
    checkpoints, _ = fit(checkpoints)

    def fetch(checkpoint: Checkpoint) -> tuple[Checkpoint, TensorReader]:
        if options.load_format == "dummy":
            return checkpoint, DummyWeights(backend.device)
        return checkpoint.fetch(reporter, keeps_fp8=backend.traits.keeps_fp8)

    target, target_weights = fetch(checkpoints.target)
    drafter, drafter_weights = checkpoints.drafter, None
    if isinstance(drafter, Checkpoint):
        drafter, drafter_weights = fetch(drafter)
    elif isinstance(drafter, HeadFiles):
        drafter_weights = DummyWeights(backend.device) if options.load_format == "dummy" else drafter.weights
    elif drafter:  # The files have shown which formats the MTP layer has.
        drafter, drafter_weights = MtpCheckpoint.of(target, options.draft_quantization), target_weights
    checkpoints, _ = fit(replace(checkpoints, target=target, drafter=drafter))
    runner_settings: dict[str, Any] = {
        "inventory": target.inventory,
        "backend": backend,
        "tp_group": tp_group,
        "kv_layout": target.kv_layout,
        "max_model_len": checkpoints.max_model_len,
    }
    decoder = target.load(target_weights, backend, reporter)

    def probe() -> None:
        tp_group.all_reduce_min(0)  # This has no timeout, whereas NCCL would give up on a rank that loads slowly.
        runner = ModelRunner(decoder, allocator=PageAllocator(1, prefix_caching=False), **runner_settings)
        run_worst_pass(runner, _max_num_batched_tokens(options, backend))

    workspace_bytes = backend.workspace_bytes(probe)
    checkpoints, num_pages = fit(checkpoints, workspace_bytes)
    drafter = checkpoints.drafter
    num_pages = tp_group.all_reduce_min(num_pages)
    num_offload_pages = memory_plan.offload_pages(checkpoints, options)
    target_pools = memory_plan.Pools(target.kv_layout, options, backend)
    runner = runner_class(decoder, allocator=target_pools.new_allocator(num_pages), **runner_settings)
    loaded = LoadedModels(checkpoints=[target], models=[runner], draft_head=None, offload_pool=None, defaults=defaults)
    if store:
        num_layers, page_bytes = target.kv_layout.num_layers, runner.kv_cache.page_bytes
        offload_pool = OffloadPool(store, target_pools.new_allocator(num_offload_pages), num_layers, page_bytes)
        loaded = replace(loaded, offload_pool=offload_pool, offload_mover=runner.kv_cache.new_mover(store))
    if not (drafter and drafter_weights):
        return loaded
    draft_pools = memory_plan.Pools(drafter.kv_layout, options, backend)
    if isinstance(drafter, HeadCheckpoint):
        allocator = draft_pools.new_allocator(memory_plan.head_pages(drafter, num_pages, num_offload_pages))
        return replace(
            loaded, draft_head=drafter.load(backend, decoder, allocator, drafter_weights), head_checkpoint=drafter
        )
    try:
        translation = None if have_same_tokens(drafter, target) else _translation(target, drafter)
        draft_decoder = drafter.load(drafter_weights, backend, reporter)
    except ModelError as error:
        if options.draft_model:
            raise
        reporter.notice(f"Not using the usual draft model: {error}")
        return loaded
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


def assemble(
    loaded: LoadedModels,
    options: EngineOptions,
    drafter: Drafter | None = None,
    service: ServiceOptions | None = None,
    connect: Connect | None = None,
) -> Runtime:
    """Makes an engine over models that are already loaded. The last three arguments are as in `build`."""
    target, runner = loaded.checkpoints[0], loaded.models[0]
    check_long_context_options(target.source.name, target.kv_layout, options, options.verify)
    remote = None
    drafters = {}
    if options.draft_tokens != 0:
        if connect or options.draft_addresses:
            remote = _remote_drafter(loaded, options, connect)
        drafters = _drafters(loaded, options, remote)
    if drafters:
        drafter = MergedDrafter(*drafters.values()) if len(drafters) > 1 else next(iter(drafters.values()))
    latency_model = measure_latency(runner) if drafter or options.verify == "deferred" else None
    hold_policy = HoldPolicy(partial(_own_latency_model, runner, latency_model))
    new_view = partial(_new_view, options, target, hold_policy)
    draft_service = _draft_service(service, target, runner) if service else None

    traits = runner.backend.traits
    max_num_batched_tokens = _max_num_batched_tokens(options, runner.backend)
    kv_manager = KvCacheManager(runner.allocator, loaded.offload_pool, max_num_batched_tokens)
    policy = _policy(options, latency_model or LatencyModel(1.0, 1.0), traits.max_draft_tokens)
    pool, mover = loaded.offload_pool, loaded.offload_mover
    engine = Engine(
        scheduler=Scheduler(
            kv_manager,
            max_num_seqs=options.max_num_seqs or traits.default_max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            shared_prefill_rows=options.max_num_batched_tokens or traits.shared_prefill_rows or max_num_batched_tokens,
        ),
        speculator=Speculator(
            drafter,
            policy,
            kv_manager=kv_manager,
            vocab_size=runner.vocab_size,
            is_asynchronous=traits.is_asynchronous,
            hold_policy=hold_policy,
        ),
        runner=runner,
        executor=Executor(runner, (pool, mover) if pool and mover else None),
        aux_workload=GuardedWorkload(draft_service, "the draft service") if draft_service else NoAuxWorkload(),
    )
    input_processor = InputProcessor(
        target.tokenizer,
        loaded.defaults,
        new_view=new_view,
        kv_manager=kv_manager,
        vocab_size=runner.vocab_size,
        max_model_len=runner.max_model_len,
    )
    text_engine = TextEngine(engine, target.tokenizer)
    local_drafters = [name for name, candidate in drafters.items() if candidate is not remote]
    drafting = _describe_drafters(local_drafters, remote)
    return Runtime(
        engine=engine,
        text_engine=text_engine,
        sync_engine=SyncEngine(text_engine),
        input_processor=input_processor,
        loaded=loaded,
        description=_describe(loaded, options, drafting, kv_manager.max_tokens(new_view(None).footprint)),
        local_drafters=local_drafters,
        latency_model=latency_model,
        remote=remote,
        service=draft_service,
    )


def _use_disk_cache(disk_cache: DiskCache, loaded: LoadedModels, options: EngineOptions) -> None:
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


def _tokenizer_data(model: Checkpoint) -> TokenizerData:
    end_tokens = GenerationDefaults.read(model.source, model.tokenizer.eos_token_id).eos_token_ids
    return TokenizerData.of(model.tokenizer, model.spec.vocab_size, end_tokens)


def _translation(target: Checkpoint, draft_model: Checkpoint) -> Translation:
    def vocabulary(model: Checkpoint) -> Vocabulary:
        try:
            return Vocabulary(_tokenizer_data(model))
        except ValueError as error:
            raise ModelError(
                f"{draft_model.source.name} cannot draft for {target.source.name}: their tokenizers differ, and that "
                f"of {model.source.name} cannot be translated ({first_line(error)}); choose another drafter"
            ) from error

    return Translation.between(vocabulary(target), vocabulary(draft_model))


def _device(options: EngineOptions) -> str:
    if options.device != "auto":
        return options.device
    return "cuda" if options.backend == "auto" and torch.cuda.is_available() else "cpu"


def _max_num_batched_tokens(options: EngineOptions, backend: Backend) -> int:
    return options.max_num_batched_tokens or backend.traits.default_max_num_batched_tokens


def _threads(options: EngineOptions, local_ranks: int) -> int:
    return options.threads or max(1, usable_cores() // local_ranks)


def _describe(loaded: LoadedModels, options: EngineOptions, drafting: str, kv_tokens: int) -> str:
    target, runner = loaded.checkpoints[0], loaded.models[0]
    text = f"{target.source.name}: {target.inventory.main_format}, {runner.backend.name} kernels"
    if runner.backend.device.type == "cpu":
        threads = _threads(options, runner.tp_group.local_ranks)
        text += f", {threads} thread{'s' * (threads > 1)}"
    if runner.tp_group.shard.size > 1:
        text += f" on each of {runner.tp_group.shard.size} ranks"
    text += f", {drafting}"
    if options.verify != "full":
        text += f", {options.verify} verification with a budget of {options.kv_budget:,}"
    if kv_tokens < runner.max_model_len:
        text += f"; the KV cache holds {kv_tokens:,} tokens of the context's {runner.max_model_len:,}"
    return text


def _describe_drafters(local_drafters: list[str], remote: RemoteDrafter | None) -> str:
    """A remote drafter counts only if it has accepted this target. The log has the reason if it has not."""
    addresses = [client.address for client in remote.clients if client.is_up] if remote else []
    if not (names := local_drafters + addresses):
        return "no drafter until a remote one accepts this target" if remote else "no drafter"
    later = ", and remotely once a drafter accepts this target" if remote and not addresses else ""
    return f"drafting with {' and '.join(names)}{later}"


def _new_view(options: EngineOptions, target: Checkpoint, hold_policy: HoldPolicy, verify: str | None) -> KvView:
    """`verify` is the request's own setting, if it has one."""
    if (verify or options.verify) == "deferred":
        check_long_context_options(target.source.name, target.kv_layout, options, "deferred")
        return DeferredView(options, hold_policy.choose)
    return PartialView(options) if (verify or options.verify) == "partial" else FullView()


def _own_latency_model(runner: ModelRunner, measured: LatencyModel | None) -> LatencyModel | None:
    """An engine that has measured none at its start does so now, if it has a page to spare for that."""
    if measured:
        return replace(measured)
    return measure_latency(runner) if runner.allocator.pool.available else None


def _policy(options: EngineOptions, latency_model: LatencyModel, max_draft_tokens: int) -> Policy:
    if options.draft_tokens == "auto":
        return AdaptivePolicy(latency_model, max_draft_tokens)
    return FixedPolicy(int(options.draft_tokens), latency_model)


def _drafters(loaded: LoadedModels, options: EngineOptions, remote: RemoteDrafter | None) -> dict[str, Drafter]:
    """The drafters by the names that users see. Prompt lookup comes first, as `MergedDrafter` expects."""
    drafters: dict[str, Drafter] = {}
    if "history" in options.draft:
        drafters["prompt lookup with history"] = LookupDrafter(History())
    elif {"auto", "lookup"} & set(options.draft):
        drafters["prompt lookup"] = LookupDrafter()
    ratio = _context_ratio(options)
    if remote:
        drafters["remote drafters"] = remote
    elif len(loaded.models) > 1 and (options.draft_model or "auto" in options.draft):
        checkpoint, runner = loaded.checkpoints[1], loaded.models[1]
        translation = loaded.translation
        vocab_size = translation.to_draft.dest.size if translation else loaded.models[0].vocab_size
        drafter = ModelDrafter(
            runner,
            vocab_size,
            measure_latency(runner),
            ratio,
            options.draft_branches,
            max_num_batched_tokens=_max_num_batched_tokens(options, runner.backend),
        )
        name = f"{checkpoint.source.name} ({checkpoint.inventory.main_format}{', through text' * bool(translation)})"
        drafters[name] = TranslatingDrafter(drafter, translation) if translation else drafter
    elif (head := loaded.draft_head) and (options.draft_model or {"auto", "mtp"} & set(options.draft)):
        traits = head.backend.traits
        unfitted = LatencyModel(0.0, 0.0, head.slot_share, padded_rows=ints(traits.padded_rows))
        latency_model = unfitted.fitted(head.time_pass, traits.probe_rows)
        if isinstance(head, DFlashModel):
            drafters[head.name] = DFlashDrafter(head, latency_model, ratio, options.draft_branches)
        elif isinstance(head, AutoregressiveHead):
            drafters[head.name] = Eagle3Drafter(head, latency_model, ratio, options.draft_branches)
    return drafters


def _remote_drafter(loaded: LoadedModels, options: EngineOptions, connect: Connect | None) -> RemoteDrafter:
    from paceline.spec_decode.remote.client.drafter import RemoteDrafter
    from paceline.spec_decode.remote.client.drafter_client import Handshake
    from paceline.spec_decode.remote.client.pool import DrafterPool
    from paceline.spec_decode.remote.keys import read_keys
    from paceline.spec_decode.remote.wire import VERSION, Hello, pack_tokenizer

    vocab_size = loaded.models[0].vocab_size
    fanout = None if options.draft_fanout == "auto" else int(options.draft_fanout)
    connect = connect or partial(DrafterPool, options.draft_addresses, read_keys(options.draft_key))
    target = loaded.checkpoints[0]
    hello = Hello(target.tokenizer.fingerprint, vocab_size, VERSION)
    pool = connect(Handshake(hello, cache(lambda: pack_tokenizer(_tokenizer_data(target)))))
    pool.greet()
    return RemoteDrafter(pool, vocab_size, options.draft_mode, fanout, _context_ratio(options))


def _draft_service(service: ServiceOptions, target: Checkpoint, runner: ModelRunner) -> DraftService:
    from paceline.draft_service.service import DraftService
    from paceline.draft_service.vocabularies import Vocabularies

    vocabularies = Vocabularies(target.tokenizer.fingerprint, partial(_tokenizer_data, target))
    return DraftService(service, runner, target.source.name, vocabularies, measure_latency(runner))


def _context_ratio(options: EngineOptions) -> float | None:
    return None if options.draft_context_ratio == "auto" else float(options.draft_context_ratio)
