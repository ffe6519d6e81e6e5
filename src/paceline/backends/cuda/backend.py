"""The CUDA back end's operations.

Activations are tensors on the device. They are float32, except where only a matrix product will read them.
"""

import math
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from paceline.backends import kv_formats
from paceline.backends.cuda import sampler, weights
from paceline.backends.cuda.device import Device, InterpretedDevice
from paceline.backends.cuda.graphs import MAX_ROWS, CudaGraphRunner, decode_passes, padded_count
from paceline.backends.cuda.grower import CudaGrower
from paceline.backends.cuda.kernels import kv
from paceline.backends.cuda.kernels import outcome as outcome_kernels
from paceline.backends.cuda.kernels.common import INTERPRETED
from paceline.backends.cuda.kernels.delta_rule import DeltaNetWeights
from paceline.backends.cuda.kernels.elementwise import RmsNorm, gate, rms_norm
from paceline.backends.cuda.kernels.kv import LayerAttention
from paceline.backends.cuda.offload import PinnedMover, PinnedStore
from paceline.backends.cuda.plan import Plan
from paceline.backends.cuda.verification import Verification, outcome_records
from paceline.backends.cuda.weights import Weight
from paceline.backends.growth import AttentionGroup, DraftProgram
from paceline.backends.outcome import Outcome
from paceline.backends.protocol import (
    Activation,
    Backend,
    DeltaNetShape,
    Indices,
    KvShape,
    KvStore,
    LinearShape,
    Rope,
    Routing,
    TimeMark,
    Traits,
)
from paceline.backends.sampling import Logprobs, Rankings, SampleBatch
from paceline.backends.segments import Ints, SegmentBatch, TreeSlots
from paceline.errors import OptionError

_MIN_CAPABILITY = (8, 0)  # Ampere, the first generation with bfloat16
_TRAITS = Traits(
    default_max_num_batched_tokens=2048,
    default_max_num_seqs=256,
    default_max_kv_bytes=sys.maxsize,
    workspace_bytes=2 * 2**30,
    num_probe_rows=64,
    num_probe_pages=2**14,
    kv_follows_weights=True,
    is_asynchronous=True,
    max_draft_tokens=63,  # with the request's own row, that fills a recorded size
    probe_rows=(1, 16, 64, 128, 256, 512, 1024),
    padded_rows=(0, *map(padded_count, range(1, MAX_ROWS + 1))),
)
_INTERPRETER_TRAITS = replace(_TRAITS, workspace_bytes=2**28, num_probe_rows=16, num_probe_pages=4, probe_rows=(1, 16))
_GRAPH_MEMORY_SHARE = 0.5  # Graphs keep their own activations, of passes that are at most half as large as the worst.


