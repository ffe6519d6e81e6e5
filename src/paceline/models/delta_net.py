"""The gated delta-net layer, which takes the place of attention and keeps a state of fixed size for each head."""

from dataclasses import replace

import torch

from paceline.backends.handles import Activations, Norm
from paceline.backends.shapes import DeltaNetShape
from paceline.models.context import ForwardContext
from paceline.models.layers import TokenMixer, project, split_by_inputs
from paceline.models.spec import ModelSpec
from paceline.models.weight_loader import Matrix, Projection, WeightProvider


class GatedDeltaNet(TokenMixer):
    """Under tensor parallelism it is split by key heads."""

    def __init__(
        self, weights: WeightProvider, model: ModelSpec, shape: DeltaNetShape, index: int, prefix: str
    ) -> None:
        local, key_heads, value_heads = weights.shard.delta_net(shape)
        key_width, value_width = shape.num_key_heads * shape.key_dim, shape.num_value_heads * shape.value_dim

        def columns(heads: range, head_dim: int, offset: int = 0) -> range:
            return range(offset + heads.start * head_dim, offset + heads.stop * head_dim)

        def projection(*parts: Matrix) -> Projection:
            return Projection(parts=parts, num_inputs=model.hidden_size, inputs=range(model.hidden_size)).under(prefix)

        def by_head(name: str) -> torch.Tensor:
            return weights.tensor(prefix + name, [shape.num_value_heads])[value_heads.start : value_heads.stop]

        values = columns(value_heads, shape.value_dim)
        channels = [columns(key_heads, shape.key_dim, offset) for offset in (0, key_width)]
        channels.append(columns(value_heads, shape.value_dim, 2 * key_width))
        qkv = [Matrix("in_proj_qkv", shape.num_channels, rows, is_sensitive=True) for rows in channels]
        gates = [Matrix(f"in_proj_{name}", shape.num_value_heads, value_heads, is_sensitive=True) for name in "ba"]
        conv = weights.tensor(prefix + "conv1d.weight", [shape.num_channels, 1, shape.conv_width])
        conv = torch.cat([conv[rows.start : rows.stop, 0] for rows in channels])
        output = Projection.whole(prefix + "out_proj", model.hidden_size, value_width)
        output = replace(output, parts=(replace(output.parts[0], is_sensitive=True),))
        self._index = index
        self._inputs = weights.linears(projection(*qkv, *gates))
        self._output_gate = weights.linear(projection(Matrix("in_proj_z", value_width, values)))
        self._net = weights.delta_net(local, conv, by_head("A_log").exp(), by_head("dt_bias"))
        self._norm = weights.norm(prefix + "norm", shape.value_dim, model.norm_epsilon)  # It has no offset.
        self._output = weights.linear(split_by_inputs(output, values, weights.shard, bias=False))

    def attend(self, context: ForwardContext, hidden_states: Activations, norm: Norm | None) -> Activations:
        ops = context.backend
        group, layer = context.kv_layout.places[self._index]
        inputs = project(ops, hidden_states, self._inputs, norm)
        assert context.states is not None
        recalled = ops.delta_rule(inputs, context.rows.plans[group], layer, self._net, context.states)
        return ops.gate(ops.linear(hidden_states, self._output_gate, norm), ops.normalize(recalled, self._norm), "silu")
