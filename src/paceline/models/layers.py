"""The layers that families share, written in the back end's operations.

Under tensor parallelism they are split as in Megatron-LM. The projections into the heads and into the MLP are split
by outputs. The projections out of them are split by inputs, and an all-reduce adds up the ranks' results. So that the
sum has the residual and the bias just once, only rank 0 adds them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from paceline.backends.protocol import Activations, Attention, AttentionPlan, Backend, Indices, Linear, Norm, Rows
from paceline.distributed.shard import Shard, TensorParallelGroup
from paceline.kv_cache.groups import KvCacheLayout
from paceline.models.spec import MlpSpec, ModelSpec, MoeSpec
from paceline.models.weight_loader import Matrix, Projection, WeightProvider

Attend = Callable[[Activations, AttentionPlan, int, Attention], Activations]


@dataclass(frozen=True, kw_only=True)
class ForwardContext:
    """What every layer needs in one forward pass."""

    backend: Backend
    tp_group: TensorParallelGroup
    kv_layout: KvCacheLayout
    rows: Rows
    attend: Attend  # `Backend.attend`, or a wrapper of it that streams offloaded KV

    def partial_residual(self, residual: Activations) -> Activations | None:
        """What this rank adds to a result that an all-reduce is about to sum."""
        return residual if self.tp_group.shard.rank == 0 else None


class SelfAttention:
    def __init__(self, weights: WeightProvider, model: ModelSpec, index: int, prefix: str, input_size: int) -> None:
        spec, names = model.layers[index].attention, model.names
        heads = weights.shard.heads(spec.num_heads, spec.num_kv_heads)

        def by_head(name: str, num_heads: int, local_heads: range) -> Matrix:
            outputs = range(local_heads.start * spec.head_dim, local_heads.stop * spec.head_dim)
            return Matrix(prefix + name, num_heads * spec.head_dim, outputs)

        def head_norm(name: str) -> Norm | None:
            return weights.norm(prefix + name, spec.head_dim, model.norm_epsilon) if spec.qk_norm else None

        query = by_head(names.query, spec.num_heads, heads.queries)
        key = by_head(names.key, spec.num_kv_heads, heads.keys)
        value = replace(by_head(names.value, spec.num_kv_heads, heads.keys), is_sensitive=True)
        qkv = Projection(parts=(query, key, value), num_inputs=input_size, inputs=range(input_size), bias=spec.qkv_bias)
        output = Projection.whole(prefix + names.attention_output, model.hidden_size, query.num_outputs)
        self._index = index
        if spec.takes_external_kv:
            self._kv = weights.linears(replace(qkv, parts=(key, value)))
            self._qkv = weights.linears(replace(qkv, parts=(query,))) + self._kv
        else:
            self._qkv = weights.linears(qkv)
        self._attention = weights.attention(spec, head_norm(names.query_norm), head_norm(names.key_norm))
        self._output = weights.linear(_split_by_inputs(output, query.outputs, weights.shard, bias=spec.output_bias))

    def attend(self, context: ForwardContext, hidden_states: Activations, norm: Norm | None) -> Activations:
        """Normalizes and projects the rows, writes their KV to the cache, and returns the heads' outputs."""
        group, layer = context.kv_layout.places[self._index]
        qkv = _project(context.backend, hidden_states, self._qkv, norm)
        return context.attend(qkv, context.rows.plans[group], layer, self._attention)

    def write_kv(self, context: ForwardContext, hidden_states: Activations) -> None:
        """Writes the KV of rows that attend to nothing. The layer's spec must have `takes_external_kv`."""
        group, layer = context.kv_layout.places[self._index]
        kv = _project(context.backend, hidden_states, self._kv, None)
        context.backend.write_kv(kv, context.rows.plans[group], layer, self._attention)

    def project(self, context: ForwardContext, attended: Activations, residual: Activations) -> Activations:
        """Returns the residual plus the output projection of what `attend` gave."""
        partial_sum = context.backend.linear(attended, self._output, residual=context.partial_residual(residual))
        return context.tp_group.all_reduce(partial_sum)


class Mlp:
    def __init__(self, weights: WeightProvider, model: ModelSpec, spec: MlpSpec, prefix: str) -> None:
        gate_up, down = _mlp_projections(model, spec, weights.shard)
        self._gate_up = weights.linear(gate_up.under(prefix + model.names.mlp))
        self._down = weights.linear(down.under(prefix + model.names.mlp))

    def forward(self, context: ForwardContext, hidden_states: Activations, norm: Norm) -> Activations:
        """Returns hidden_states + mlp(norm(hidden_states))."""
        ops = context.backend
        activated = ops.linear(hidden_states, self._gate_up, norm)
        partial_sum = ops.linear(activated, self._down, residual=context.partial_residual(hidden_states))
        return context.tp_group.all_reduce(partial_sum)


