"""The back end over the C++ kernels. A row's results are bit-identical in any batch and on any thread count."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from paceline.backends.cpu import _kernels
from paceline.backends.cpu._kernels import Activation, Attention, AttentionPlan, Format, KvCache, Matrix, Norm, Weight
from paceline.backends.host import HostBackend
from paceline.backends.protocol import NO_TOKEN, KvShape, LinearShape, Ranking, Rope, Routing, SampleSpec, Segment
from paceline.errors import OptionError

_SOURCE_FORMATS = {torch.float32: Format.float32, torch.float16: Format.float16, torch.bfloat16: Format.bfloat16}
# A pass this large returns to Python after each layer, so that Ctrl-C is heard.
_INTERRUPTIBLE_ROWS = 64


class CpuBackend(HostBackend):
    def __init__(self, threads: int, instruction_set: str = "auto") -> None:
        runnable = _kernels.instruction_sets()
        if instruction_set not in ("auto", *runnable):
            raise OptionError(
                f"this CPU cannot run {instruction_set} kernels; choose from {', '.join(runnable)}", "backend"
            )
        self.name = runnable[0] if instruction_set == "auto" else instruction_set
        self._device = _kernels.Device(threads, self.name)
        self._ropes: dict[Rope, _kernels.Rope] = {}  # layers with equal ropes share one, and so share its angles

    def linear_bytes(self, shape: LinearShape) -> int:
        return Weight.bytes_for(shape.outputs, shape.inputs, Format[shape.format], _activation(shape))

    def page_bytes(self, shape: KvShape) -> int:
        return KvCache.page_bytes(shape.num_layers, shape.num_kv_heads, shape.head_dim, Format[shape.format])

    def new_linear(self, shape: LinearShape, rows: Iterable[torch.Tensor], bias: torch.Tensor | None = None) -> Weight:
        weight = Weight(shape.outputs, shape.inputs, Format[shape.format], _activation(shape))
        packed = 0
        for block in rows:
            self._device.pack(
                weight, packed, block.contiguous().view(torch.uint8).numpy(), _SOURCE_FORMATS[block.dtype]
            )
            packed += len(block)
        if bias is not None:
            weight.set_bias(bias.float().numpy())
        return weight

    def new_norm(self, weight: torch.Tensor, epsilon: float) -> Norm:
        return Norm(weight.float().numpy(), epsilon)

    def new_attention(
        self, *, scale: float, rope: Rope | None, query_norm: Norm | None, key_norm: Norm | None
    ) -> Attention:
        if rope is not None and rope not in self._ropes:
            self._ropes[rope] = _kernels.Rope(rope.frequencies, rope.scale)
        return Attention(scale, None if rope is None else self._ropes[rope], query_norm, key_norm)

    def new_cache(self, shape: KvShape, pages: int) -> KvCache:
        return KvCache(shape.num_layers, shape.num_kv_heads, shape.head_dim, pages, Format[shape.format])

    def cache_bytes(self, cache: KvCache) -> NDArray[np.uint8]:
        return cache.bytes()

    def plan(
        self, cache: KvCache, segments: Sequence[Segment], *, num_heads: int, sliding_window: int | None = None
    ) -> AttentionPlan:
        native = [_native_segment(segment) for segment in segments]
        return self._device.plan(cache, native, num_heads, sliding_window)

    def embed(self, table: Weight, token_ids: Sequence[int]) -> Matrix:
        return self._device.embed(table, token_ids)

    def take_rows(self, x: Matrix, rows: Sequence[int]) -> Matrix:
        return self._device.take_rows(x, rows)

    def stack_rows(self, parts: Sequence[Matrix]) -> Matrix:
        return self._device.stack_rows(parts)

    def join_columns(self, parts: Sequence[Matrix]) -> Matrix:
        return self._device.join_columns(parts)

    def scatter_columns(self, x: Matrix, columns: NDArray[np.int32], width: int) -> Matrix:
        return self._device.scatter_columns(x, columns, width)

    def normalize(self, x: Matrix, norm: Norm | None) -> Matrix:
        return x if norm is None else self._device.normalize(x, norm)

    def linear(self, x: Matrix, weight: Weight, norm: Norm | None = None, residual: Matrix | None = None) -> Matrix:
        return self._device.linear(x, weight, norm, residual)

    def mix_experts(
        self,
        x: Matrix,
        router_logits: Matrix,
        routing: Routing,
        gate_up: Sequence[Weight],
        down: Sequence[Weight],
        residual: Matrix | None = None,
    ) -> Matrix:
        """Each expert's weights are read once. A row's experts are added up by rank, so the batch plays no part."""
        if not x.rows:
            return x
        chosen, shares = _route(self.to_host(router_logits), routing)
        order = np.argsort(chosen, axis=None, kind="stable")
        experts, starts = np.unique(chosen.ravel()[order], return_index=True)
        parts = [
            self.linear(self.linear(self.take_rows(x, rows.tolist()), gate_up[expert]), down[expert])
            for expert, rows in zip(experts, np.split(order // routing.active, starts[1:]), strict=True)
        ]
        results, places = self.to_host(self.stack_rows(parts)), np.argsort(order).reshape(chosen.shape)
        mixed = np.zeros_like(results[: x.rows]) if residual is None else self.to_host(residual).copy()
        for rank in range(routing.active):
            mixed += shares[:, rank, None] * results[places[:, rank]]
        return self.from_host(mixed)

    def attend(self, qkv: Matrix, plan: AttentionPlan, layer: int, attention: Attention) -> Matrix:
        if qkv.rows >= _INTERRUPTIBLE_ROWS:
            self._device.synchronize()
        return self._device.attend(qkv, plan, layer, attention)

    def chosen_blocks(self, plan: AttentionPlan, segment: int, layer: int) -> NDArray[np.int32]:
        return np.array(self._device.chosen_blocks(plan, segment, layer), dtype=np.int32)

    def copy_slots(self, cache: KvCache, sources: Sequence[int], targets: Sequence[int]) -> None:
        self._device.copy_slots(cache, sources, targets)

    def sample(
        self, logits: Matrix, vocab_size: int, sample_specs: Sequence[SampleSpec], count: int = 1, spread: float = 0.0
    ) -> list[Ranking]:
        tokens, shares = self._device.sample(
            logits, vocab_size, [_native_sample_spec(sample_spec) for sample_spec in sample_specs], count, spread
        )
        places = list(zip(tokens, shares, strict=True))
        return [
            [place for place in places[i : i + count] if place[0] != NO_TOKEN] for i in range(0, len(places), count)
        ]

    def from_host(self, values: NDArray[np.float32]) -> Matrix:
        return Matrix(values)

    def to_host(self, x: Matrix) -> NDArray[np.float32]:
        return self._device.download(x)

    def synchronize(self) -> None:
        self._device.synchronize()


def _activation(shape: LinearShape) -> Activation:
    return Activation[shape.activation or "none"]


def _route(logits: NDArray[np.float32], routing: Routing) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
    chosen = np.argsort(-logits, axis=1, kind="stable")[:, : routing.active]
    with np.errstate(invalid="ignore"):  # a row that is not finite stays so, and is reported when it is sampled
        mass = np.exp(logits - logits.max(1, keepdims=True))
        own = np.take_along_axis(mass, chosen, 1)
        return chosen, own / (own if routing.renormalizes else mass).sum(1, keepdims=True)


def _native_segment(segment: Segment) -> _kernels.Segment:
    native = _kernels.Segment(segment.positions, segment.seq_len, segment.parents, segment.pages)
    if segment.source_layers is not None:
        native.set_source_layers(segment.source_layers)
    if asked := segment.retrieval:
        first, end, reduction = asked.blocks.start, asked.blocks.stop, _kernels.Reduction[asked.reduction]
        native.retrieve(
            first, end, asked.count, asked.chain_rows, reduction, asked.summary_pages, asked.summarized, asked.lookahead
        )
    return native


def _native_sample_spec(sample_spec: SampleSpec) -> _kernels.SampleSpec:
    native = _kernels.SampleSpec(
        sample_spec.row,
        sample_spec.noise_key,
        sample_spec.temperature,
        sample_spec.top_k,
        sample_spec.top_p,
        sample_spec.min_p,
        sample_spec.bias,
        sample_spec.repeated,
        sample_spec.repetition_penalty,
        sample_spec.penalties,
    )
    if sample_spec.allowed:
        native.allow_only(sample_spec.allowed)
    return native
