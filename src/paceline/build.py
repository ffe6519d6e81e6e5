"""Assembles an engine. This is the one place that names concrete back ends and drafters."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch

from paceline.backends.protocol import Backend
from paceline.backends.reference import ReferenceBackend
from paceline.backends.segments import ints
from paceline.config import DEFAULT_KV_BUDGET, EngineOptions
from paceline.distributed.rank import RankInfo
from paceline.engine.aux_workload import GuardedWorkload, NoAuxWorkload
from paceline.engine.engine import Engine
from paceline.engine.executor import Executor
from paceline.engine.request_factory import RequestFactory
from paceline.engine.scheduler import Scheduler
from paceline.engine.speculator import Speculator
from paceline.engine.speedup import SpeedupMeter
from paceline.engine.sync_engine import SyncEngine
from paceline.engine.text_engine import TextEngine
from paceline.errors import OptionError
from paceline.kv_cache.disk_cache import DiskCache
from paceline.kv_cache.manager import Footprint, KvCacheManager
from paceline.kv_cache.partial.deferred_view import DeferredView
from paceline.kv_cache.partial.full_view import FullView
from paceline.kv_cache.partial.partial_view import PartialView
from paceline.kv_cache.partial.protocol import KvView
from paceline.loader.checkpoint import Checkpoint
from paceline.loader.discovery import check_long_context_options, find_checkpoints
from paceline.models.dflash import DFlashModel
from paceline.models.draft_head import AutoregressiveHead, DraftHead
from paceline.models.markov_block import MarkovBlockModel
from paceline.runner.latency_model import LatencyModel
from paceline.runner.model_runner import ModelRunner
from paceline.runner.profiling import measure_latency
from paceline.runner.warm_up import warm_up
from paceline.sharding import TensorParallelGroup
from paceline.spec_decode.drafters.dflash import DFlashDrafter
from paceline.spec_decode.drafters.draft_model import ModelDrafter
from paceline.spec_decode.drafters.eagle3 import Eagle3Drafter
from paceline.spec_decode.drafters.history import History
from paceline.spec_decode.drafters.lookup import LookupDrafter
from paceline.spec_decode.drafters.markov_block import MarkovBlockDrafter
from paceline.spec_decode.drafters.translating import TranslatingDrafter
from paceline.spec_decode.policy.policies import AdaptivePolicy, FixedPolicy, Policy
from paceline.spec_decode.policy.views import ViewPolicy
from paceline.spec_decode.protocol import Drafter
from paceline.startup.description import describe, describe_drafters
from paceline.startup.loading import LoadedModels, batched_tokens_limit, load_models, tokenizer_data, use_disk_cache
from paceline.startup.sharing import Neighbours, claim_memory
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
class Runtime:
    """An engine with all that its front ends need."""

    engine: Engine
    text_engine: TextEngine
    sync_engine: SyncEngine
    input_processor: RequestFactory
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
    neighbours: Neighbours | None = None,
) -> Runtime:
    """Loads `model` and returns an engine that is ready for requests.

    A `drafter` takes the place of those that the options name, and `connect` the place of their addresses.
    With `service`, the engine also drafts for remote targets. With `neighbours`, it leaves memory for them.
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
    max_pages = claim_memory(checkpoints, options, backend, rank_info.local_size, neighbours) if neighbours else None
    tp_group = TensorParallelGroup()
    runner_class = ModelRunner
    with ExitStack() as on_failure:
        if rank_info.size > 1:
            from paceline.distributed.launch import start_driver
            from paceline.distributed.model_runner import DriverModelRunner

            tp_group = start_driver(model, options, rank_info, backend)
            runner_class = DriverModelRunner
            on_failure.callback(tp_group.close)
        loaded = load_models(
            checkpoints, options, backend, tp_group, runner_class=runner_class, store=store, max_pages=max_pages
        )
        if disk_cache:
            use_disk_cache(disk_cache, loaded, options)
        runtime = replace(
            assemble(loaded, options, drafter, service, connect), tp_group=tp_group, disk_cache=disk_cache
        )
        _warm_up(runtime.engine)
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
    all_drafters = [*drafters.values(), *filter(None, [drafter])]
    latency_model = measure_latency(runner) if all_drafters or options.verify == "deferred" else None
    view_policy = ViewPolicy(partial(_own_latency_model, runner, latency_model))
    new_view = partial(_new_view, options, target, view_policy, bool(all_drafters))
    draft_service = _draft_service(service, target, runner) if service else None

    traits = runner.backend.traits
    max_num_batched_tokens = batched_tokens_limit(options, runner.backend)
    kv_manager = KvCacheManager(runner.allocator, loaded.offload_pool, max_num_batched_tokens)
    scheduler = Scheduler(
        kv_manager,
        max_num_seqs=options.max_num_seqs or traits.default_max_num_seqs,
        max_num_batched_tokens=max_num_batched_tokens,
        shared_prefill_rows=options.max_num_batched_tokens or traits.shared_prefill_rows or max_num_batched_tokens,
    )
    max_length = min(runner.max_model_len, kv_manager.max_tokens(Footprint()) + 1)  # The last token needs no KV.
    table = runner.backend.new_seat_table(scheduler.max_num_seqs, max_length, runner.vocab_size)
    predictor = latency_model or LatencyModel(1.0, 1.0)
    policy = _policy(options, predictor, scheduler.max_num_seqs, traits.max_draft_tokens)
    aux_layers = tuple(layer for one in all_drafters for layer in one.aux_layers)
    pool, mover = loaded.offload_pool, loaded.offload_mover
    local_sources = {name: one.sources for name, one in drafters.items() if one is not remote}
    engine = Engine(
        table=table,
        scheduler=scheduler,
        speculator=Speculator(
            all_drafters,
            policy,
            local_sources=local_sources,
            table=table,
            backend=runner.backend,
            vocab_size=runner.vocab_size,
            view_policy=view_policy,
            meter=SpeedupMeter(predictor),
        ),
        runner=runner,
        executor=Executor(runner, table, aux_layers, (pool, mover) if pool and mover else None),
        aux_workload=GuardedWorkload(draft_service, "the draft service") if draft_service else NoAuxWorkload(),
    )
    input_processor = RequestFactory(
        target.tokenizer,
        loaded.defaults,
        loaded.adapters,
        new_view=new_view,
        kv_manager=kv_manager,
        vocab_size=runner.vocab_size,
        max_model_len=runner.max_model_len,
    )
    text_engine = TextEngine(engine, target.tokenizer)
    local_drafters = list(local_sources)
    drafting = describe_drafters(local_drafters, remote)
    kv_tokens = kv_manager.max_tokens(new_view(None).footprint)
    return Runtime(
        engine=engine,
        text_engine=text_engine,
        sync_engine=SyncEngine(text_engine),
        input_processor=input_processor,
        loaded=loaded,
        description=describe(loaded, options, drafting, kv_tokens, _threads(options, runner.tp_group.local_ranks)),
        local_drafters=local_drafters,
        latency_model=latency_model,
        remote=remote,
        service=draft_service,
    )


