"""The CUDA back end's operations. activations.py says what they take and give."""

import math
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from paceline.backends import kv_formats
from paceline.backends.cuda import lora as lora_ops
from paceline.backends.cuda import products, sampler, weights
from paceline.backends.cuda.activations import Gated, Sum, Values, added, computed, in_float32, rounded
from paceline.backends.cuda.device import Device, InterpretedDevice
from paceline.backends.cuda.graphs import MAX_ROWS, CudaGraphRunner, decode_passes, padded_count
from paceline.backends.cuda.grower import CudaGrower
from paceline.backends.cuda.kernels import kv, sampling
from paceline.backends.cuda.kernels.common import INTERPRETED
from paceline.backends.cuda.kernels.convolution import convolve
from paceline.backends.cuda.kernels.delta_rule import DeltaNetWeights, stored_shape
from paceline.backends.cuda.kernels.elementwise import RmsNorm, Update
from paceline.backends.cuda.kernels.kv import LayerAttention
from paceline.backends.cuda.kernels.matmul import look_up
from paceline.backends.cuda.kernels.routing import Groups
from paceline.backends.cuda.libraries import Libraries
from paceline.backends.cuda.offload import PinnedMover, PinnedStore
from paceline.backends.cuda.plan import Plan
from paceline.backends.cuda.seat_table import CudaSeatTable, table_bytes
from paceline.backends.cuda.weights import Weight
from paceline.backends.growth import AttentionGroup, DraftProgram
from paceline.backends.handles import HostIndices
from paceline.backends.interfaces.device import DeviceOps, Traits
from paceline.backends.interfaces.kv_memory import KvMemory, KvStore
from paceline.backends.interfaces.lora import LoraOps
from paceline.backends.interfaces.operations import ModelOps
from paceline.backends.interfaces.sampling import SamplingOps
from paceline.backends.lora import LoraPart
from paceline.backends.sampling import Logprobs, Rankings, SampleBatch
from paceline.backends.segments import Ints, SegmentBatch
from paceline.backends.shapes import Activation, DeltaNetShape, KvShape, LinearShape, LinearSource, Rope, Routing
from paceline.errors import OptionError

_MIN_CAPABILITY = (8, 0)  # Ampere, the first generation with bfloat16
_TRAITS = Traits(
    default_max_num_batched_tokens=2048,
    default_max_num_seqs=256,
    default_max_kv_bytes=sys.maxsize,
    workspace_bytes=2 * 2**30,
    num_probe_rows=64,
    num_probe_pages=2**14,
    keeps_fp8=True,
    kv_follows_weights=True,
    is_asynchronous=True,
    max_draft_tokens=63,  # with the request's own row, that fills a recorded size
    probe_rows=(1, 16, 64, 128, 256, 512, 1024),
    padded_rows=(0, *map(padded_count, range(1, MAX_ROWS + 1))),
)
_INTERPRETER_TRAITS = replace(_TRAITS, workspace_bytes=2**28, num_probe_rows=16, num_probe_pages=4, probe_rows=(1, 16))
_GRAPH_MEMORY_SHARE = 0.5  # Graphs keep their own activations, of passes that are at most half as large as the worst.