class MixtureOfExperts:
    """Every rank holds a part of each expert, so the ranks' work is even wherever the tokens are routed."""

    def __init__(self, weights: WeightProvider, model: ModelSpec, spec: MoeSpec, prefix: str) -> None:
        router = Projection.whole(prefix + model.names.router, spec.num_experts, model.hidden_size)
        expert = MlpSpec(intermediate_size=spec.intermediate_size, activation=spec.activation)
        gate_up, down = _mlp_projections(model, expert, weights.shard)
        prefixes = [f"{prefix}{model.names.experts}{number}." for number in range(spec.num_experts)]
        self._routing = spec.routing
        self._gate_up = weights.experts(gate_up, prefixes)
        self._down = weights.experts(down, prefixes)
        # A small error in the router's logits would send a token to another expert.
        self._router = weights.linear(replace(router, fixed_format="float32"))

    def forward(self, context: ForwardContext, hidden_states: Activations, norm: Norm) -> Activations:
        """Returns hidden_states + moe(norm(hidden_states))."""
        ops = context.backend
        normed = ops.normalize(hidden_states, norm)
        router_logits = ops.linear(normed, self._router)
        residual = context.partial_residual(hidden_states)
        partial_sum = ops.mix_experts(normed, router_logits, self._routing, self._gate_up, self._down, residual)
        return context.tp_group.all_reduce(partial_sum)


class DecoderLayer:
    """Attention and then an MLP, each with an RMSNorm before it and a residual connection around it.

    A family whose layer is different subclasses this, and names the subclass as its `layer_class`.
    """

    def __init__(
        self, weights: WeightProvider, model: ModelSpec, index: int, prefix: str, *, input_size: int | None = None
    ) -> None:
        """`input_size` is the width of the attention's input, where that is not the hidden size."""
        mlp = model.layers[index].mlp
        self.input_norm = weights.norm(prefix + model.names.input_norm, model.hidden_size, model.norm_epsilon)
        self.attention = SelfAttention(weights, model, index, prefix, input_size or model.hidden_size)
        self.mlp_norm = weights.norm(prefix + model.names.mlp_norm, model.hidden_size, model.norm_epsilon)
        self.mlp: Mlp | MixtureOfExperts
        if isinstance(mlp, MoeSpec):
            self.mlp = MixtureOfExperts(weights, model, mlp, prefix)
        else:
            self.mlp = Mlp(weights, model, mlp, prefix)

    def forward(self, context: ForwardContext, hidden_states: Activations, output_rows: Indices | None) -> Activations:
        """Writes KV for all rows. Returns the new hidden states of `output_rows`, or of all rows if that is None."""
        attended = self.attention.attend(context, hidden_states, self.input_norm)
        if output_rows is not None:
            attended = context.backend.take_rows(attended, output_rows)
            hidden_states = context.backend.take_rows(hidden_states, output_rows)
        return self.after_attention(context, attended, hidden_states)

    def after_attention(self, context: ForwardContext, attended: Activations, residual: Activations) -> Activations:
        hidden_states = self.attention.project(context, attended, residual)
        return self.mlp.forward(context, hidden_states, self.mlp_norm)


def _project(ops: Backend, hidden_states: Activations, weights: Sequence[Linear], norm: Norm | None) -> Activations:
    """Multiplies by the result of `WeightProvider.linears`."""
    parts = [ops.linear(hidden_states, weight, norm) for weight in weights]
    return parts[0] if len(parts) == 1 else ops.join_columns(parts)


def _mlp_projections(model: ModelSpec, spec: MlpSpec, shard: Shard) -> tuple[Projection, Projection]:
    """The stacked gate and up projections, and the down projection, with no prefix before their names."""
    names, width = model.names, spec.intermediate_size
    local = shard.part(width)
    gate_up = Projection(
        parts=(Matrix(names.gate, width, local), Matrix(names.up, width, local)),
        num_inputs=model.hidden_size,
        inputs=range(model.hidden_size),
        bias=spec.bias,
        activation=spec.activation,
    )
    down_matrix = Matrix(names.down, model.hidden_size, range(model.hidden_size), is_sensitive=True)
    down = Projection(parts=(down_matrix,), num_inputs=width, inputs=range(width))
    return gate_up, _split_by_inputs(down, local, shard, bias=spec.bias)


def _split_by_inputs(projection: Projection, inputs: range, shard: Shard, *, bias: bool) -> Projection:
    return replace(projection, inputs=inputs, bias=bias and shard.rank == 0)
