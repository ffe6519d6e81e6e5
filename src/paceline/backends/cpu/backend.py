"""The native CPU back end, which wraps the C++ kernels in csrc/."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, cast

import numpy as np
import torch
from numpy.typing import NDArray

from paceline.backends import shapes
from paceline.backends.cpu import _kernels
from paceline.backends.cpu._kernels import Activation, Attention, AttentionPlan, Format, KvCache, Matrix, Norm, Weight
from paceline.backends.growth import DraftProgram, DraftTexts, Grower, Growth, StopRule
from paceline.backends.handles import SHORTLIST_TILE, HostIndices, Shortlist
from paceline.backends.host import HostBackend
from paceline.backends.interfaces.operations import ModelOps
from paceline.backends.program import Program, Rows
from paceline.backends.sampling import Rankings, SampleBatch, SamplerState, Verified, settings_table
from paceline.backends.segments import Ints, PageTable, SegmentBatch, ints, window_tables
from paceline.backends.shapes import DeltaNetShape, KvShape, LinearShape, Rope, Routing
from paceline.backends.weight_formats import split_halves
from paceline.errors import OptionError

_SOURCE_FORMATS = {torch.float32: Format.float32, torch.float16: Format.float16, torch.bfloat16: Format.bfloat16}
# A forward pass with this many rows returns to Python after each layer, so that Ctrl-C can interrupt it.
_INTERRUPTIBLE_ROWS = 64


@dataclass(frozen=True)
class _GatedPair:
    """A gated matrix whose halves are stored differently. A strip has one format, so they are multiplied apart."""

    gate: Weight
    up: Weight
    activation: Activation


@dataclass(frozen=True)
class _Shortlist(Shortlist):
    native: _kernels.Shortlist

    def keep(self, tiles: Ints) -> None:
        self.native.keep(tiles * SHORTLIST_TILE, SHORTLIST_TILE)


# The type of a linear is left open, since `embed` takes only one of its three kinds.
class CpuBackend(HostBackend[Matrix, Any, Norm, Attention, _kernels.DeltaNet, KvCache, AttentionPlan, _kernels.States]):
    """Queues operations on a native Device. A row's results are bit-identical in any batch and on any thread count."""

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
        return sum(
            Weight.bytes_for(part.outputs, part.stored_inputs, Format[part.format], _activation(part))
            for part, _ in split_halves(shape)
        )

    def page_bytes(self, shape: KvShape) -> int:
        return KvCache.page_bytes(
            shape.num_layers, shape.num_kv_heads, shape.head_dim, Format[shape.format], shape.holds_inputs
        )

    def state_bytes(self, shape: DeltaNetShape, num_layers: int) -> int:
        return _kernels.States.state_bytes(num_layers, shape.num_value_heads, shape.key_dim, shape.value_dim)

    def new_linear(
        self, shape: LinearShape, rows: Iterable[torch.Tensor], bias: torch.Tensor | None = None
    ) -> Weight | _GatedPair:
        if shape.up is None:
            return self._pack(shape, rows, bias)
        gate, up = split_halves(shape, rows)
        gate_bias, up_bias = (None, None) if bias is None else bias.chunk(2)
        return _GatedPair(self._pack(*gate, gate_bias), self._pack(*up, up_bias), _activation(shape))

    def _pack(self, shape: LinearShape, rows: Iterable[torch.Tensor], bias: torch.Tensor | None) -> Weight:
        columns = [] if shape.columns is None else shape.columns.tolist()
        weight = Weight(shape.outputs, shape.inputs, Format[shape.format], _activation(shape), columns)
        num_packed = 0
        for block in rows:
            raw_bytes = block.contiguous().view(torch.uint8).numpy()
            if block.dtype == torch.uint8:
                self._device.pack_coded(weight, num_packed, raw_bytes)
            else:
                self._device.pack(weight, num_packed, raw_bytes, _SOURCE_FORMATS[block.dtype])
            num_packed += len(block)
        if bias is not None:
            weight.set_bias(bias.float().numpy())
        return weight

    def new_shortlist(self, lm_head: Weight) -> _Shortlist:
        return _Shortlist(_kernels.Shortlist(lm_head))

    def new_norm(self, weight: torch.Tensor, epsilon: float) -> Norm:
        return Norm(weight.float().numpy(), epsilon)

    def new_attention(
        self,
        *,
        scale: float,
        rope: Rope | None,
        query_norm: Norm | None,
        key_norm: Norm | None,
        value_norm: Norm | None = None,
        is_causal: bool = True,
    ) -> Attention:
        if rope is not None and rope not in self._ropes:
            self._ropes[rope] = _kernels.Rope(rope.frequencies, rope.scale, rope.query_growth, rope.query_interval)
        return Attention(
            scale, None if rope is None else self._ropes[rope], query_norm, key_norm, value_norm, is_causal
        )

    def new_cache(self, shape: KvShape, pages: int) -> KvCache:
        return KvCache(
            shape.num_layers, shape.num_kv_heads, shape.head_dim, pages, Format[shape.format], shape.holds_inputs
        )

    def new_delta_net(
        self, shape: DeltaNetShape, conv: torch.Tensor, decay_rates: torch.Tensor, decay_biases: torch.Tensor
    ) -> _kernels.DeltaNet:
        arrays = (values.float().flatten().numpy() for values in (conv, decay_rates, decay_biases))
        return _kernels.DeltaNet(shape.num_key_heads, shape.num_value_heads, shape.key_dim, shape.value_dim, *arrays)

    def new_states(self, shape: DeltaNetShape, num_layers: int, count: int) -> _kernels.States:
        return _kernels.States(num_layers, shape.num_value_heads, shape.key_dim, shape.value_dim, count)

    def cache_memory(self, cache: KvCache) -> torch.Tensor:
        return torch.from_numpy(cache.bytes())

    @property
    def compiled_files(self) -> list[Path]:
        return [Path(_kernels.__file__)]

    def state_memory(self, states: _kernels.States) -> torch.Tensor:
        return torch.from_numpy(states.bytes())

    def new_grower(self, model: DraftProgram) -> Grower | None:
        program = _kernels.Program()
        for group in model.groups:
            program.add_group(*group)
        rows: Rows[int] = Rows(token_ids=(), logit_rows=(), plans=range(len(model.groups)))
        forward: Program[Any] = model.program(cast(ModelOps, _Recorder(program)))
        try:
            outputs = forward(rows, *[_Recorder.HIDDEN_STATES] * bool(model.hidden_size))
        except _NeedsPythonError:
            return None
        program.outputs = list(outputs.of_logit_rows)
        return _NativeGrower(self._device, program, any(group.is_windowed for group in model.groups))

    def plan(
        self, cache: KvCache, segments: SegmentBatch, *, num_heads: int, sliding_window: int | None = None
    ) -> AttentionPlan:
        native = _native_segments(segments)
        if cache.holds_inputs:
            native.set_recurrences(_recurrences(segments.tables))
        return self._device.plan(cache, native, num_heads, sliding_window)

    def embed(self, table: Weight, token_ids: HostIndices) -> Matrix:
        return self._device.embed(table, ints(token_ids))

    def take_rows(self, x: Matrix, rows: HostIndices) -> Matrix:
        return self._device.take_rows(x, ints(rows))

    def stack_rows(self, parts: Sequence[Matrix]) -> Matrix:
        return self._device.stack_rows(parts)

    def join_columns(self, parts: Sequence[Matrix]) -> Matrix:
        return self._device.join_columns(parts)

    def scatter_columns(self, x: Matrix, columns: NDArray[np.int32], width: int) -> Matrix:
        return self._device.scatter_columns(x, columns, width)

    def take_columns(self, x: Matrix, columns: range) -> Matrix:
        return self._device.take_columns(x, columns.start, columns.stop)

    def normalize(self, x: Matrix, norm: Norm | None, residual: Matrix | None = None) -> Matrix:
        return x if norm is None else self._device.normalize(x, norm, residual)

    def scale(self, x: Matrix, factor: float, residual: Matrix | None = None) -> Matrix:
        return self._device.scale(x, factor, residual)

    def gate(self, gates: Matrix, x: Matrix, activation: shapes.Activation, residual: Matrix | None = None) -> Matrix:
        return self._device.gate(gates, x, Activation[activation], residual)

    def soft_cap(self, x: Matrix, cap: float) -> Matrix:
        return self._device.soft_cap(x, cap)

    def linear(
        self,
        x: Matrix,
        weight: Weight | _GatedPair | _Shortlist,
        norm: Norm | None = None,
        residual: Matrix | None = None,
    ) -> Matrix:
        if isinstance(weight, _Shortlist):
            return self._device.shortlisted_linear(x, weight.native, norm)
        if isinstance(weight, _GatedPair):
            gates = self._device.linear(x, weight.gate, norm, None)
            ups = self._device.linear(x, weight.up, norm, None)
            return self._device.gate(gates, ups, weight.activation, residual)
        return self._device.linear(x, weight, norm, residual)

    def mix_experts(
        self,
        x: Matrix,
        router_logits: Matrix,
        routing: Routing,
        gate_up: Sequence[Weight | _GatedPair],
        down: Sequence[Weight],
        residual: Matrix | None = None,
        expert_scales: Matrix | None = None,
    ) -> Matrix:
        """Runs each expert once, on all of its rows. A row sums its experts best first, in any batch."""
        if not x.rows:
            return x
        chosen, expert_weights = _route(self.to_host(router_logits), routing)
        if expert_scales is not None:
            expert_weights *= self.to_host(expert_scales)[0, chosen]
        order = np.argsort(chosen, axis=None, kind="stable")
        experts, starts = np.unique(chosen.ravel()[order], return_index=True)
        parts = [
            self.linear(self.linear(self.take_rows(x, rows), gate_up[expert]), down[expert])
            for expert, rows in zip(experts, np.split(order // routing.active, starts[1:]), strict=True)
        ]
        results = self.to_host(self.stack_rows(parts))
        result_rows = np.argsort(order).reshape(chosen.shape)
        mixed = np.zeros_like(results[: x.rows]) if residual is None else self.to_host(residual).copy()
        for choice in range(routing.active):
            mixed += expert_weights[:, choice, None] * results[result_rows[:, choice]]
        return self.from_host(mixed)

    def attend(self, qkv: Matrix, plan: AttentionPlan, layer: int, attention: Attention) -> Matrix:
        if qkv.rows >= _INTERRUPTIBLE_ROWS:
            self._device.synchronize()
        return self._device.attend(qkv, plan, layer, attention)

    def write_kv(self, kv: Matrix, plan: AttentionPlan, layer: int, attention: Attention) -> None:
        self._device.write_kv(kv, plan, layer, attention)

    def delta_rule(
        self, x: Matrix, plan: AttentionPlan, layer: int, net: _kernels.DeltaNet, states: _kernels.States
    ) -> Matrix:
        return self._device.delta_rule(x, plan, layer, net, states)

    def chosen_blocks(self, plan: AttentionPlan, segment: int, layer: int) -> NDArray[np.int32]:
        return np.array(self._device.chosen_blocks(plan, segment, layer), dtype=np.int32)

    def copy_slots(self, cache: KvCache, sources: Ints, targets: Ints) -> None:
        self._device.copy_slots(cache, sources, targets)

    def sample(self, logits: Matrix, vocab_size: int, batch: SampleBatch, count: int, spread: float) -> Rankings:
        return Rankings(*self._device.sample(logits, vocab_size, _native_batch(batch), count, spread))

    def follow(self, logits: Matrix, vocab_size: int, batch: SampleBatch) -> Verified:
        return Verified(*self._device.follow(logits, vocab_size, _native_batch(batch), batch.depths.max(initial=0)))

    def from_host(self, values: NDArray[np.float32]) -> Matrix:
        return Matrix(values)

    def to_host(self, x: Matrix) -> NDArray[np.float32]:
        return self._device.download(x)

    def synchronize(self) -> None:
        self._device.synchronize()


class _NeedsPythonError(Exception):
    """A forward pass has an operation that a native program lacks."""


class _Recorder(CpuBackend):
    """Adds a pass's operations to a native program, in place of running them. Activations are indices of its values."""

    HIDDEN_STATES = 0

    def __init__(self, program: _kernels.Program) -> None:
        self._device: Any = program

    def embed(self, table: Weight, token_ids: HostIndices) -> Any:
        return self._device.embed(table)

    def take_rows(self, x: Matrix, rows: HostIndices) -> Matrix:
        return x  # every row of a level needs logits

    def attend(self, qkv: Matrix, plan: AttentionPlan, layer: int, attention: Attention) -> Any:
        return self._device.attend(qkv, plan, layer, attention)

    def mix_experts(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise _NeedsPythonError  # the rows are routed to their experts in Python


@dataclass(frozen=True)
class _NativeGrower(Grower):
    device: _kernels.Device
    program: _kernels.Program
    has_windows: bool

    def grow(
        self,
        growth: Growth,
        texts: DraftTexts,
        root_outputs: Sequence[Any],
        levels: int,
        width: int,
        rule: StopRule | None,
    ) -> list[int]:
        tables, samplers = [table.values for table in texts.tables], _native_samplers(texts.samplers)
        windows = window_tables(texts.tables) if self.has_windows else []
        arguments = (
            tables,
            [table.values for table in windows],
            _recurrences(windows),
            samplers,
            texts.num_slots,
            texts.ends,
            texts.vocab_size,
        )
        return _kernels.grow(self.device, self.program, growth, *arguments, root_outputs, levels, width, rule)


def _activation(shape: LinearShape) -> Activation:
    return Activation[shape.activation or "none"]


def _route(logits: NDArray[np.float32], routing: Routing) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
    """Returns each row's experts, best first, and their weights."""
    chosen = np.argsort(-logits, axis=1, kind="stable")[:, : routing.active]
    with np.errstate(invalid="ignore"):  # a row that is not finite stays so, and is reported when it is sampled
        mass = np.exp(logits - logits.max(1, keepdims=True))
        chosen_mass = np.take_along_axis(mass, chosen, 1)
        return chosen, chosen_mass / (chosen_mass if routing.renormalizes else mass).sum(1, keepdims=True)


def _native_segments(segments: SegmentBatch) -> _kernels.Segments:
    tables = [table.values for table in segments.tables]
    native = _kernels.Segments(
        segments.positions, segments.num_rows, segments.seq_lens, segments.tree_sizes, segments.parents, tables
    )
    for index, source_layers in segments.source_layers.items():
        native.set_source_layers(index, source_layers)
    for index, retrieval in segments.retrievals.items():
        native.retrieve(
            index,
            retrieval.blocks.start,
            retrieval.blocks.stop,
            retrieval.count,
            retrieval.chain_rows,
            _kernels.Reduction[retrieval.reduction],
            retrieval.summary_pages,
            retrieval.summarized,
            retrieval.lookahead,
        )
    return native


def _recurrences(tables: Sequence[PageTable]) -> list[list[int]]:
    return [table.recurrence.fields() for table in tables]


def _native_samplers(states: Sequence[SamplerState]) -> _kernels.Samplers:
    edits = {
        i: (state.edits.bias.values, state.edits.marks.values) for i, state in enumerate(states) if state.has_edits
    }
    noise_ids = {i: state.noise_ids.values for i, state in enumerate(states) if state.noise_ids}
    return _kernels.Samplers(settings_table(states), [state.position for state in states], edits, noise_ids)


def _native_batch(batch: SampleBatch) -> _kernels.SampleBatch:
    samplers = _native_samplers(batch.states)
    return _kernels.SampleBatch(
        samplers, batch.tokens, batch.parents, batch.rows, batch.requests, batch.nodes, batch.masks
    )