def _warm_up(engine: Engine) -> None:
    runner = engine.runner
    if (logits := warm_up(runner, engine.executor.aux_layers)) is not None:
        engine.table.warm_up(logits, runner.kv_cache.tensors, runner.backend.traits.max_draft_tokens)
    for drafter in engine.speculator.drafters:
        drafter.warm_up(engine.scheduler.max_num_seqs)


def _device(options: EngineOptions) -> str:
    if options.device != "auto":
        return options.device
    return "cuda" if options.backend == "auto" and torch.cuda.is_available() else "cpu"


def _threads(options: EngineOptions, local_ranks: int) -> int:
    return options.threads or max(1, usable_cores() // local_ranks)


def _new_view(
    options: EngineOptions, target: Checkpoint, policy: ViewPolicy, has_drafters: bool, verify: str | None
) -> KvView:
    """`verify` is the request's own setting, if it has one."""
    choose = None if options.refresh_interval else policy.choose
    if (verify or options.verify) == "deferred":
        check_long_context_options(target.source.name, target.kv_layout, options, "deferred")
        return DeferredView(options, choose)
    if (verify or options.verify) != "partial":
        return FullView()
    # With no drafter a seed fixes the text, so no clock may have a say.
    return PartialView(options, choose if has_drafters and options.kv_budget >= DEFAULT_KV_BUDGET else None)


def _own_latency_model(runner: ModelRunner, measured: LatencyModel | None) -> LatencyModel | None:
    """An engine that has measured none at its start does so now, if it has a page to spare for that."""
    if measured:
        return replace(measured)
    return measure_latency(runner) if runner.allocator.pool.available else None


def _policy(options: EngineOptions, latency_model: LatencyModel, num_seats: int, max_draft_tokens: int) -> Policy:
    if options.draft_tokens == "auto":
        return AdaptivePolicy(latency_model, num_seats, max_draft_tokens)
    return FixedPolicy(latency_model, num_seats, int(options.draft_tokens))


def _drafters(loaded: LoadedModels, options: EngineOptions, remote: RemoteDrafter | None) -> dict[str, Drafter]:
    """The drafters by the names that users see. Prompt lookup comes first, since a draft model extends its nodes."""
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
            max_num_batched_tokens=batched_tokens_limit(options, runner.backend),
        )
        name = f"{checkpoint.name} ({checkpoint.inventory.main_format}{', through text' * bool(translation)})"
        drafters[name] = TranslatingDrafter(drafter, translation) if translation else drafter
    elif (head := loaded.draft_head) and (options.draft_model or {"auto", "mtp"} & set(options.draft)):
        drafters[head.name] = _head_drafter(head, ratio, options.draft_branches)
    return drafters


def _head_drafter(head: DraftHead, ratio: float | None, branches: int) -> Drafter:
    traits = head.backend.traits
    unfitted = LatencyModel(0.0, 0.0, head.slot_share, padded_rows=ints(traits.padded_rows))
    latency_model = unfitted.fitted(head.time_pass, traits.probe_rows)
    if isinstance(head, MarkovBlockModel):
        transition_model = replace(unfitted, slot_share=0.0).fitted(head.time_transition, traits.probe_rows)
        return MarkovBlockDrafter(head, latency_model, ratio, branches, transition_model)
    if isinstance(head, DFlashModel):
        return DFlashDrafter(head, latency_model, ratio, branches)
    assert isinstance(head, AutoregressiveHead)
    return Eagle3Drafter(head, latency_model, ratio, branches)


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
    pool = connect(Handshake(hello, cache(lambda: pack_tokenizer(tokenizer_data(target)))))
    pool.greet()
    settings = vocab_size, options.draft_mode, fanout, _context_ratio(options)
    return RemoteDrafter(pool, *settings, is_asynchronous=loaded.models[0].backend.traits.is_asynchronous)


def _draft_service(service: ServiceOptions, target: Checkpoint, runner: ModelRunner) -> DraftService:
    from paceline.draft_service.service import DraftService
    from paceline.draft_service.vocabularies import Vocabularies

    vocabularies = Vocabularies(target.tokenizer.fingerprint, partial(tokenizer_data, target))
    return DraftService(service, runner, target.source.name, vocabularies, measure_latency(runner))


def _context_ratio(options: EngineOptions) -> float | None:
    return None if options.draft_context_ratio == "auto" else float(options.draft_context_ratio)