class CudaBackend(Backend):
    """Runs on GPU number `index`, or on the CPU in Triton's interpreter if TRITON_INTERPRET is set."""

    def __init__(self, index: int = 0) -> None:
        self._device = InterpretedDevice() if INTERPRETED else _open_gpu(index)
        self.name = f"Triton ({self._device.name})"
        self.traits = replace(_INTERPRETER_TRAITS if INTERPRETED else _TRAITS, has_fp8=self._device.has_fp8)
        self.device = self._device.torch

    def free_bytes(self, local_ranks: int) -> int:
        return self._device.free_bytes()

    def linear_bytes(self, shape: LinearShape) -> int:
        return weights.weight_bytes(shape)

    def page_bytes(self, shape: KvShape) -> int:
        return kv_formats.page_bytes(shape)

    def new_linear(self, shape: LinearShape, rows: Iterable[Tensor], bias: Tensor | None = None) -> Weight:
        bias = None if bias is None else bias.to(self.device, torch.float32)
        return Weight(weights.pack(self._device, shape, [rows]), shape.inputs, bias, shape.activation)

    def new_experts(self, shape: LinearShape, matrices: Sequence[Iterable[Tensor]]) -> Weight:
        return Weight(weights.pack(self._device, shape, matrices), shape.inputs, None, shape.activation)

    def new_norm(self, weight: Tensor, epsilon: float) -> RmsNorm:
        return RmsNorm(weight.to(self.device, torch.float32).contiguous(), float(epsilon))

    def new_attention(
        self,
        *,
        scale: float,
        rope: Rope | None,
        query_norm: RmsNorm | None,
        key_norm: RmsNorm | None,
        value_norm: RmsNorm | None = None,
        is_causal: bool = True,
    ) -> LayerAttention:
        return LayerAttention(
            scale=float(scale),
            rope_frequencies=None if rope is None else self._device.upload(np.array(rope.frequencies, np.float32)),
            rope=rope or Rope(()),
            query_norm=query_norm,
            key_norm=key_norm,
            value_norm=value_norm,
            is_causal=is_causal,
        )

    def new_cache(self, shape: KvShape, pages: int) -> Tensor:
        return kv_formats.new_cache(shape, pages, self._device.empty)

    def cache_memory(self, cache: Tensor) -> Tensor:
        return kv_formats.cache_bytes(cache)

    def state_memory(self, states: Tensor) -> Tensor:
        return states.flatten(1).view(torch.uint8)

    def new_delta_net(
        self, shape: DeltaNetShape, conv: Tensor, decay_rates: Tensor, decay_biases: Tensor
    ) -> DeltaNetWeights:
        tensors = conv.flip(1).T, decay_rates, decay_biases
        return DeltaNetWeights(shape, *(values.to(self.device, torch.float32).contiguous() for values in tensors))

    def new_states(self, shape: DeltaNetShape, num_layers: int, count: int) -> Tensor:
        return self._device.empty(count, num_layers, shape.num_value_heads, shape.key_dim, shape.value_dim)

    def new_indices(self, values: NDArray[np.int32]) -> Tensor:
        return self._indices(values)

    def new_store(self, place: str) -> PinnedStore:
        if place != "cpu":
            raise OptionError("kv_offload must be cpu for a model on a GPU; a folder is for one on a CPU", "kv_offload")
        return PinnedStore(self._device)

    def new_mover(self, cache: Tensor, store: KvStore) -> PinnedMover:
        assert isinstance(store, PinnedStore)
        return PinnedMover(self._device, cache, store)

    def plan(self, cache: Tensor, segments: SegmentBatch, *, num_heads: int, sliding_window: int | None = None) -> Plan:
        segments.check_sliding_window(sliding_window)
        return Plan(self._device, cache, segments, num_heads=num_heads, sliding_window=sliding_window)

    def new_runner(self) -> CudaGraphRunner:
        return CudaGraphRunner(self._device)

    def new_grower(self, model: DraftProgram) -> CudaGrower:
        return CudaGrower(self._device, model, model.program(self))

    def warm_up_passes(self, groups: Sequence[AttentionGroup]) -> list[tuple[int, int]]:
        return decode_passes(groups, self._device.max_warm_up_rows)

    def warm_up_kernels(self) -> None:
        outcome_kernels.warm_up(self._device.empty(1, dtype=torch.int64))

    def workspace_bytes(self, worst_pass: Callable[[], None]) -> int:
        return max(self.traits.workspace_bytes, round((1 + _GRAPH_MEMORY_SHARE) * self._device.peak_bytes(worst_pass)))

    def drop_recordings(self) -> None:
        self._device.drop_recordings()

    def embed(self, table: Weight, token_ids: Indices) -> Tensor:
        return weights.look_up(table, self._indices(token_ids))

    def embed_part(self, table: Weight, token_ids: Indices, token_range: range) -> Tensor:
        table_rows = self._indices(token_ids) - token_range.start
        clipped = table_rows.clamp(0, len(token_range) - 1)
        return weights.look_up(table, clipped).masked_fill_((table_rows != clipped)[:, None], 0)

    def take_rows(self, x: Tensor, rows: Indices) -> Tensor:
        return x.index_select(0, self._indices(rows))

    def take_outcome_rows(self, x: Tensor, outcome: Outcome) -> Tensor:
        return self.take_rows(x, outcome_kernels.target_rows(outcome_records(outcome), int(outcome.max_tokens.sum())))

    def stack_rows(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts))

    def join_columns(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), dim=1)

    def scatter_columns(self, x: Tensor, columns: Indices, width: int) -> Tensor:
        return x.new_full((len(x), width), -math.inf).index_copy_(1, self._indices(columns), x)

    def take_columns(self, x: Tensor, columns: range) -> Tensor:
        return x[:, columns.start : columns.stop].contiguous()

    def normalize(self, x: Tensor, norm: RmsNorm | None, residual: Tensor | None = None) -> Tensor:
        if norm is None:
            return x
        normed = rms_norm(x, norm, torch.float32)
        return normed if residual is None else normed.add_(residual)

    def scale(self, x: Tensor, factor: float, residual: Tensor | None = None) -> Tensor:
        return x * factor if residual is None else torch.add(residual, x, alpha=factor)

    def gate(self, gates: Tensor, x: Tensor, activation: Activation, residual: Tensor | None = None) -> Tensor:
        gated = gate(torch.cat([gates.expand_as(x), x], dim=1), activation, torch.float32)
        return gated if residual is None else gated.add_(residual)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return (x / cap).tanh_().mul_(cap)

    def linear(self, x: Tensor, weight: Weight, norm: RmsNorm | None = None, residual: Tensor | None = None) -> Tensor:
        return weights.linear(self._device, x, weight, norm, residual)

    def mix_experts(
        self,
        x: Tensor,
        router_logits: Tensor,
        routing: Routing,
        gate_up: Weight,
        down: Weight,
        residual: Tensor | None = None,
        expert_scales: Tensor | None = None,
    ) -> Tensor:
        mixed = weights.mix_experts(self._device, x, router_logits, routing, gate_up, down, expert_scales)
        return mixed if residual is None else residual + mixed

    def attend(self, qkv: Tensor, plan: Plan, layer: int, attention: LayerAttention) -> Tensor:
        return plan.attend(qkv, layer, attention)

    def write_kv(self, kv: Tensor, plan: Plan, layer: int, attention: LayerAttention) -> None:
        plan.write_kv(kv, layer, attention)

    def delta_rule(self, x: Tensor, plan: Plan, layer: int, net: DeltaNetWeights, states: Tensor) -> Tensor:
        return plan.delta_rule(x, layer, net, states)

    def chosen_blocks(self, plan: Plan, segment: int, layer: int) -> NDArray[np.int32]:
        return plan.chosen_blocks(segment, layer)

    def copy_slots(self, cache: Tensor, sources: Ints, targets: Ints) -> None:
        kv.copy_slots(cache, self._device.upload(np.stack([sources, targets])))

    def sample(self, logits: Tensor, vocab_size: int, batch: SampleBatch, count: int, spread: float) -> Rankings:
        return self.start_sample(logits, vocab_size, batch, count, spread)()

    def start_sample(
        self, logits: Tensor, vocab_size: int, batch: SampleBatch, count: int, spread: float
    ) -> Callable[[], Rankings]:
        return sampler.start_sample(self._device, logits, vocab_size, batch, count, spread)

    def verify(
        self,
        logits: Tensor,
        vocab_size: int,
        batch: SampleBatch,
        caches: Sequence[Tensor],
        slots: TreeSlots,
        window_caches: Sequence[Tensor] = (),
    ) -> Verification:
        return sampler.verify(
            self._device,
            logits,
            vocab_size,
            batch,
            [(caches, slots), (window_caches, slots.windowed())] if window_caches else [(caches, slots)],
        )

    def logprobs(self, logits: Tensor, rows: Ints, tokens: Ints, num_top: int) -> Logprobs:
        return sampler.logprobs(self._device, logits, rows, tokens, num_top)

    def mark_time(self) -> TimeMark:
        return self._device.mark_time()

    def seconds_between(self, start: TimeMark, end: TimeMark) -> float:
        return self._device.seconds_between(start, end)

    def from_host(self, values: NDArray[np.float32]) -> Tensor:
        return self._device.upload(np.ascontiguousarray(values))

    def to_host(self, x: Tensor) -> NDArray[np.float32]:
        return self._device.download(x.float())

    def to_tensor(self, x: Tensor) -> Tensor:
        return x

    def from_tensor(self, values: Tensor) -> Tensor:
        return values

    def synchronize(self) -> None:
        self._device.synchronize()

    def _indices(self, values: Indices) -> Tensor:
        return values if isinstance(values, Tensor) else self._device.upload(np.array(values, np.int64))


def _open_gpu(index: int) -> Device:
    if index >= (count := torch.cuda.device_count()):
        raise OptionError(
            f"this host has {count} GPUs, too few for its ranks; lower tensor_parallel_size"
            if count
            else "torch finds no CUDA device; install a CUDA build of it, or use device cpu",
            "device",
        )
    if torch.cuda.get_device_capability(index) < _MIN_CAPABILITY:
        raise OptionError(f"{torch.cuda.get_device_name(index)} is older than Ampere; use device cpu", "device")
    return Device(index)