class CudaBackend(
    ModelOps[Values, Weight, Weight, RmsNorm, LayerAttention, DeltaNetWeights, Tensor, Plan, Tensor],
    LoraOps[Values, Weight, RmsNorm, Tensor, Plan, lora_ops.Lora, Groups | None],
    KvMemory[Tensor, Plan, Tensor],
    SamplingOps[Tensor, Tensor],
    DeviceOps[Values, Any],
):
    """Runs on GPU number `index`, or on the CPU in Triton's interpreter if TRITON_INTERPRET is set.

    `notify` is told of work that cannot take its fastest kernel.
    """

    _rank: sampler.Ranker = staticmethod(sampling.rank)

    def __init__(self, index: int = 0, notify: Callable[[str], None] = lambda notice: None) -> None:
        self._device = InterpretedDevice() if INTERPRETED else _open_gpu(index)
        self.name = f"Triton ({self._device.name})"
        self.traits = replace(_INTERPRETER_TRAITS if INTERPRETED else _TRAITS, has_fp8=self._device.has_fp8)
        self.device = self._device.torch
        self._libraries = Libraries(self._device, notify)

    def free_bytes(self, local_ranks: int) -> int:
        return self._device.free_bytes()

    def total_bytes(self, local_ranks: int) -> int:
        return self._device.total_bytes()

    def linear_bytes(self, shape: LinearShape) -> int:
        return self.linears_bytes([shape])

    def linears_bytes(self, shapes: Sequence[LinearShape], num_experts: int = 0) -> int:
        stacks = self._libraries.expected(weights.stacks_for(self._device, shapes, num_experts))
        return sum(stack.num_bytes for stack in stacks) * max(num_experts, 1)

    def page_bytes(self, shape: KvShape) -> int:
        return kv_formats.page_bytes(stored_shape(shape))

    def prepare_linears(self, projections: Iterable[tuple[Sequence[LinearShape], int]]) -> None:
        self._libraries.check(chain.from_iterable(weights.stacks_for(self._device, *one) for one in projections))

    def new_linear(self, shape: LinearShape, rows: Iterable[Tensor], bias: Tensor | None = None) -> Weight:
        return self._pack([shape], 0, [rows], bias)

    def new_linears(self, sources: Sequence[LinearSource]) -> list[Weight]:
        shapes, rows, biases = zip(*sources, strict=True)
        return [self._pack(shapes, 0, [chain(*rows)], None if biases[0] is None else torch.cat(biases))]

    def new_experts(
        self, shape: LinearShape, matrices: Sequence[Iterable[Tensor]], biases: Tensor | None = None
    ) -> Weight:
        return self._pack([shape], len(matrices), matrices, biases)

    def new_lora(self, weight: Weight, adapters: Sequence[Sequence[LoraPart]]) -> lora_ops.Lora:
        return lora_ops.pack(self._device, weight, adapters)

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
        sinks: Tensor | None = None,
    ) -> LayerAttention:
        return LayerAttention(
            scale=float(scale),
            rope_frequencies=None if rope is None else self._device.upload(np.array(rope.frequencies, np.float32)),
            rope=rope or Rope(()),
            query_norm=query_norm,
            key_norm=key_norm,
            value_norm=value_norm,
            is_causal=is_causal,
            sinks=None if sinks is None else sinks.to(self.device, torch.float32) * math.log2(math.e),
        )

    def new_cache(self, shape: KvShape, pages: int) -> Tensor:
        return kv_formats.new_cache(stored_shape(shape), pages, self._device.empty)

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
        has_cudnn = partial(self._libraries.has_cudnn, cache, num_heads)
        return Plan(self._device, cache, segments, num_heads, sliding_window, has_cudnn=has_cudnn)

    def new_runner(self) -> CudaGraphRunner:
        return CudaGraphRunner(self._device)

    def new_grower(self, model: DraftProgram) -> CudaGrower:
        return CudaGrower(self._device, self._rank, model, model.program(cast(ModelOps, self)))

    def warm_up_passes(self, groups: Sequence[AttentionGroup[Any]], logit_counts: range) -> list[tuple[int, int, int]]:
        return decode_passes(groups, self._device.max_warm_up_rows, logit_counts)

    def workspace_bytes(self, worst_pass: Callable[[], None]) -> int:
        return max(self.traits.workspace_bytes, round((1 + _GRAPH_MEMORY_SHARE) * self._device.peak_bytes(worst_pass)))

    def drop_recordings(self) -> None:
        self._device.drop_recordings()

    def embed(self, table: Weight, token_ids: HostIndices | Tensor) -> Tensor:
        return self.embed_part(table, token_ids, range(sys.maxsize))

    def embed_part(self, table: Weight, token_ids: HostIndices | Tensor, token_range: range) -> Tensor:
        assert table.table, "the matrix's shape does not say that it is an embedding"
        return look_up(table.table, table.num_inputs, self._indices(token_ids), token_range.start)

    def take_rows(self, x: Values, rows: HostIndices | Tensor) -> Tensor:
        return computed(x).index_select(0, self._indices(rows))

    def stack_rows(self, parts: Sequence[Values]) -> Tensor:
        return torch.cat(list(map(computed, parts)))

    def join_columns(self, parts: Sequence[Values]) -> Tensor:
        return torch.cat(list(map(computed, parts)), dim=1)

    def scatter_columns(self, x: Values, columns: HostIndices | Tensor, width: int) -> Tensor:
        x = in_float32(x)
        return x.new_full((len(x), width), -math.inf).index_copy_(1, self._indices(columns), x)

    def take_columns(self, x: Values, columns: range) -> Tensor:
        return computed(x)[:, columns.start : columns.stop].contiguous()

    def normalize(self, x: Values, norm: RmsNorm | None, residual: Values | None = None) -> Values:
        if norm is None:
            return x
        if residual is not None:
            x = computed(x)
            if len(norm.weight) == x.shape[1]:
                return Sum(computed(residual), Update(x, norm))
        return added(rounded(x, norm, torch.float32).values, residual)

    def scale(self, x: Values, factor: float, residual: Values | None = None) -> Tensor:
        x = in_float32(x)
        return x * factor if residual is None else torch.add(computed(residual), x, alpha=factor)

    def gate(self, gates: Values, x: Values, activation: Activation, residual: Values | None = None) -> Values:
        return added(Gated(computed(gates), computed(x), activation), residual)

    def soft_cap(self, x: Values, cap: float) -> Tensor:
        return (in_float32(x) / cap).tanh_().mul_(cap)

    def multiply(self, x: Values, y: Values) -> Tensor:
        return in_float32(x) * computed(y)

    def keep_largest(self, x: Values, count: int) -> Tensor:
        x = in_float32(x)
        return torch.where(x < x.topk(count).values[:, -1:], -math.inf, x)

    def convolve(
        self, x: Values, changes: Values, base: Values, taps: range, plan: Plan, residual: Values | None = None
    ) -> Values:
        row_segments = plan.filled_layout().row_segments
        return added(convolve(computed(x), computed(changes), computed(base), taps, row_segments), residual)

    def linear(self, x: Values, weight: Weight, norm: RmsNorm | None = None, residual: Values | None = None) -> Values:
        return products.linear(self._device, x, weight, norm, residual)

    def row_adapters(self, plan: Plan, num_adapters: int, rows: HostIndices | Tensor | None = None) -> Groups | None:
        return lora_ops.row_adapters(plan.filled_layout(), num_adapters, None if rows is None else self._indices(rows))

    def lora_linear(
        self,
        x: Values,
        lora: lora_ops.Lora,
        adapters: Groups | None,
        norm: RmsNorm | None = None,
        residual: Values | None = None,
    ) -> Values:
        return lora_ops.linear(self._device, x, lora, adapters, norm, residual)

    def mix_experts(
        self,
        x: Values,
        router_logits: Values,
        routing: Routing,
        gate_up: Weight,
        down: Weight,
        residual: Values | None = None,
        expert_scales: Values | None = None,
    ) -> Values:
        scales = None if expert_scales is None else computed(expert_scales)
        return products.mix_experts(self._device, x, router_logits, routing, gate_up, down, residual, scales)

    def attend(self, qkv: Values, plan: Plan, layer: int, attention: LayerAttention) -> Tensor:
        return plan.attend(computed(qkv), layer, attention)

    def write_kv(self, kv: Values, plan: Plan, layer: int, attention: LayerAttention) -> None:
        plan.write_kv(computed(kv), layer, attention)

    def delta_rule(self, x: Values, plan: Plan, layer: int, net: DeltaNetWeights, states: Tensor) -> Tensor:
        return plan.delta_rule(computed(x), layer, net, states)

    def chosen_blocks(self, plan: Plan, segment: int, layer: int) -> NDArray[np.int32]:
        return plan.chosen_blocks(segment, layer)

    def copy_slots(self, cache: Tensor, sources: Ints, targets: Ints) -> None:
        kv.copy_slots(cache, self._device.upload(np.stack([sources, targets])))

    def sample(self, logits: Tensor, vocab_size: int, batch: SampleBatch, count: int, spread: float) -> Rankings:
        uploaded = sampler.UploadedBatch(self._device, vocab_size, batch)
        return sampler.start_rankings(self._device, *self._rank(logits, vocab_size, uploaded.draws, count, spread))()

    def new_seat_table(self, num_seats: int, max_length: int, vocab_size: int) -> CudaSeatTable:
        return CudaSeatTable(self._device, self._rank, num_seats, max_length, vocab_size)

    def seat_table_bytes(self, num_seats: int, max_length: int) -> int:
        return table_bytes(num_seats, max_length)

    def logprobs(self, logits: Tensor, rows: Ints, tokens: Ints, num_top: int) -> Logprobs:
        return sampler.logprobs(self._device, logits, rows, tokens, num_top)

    def beside_queue(self) -> AbstractContextManager[object]:
        return self._device.beside_queue()

    def mark_time(self) -> Any:
        return self._device.mark_time()

    def seconds_between(self, start: Any, end: Any) -> float:
        return self._device.seconds_between(start, end)

    def from_host(self, values: NDArray[np.float32]) -> Tensor:
        return self._device.upload(np.ascontiguousarray(values))

    def to_host(self, x: Values) -> NDArray[np.float32]:
        return self._device.download(in_float32(x))

    def to_tensor(self, x: Values) -> Tensor:
        return in_float32(x)

    def from_tensor(self, values: Tensor) -> Tensor:
        return values

    def synchronize(self) -> None:
        self._device.synchronize()

    def _pack(
        self, shapes: Sequence[LinearShape], num_experts: int, matrices: Sequence[Iterable[Tensor]], bias: Tensor | None
    ) -> Weight:
        stacks = self._libraries.checked(weights.stacks_for(self._device, shapes, num_experts))
        return weights.pack(self._device, shapes[0], stacks, matrices, bias)

    def _indices(self, values: HostIndices | Tensor) -> Tensor:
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
