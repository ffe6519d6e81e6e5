"""Assembles an engine from options. The one place that names concrete back ends, drafters, policies and views."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING

import torch

from paceline.backends.protocol import Backend
from paceline.backends.reference import ReferenceBackend
from paceline.config import EngineOptions
from paceline.distributed.rank import RankInfo
from paceline.distributed.shard import TensorParallelGroup
from paceline.engine.aux_workload import NoAuxWorkload
from paceline.engine.engine import Engine
from paceline.engine.input_processor import InputProcessor
from paceline.engine.model_runner import ModelRunner
from paceline.engine.scheduler import Scheduler
from paceline.engine.sync_engine import SyncEngine
from paceline.errors import OptionError
from paceline.kv_cache.manager import KvCacheManager
from paceline.kv_cache.partial.full_view import FullView
from paceline.kv_cache.partial.partial_view import PartialView
from paceline.kv_cache.partial.protocol import KvView
from paceline.loader.loading import Loaded, find, load
from paceline.spec_decode.drafters.draft_model import ModelDrafter
from paceline.spec_decode.drafters.eagle3 import Eagle3Drafter
from paceline.spec_decode.drafters.lookup import LookupDrafter
from paceline.spec_decode.drafters.merged import MergedDrafter
from paceline.spec_decode.policy.latency_model import LatencyModel
from paceline.spec_decode.policy.policies import AdaptivePolicy, FixedPolicy, Policy
from paceline.spec_decode.protocol import Drafter
from paceline.spec_decode.speculator import Speculator
from paceline.utils.progress import Reporter
from paceline.utils.resources import usable_cores

# What needs Triton, the compiled kernels, ZeroMQ or msgspec is imported where it is used: a machine may lack them.
if TYPE_CHECKING:
    from paceline.spec_decode.remote.client.drafter import RemoteDrafter
    from paceline.spec_decode.remote.client.pool import DrafterPool
    from paceline.spec_decode.remote.server.service import DraftService
    from paceline.spec_decode.remote.server.sessions import ServiceOptions
    from paceline.spec_decode.remote.wire import Hello

    Connect = Callable[[Hello], DrafterPool]


@dataclass(frozen=True)
class Runtime:
    engine: Engine
    sync_engine: SyncEngine
    input_processor: InputProcessor
    loaded: Loaded
    description: str
    local_drafters: list[str]
    latency_model: LatencyModel | None  # of the target's passes; kept only where there is a drafter
    remote: RemoteDrafter | None
    service: DraftService | None
    tp_group: TensorParallelGroup = field(default_factory=TensorParallelGroup)  # only of the engine that started them

    @property
    def models(self) -> list[ModelRunner]:
        """The target, then any draft model."""
        return self.loaded.models

    def close(self) -> None:
        self.sync_engine.close()
        if self.remote:
            self.remote.close()
        if self.loaded.offload_pool:
            self.loaded.offload_pool.store.close()
        self.tp_group.close()


def build(
    model: str,
    options: EngineOptions,
    drafter: Drafter | None = None,
    service: ServiceOptions | None = None,
    connect: Connect | None = None,
) -> Runtime:
    """A `drafter` takes the place of those that the options name, and `connect` that of their addresses."""
    if options.draft_key:  # a bad file is reported before the long load
        from paceline.spec_decode.remote.keys import read_keys

        read_keys(options.draft_key)
    options = replace(options, device=_device(options), draft=("none",) if drafter else options.draft)
    rank_info = RankInfo.find(options.tensor_parallel_size)
    backend = new_backend(options, rank_info)
    found, tp_group, kind = find(model, options, backend), TensorParallelGroup(), ModelRunner
    with ExitStack() as on_failure:
        if rank_info.size > 1:
            from paceline.distributed.launch import start_driver
            from paceline.distributed.model_runner import DriverModelRunner

            tp_group, kind = start_driver(model, options, rank_info, backend), DriverModelRunner
            on_failure.callback(tp_group.close)
        loaded = load(found, options, backend, tp_group, kind)
        runtime = replace(assemble(loaded, options, drafter, service, connect), tp_group=tp_group)
        loaded.models[0].warm_up(runtime.engine.speculator.aux_layers)
        for small in loaded.models[1:]:
            small.warm_up()
        on_failure.pop_all()
    Reporter(options.quiet).notice(runtime.description)
    return runtime


def new_backend(options: EngineOptions, rank_info: RankInfo) -> Backend:
    if options.device == "cuda":
        if not find_spec("triton"):
            raise OptionError("a GPU needs Triton; pip install 'paceline[cuda]', or use device cpu", "device")
        from paceline.backends.cuda.backend import CudaBackend

        return CudaBackend(rank_info.local_rank)
    if options.backend == "reference":
        return ReferenceBackend()
    from paceline.backends.cpu.backend import CpuBackend

    return CpuBackend(_threads(options, rank_info.local_size), options.backend)


def assemble(
    loaded: Loaded,
    options: EngineOptions,
    drafter: Drafter | None = None,
    service: ServiceOptions | None = None,
    connect: Connect | None = None,
) -> Runtime:
    """Several engines may share what is loaded, if they take turns."""
    target, model = loaded.checkpoints[0], loaded.models[0]
    drafts = options.draft_tokens != 0
    remote = _remote_drafter(loaded, options, connect) if drafts and (connect or options.draft_addresses) else None
    drafters = _drafters(loaded, options, remote) if drafts else {}
    if drafters:
        drafter = MergedDrafter(*drafters.values()) if len(drafters) > 1 else next(iter(drafters.values()))
    latency_model = _measure_latency(model, min(model.time_attending() for _ in range(3))) if drafter else None
    aux_workload = None
    if service:
        from paceline.spec_decode.remote.server.service import DraftService

        aux_workload = DraftService(
            service, model, target.source.name, target.tokenizer.fingerprint, _measure_latency(model)
        )
    step_rows = options.max_num_batched_tokens or model.backend.traits.default_max_num_batched_tokens
    kv_manager = KvCacheManager(model.allocator, loaded.offload_pool, step_rows)
    policy = _policy(options, latency_model or LatencyModel(1.0, 1.0))
    engine = Engine(
        scheduler=Scheduler(kv_manager, max_num_seqs=options.max_num_seqs, max_num_batched_tokens=step_rows),
        speculator=Speculator(
            drafter, policy, kv_manager=kv_manager, backend=model.backend, vocab_size=model.vocab_size
        ),
        runner=model,
        aux_workload=aux_workload or NoAuxWorkload(),
    )
    new_view = partial(_view, options)
    max_model_len, kv_tokens = model.max_model_len, kv_manager.max_tokens(new_view(None).footprint)
    input_processor = InputProcessor(
        target.tokenizer,
        loaded.defaults,
        new_view=new_view,
        kv_manager=kv_manager,
        vocab_size=model.vocab_size,
        max_model_len=max_model_len,
    )

    description = f"{target.source.name}: {target.weight_format}, {_describe_hardware(model, options)}, "
    description += f"drafting with {' and '.join(drafters)}" if drafters else "no drafter"
    if options.verify == "partial":
        description += f", partial verification with a budget of {options.kv_budget:,}"
    if kv_tokens < max_model_len:
        description += f"; the KV cache holds {kv_tokens:,} tokens of the context's {max_model_len:,}"
    local = [name for name, one in drafters.items() if one is not remote]
    return Runtime(
        engine, SyncEngine(engine), input_processor, loaded, description, local, latency_model, remote, aux_workload
    )


def _device(options: EngineOptions) -> str:
    if options.device != "auto":
        return options.device
    return "cuda" if options.backend == "auto" and torch.cuda.is_available() else "cpu"


def _threads(options: EngineOptions, local_ranks: int) -> int:
    return options.threads or max(1, usable_cores() // local_ranks)


def _describe_hardware(model: ModelRunner, options: EngineOptions) -> str:
    tp_group, words = model.decoder.tp_group, f"{model.backend.name} kernels"
    if model.backend.device.type == "cpu":
        threads = _threads(options, tp_group.local_ranks)
        words += f", {threads} thread{'s' * (threads > 1)}"
    return words + f" on each of {tp_group.shard.size} ranks" * (tp_group.shard.size > 1)


def _view(options: EngineOptions, verify: str | None) -> KvView:
    return PartialView(options) if (verify or options.verify) == "partial" else FullView()


def _policy(options: EngineOptions, latency_model: LatencyModel) -> Policy:
    return (
        AdaptivePolicy(latency_model)
        if options.draft_tokens == "auto"
        else FixedPolicy(int(options.draft_tokens), latency_model)
    )


def _drafters(loaded: Loaded, options: EngineOptions, remote: RemoteDrafter | None) -> dict[str, Drafter]:
    """By name, the quick one first."""
    drafters: dict[str, Drafter] = {"prompt lookup": LookupDrafter()} if {"auto", "lookup"} & set(options.draft) else {}
    vocab_size, ratio = loaded.models[0].vocab_size, _context_ratio(options)
    if remote:
        drafters[", ".join(options.draft_addresses) or "remote drafters"] = remote
    elif len(loaded.models) > 1 and (options.draft_model or "auto" in options.draft):
        small, model = loaded.checkpoints[1], loaded.models[1]
        name = f"{small.source.name} ({small.weight_format})"
        drafters[name] = ModelDrafter(model, vocab_size, _measure_latency(model), ratio, options.draft_branches)
    elif (head := loaded.head) and options.draft_model:
        latency_model = LatencyModel.measure(head.time_pass, head.slot_share)
        drafters[head.name] = Eagle3Drafter(head, latency_model, ratio, options.draft_branches)
    return drafters


def _remote_drafter(loaded: Loaded, options: EngineOptions, connect: Connect | None) -> RemoteDrafter:
    from paceline.spec_decode.remote.client.drafter import RemoteDrafter
    from paceline.spec_decode.remote.client.pool import DrafterPool
    from paceline.spec_decode.remote.keys import read_keys
    from paceline.spec_decode.remote.wire import Hello

    vocab_size, fanout = (
        loaded.models[0].vocab_size,
        None if options.draft_fanout == "auto" else int(options.draft_fanout),
    )
    connect = connect or partial(DrafterPool, options.draft_addresses, read_keys(options.draft_key))
    links = connect(Hello(loaded.checkpoints[0].tokenizer.fingerprint, vocab_size))
    links.greet()
    return RemoteDrafter(links, vocab_size, options.draft_mode, fanout, _context_ratio(options))


def _context_ratio(options: EngineOptions) -> float | None:
    return None if options.draft_context_ratio == "auto" else float(options.draft_context_ratio)


def _measure_latency(model: ModelRunner, slot_row_seconds: float = 0.0) -> LatencyModel:
    return LatencyModel.measure(model.time_pass, model.slot_share, slot_row_seconds)
