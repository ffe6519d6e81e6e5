"""A decoder layer's weights, packed for a back end."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch

from paceline.backends.protocol import (
    Activations,
    Attention,
    Backend,
    Experts,
    Linear,
    Norm,
    Routing,
    default_attention_scale,
)
from paceline.distributed.shard import TensorParallelGroup
from paceline.loader.weights import Weights
from paceline.models.config import ModelConfig
from paceline.models.projections import (
    Projection,
    attention_projections,
    expert_projections,
    mlp_projections,
    router_projection,
)


@dataclass(frozen=True)
class DenseMlp:
    norm: Norm
    gate_up: Linear
    down: Linear

    def apply(self, ops: Backend, hidden_states: Activations, residual: Activations | None) -> Activations:
        return ops.linear(ops.linear(hidden_states, self.gate_up, self.norm), self.down, residual=residual)


@dataclass(frozen=True)
class SparseMlp:
    norm: Norm
    router: Linear
    routing: Routing
    gate_up: Experts
    down: Experts

    def apply(self, ops: Backend, hidden_states: Activations, residual: Activations | None) -> Activations:
        normed = ops.normalize(hidden_states, self.norm)
        return ops.mix_experts(normed, ops.linear(normed, self.router), self.routing, self.gate_up, self.down, residual)


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Linear
    attention: Attention
    output: Linear
    mlp: DenseMlp | SparseMlp
    tp_group: TensorParallelGroup

    def finish(self, ops: Backend, attended: Activations, residual: Activations) -> Activations:
        """All that follows attention. The ranks' results are added up, so only the first adds the residual."""
        all_reduce, is_first = self.tp_group.all_reduce, self.tp_group.shard.rank == 0
        hidden_states = all_reduce(ops.linear(attended, self.output, residual=residual if is_first else None))
        return all_reduce(self.mlp.apply(ops, hidden_states, hidden_states if is_first else None))


@dataclass(frozen=True)
class WeightLoader:
    config: ModelConfig
    backend: Backend
    weights: Weights
    weight_format: str
    on_packed: Callable[[float], None] = lambda _: None
    tp_group: TensorParallelGroup = field(default_factory=TensorParallelGroup)

    def linear(self, projection: Projection, prefix: str = "") -> Linear:
        bias = self._bias(projection, prefix) if projection.bias else None
        return self.backend.new_linear(projection.shape(self.weight_format), self._blocks(projection, prefix), bias)

    def norm(self, name: str, size: int | None = None) -> Norm:
        weight = self.weights.vector(f"{name}.weight", size or self.config.hidden_size)
        return self.backend.new_norm(weight, self.config.norm_epsilon)

    def layer(self, prefix: str, attention_inputs: int | None = None, *, is_sparse: bool = False) -> Layer:
        config = self.config
        qkv, output = attention_projections(config, self.tp_group.shard, attention_inputs)
        return Layer(
            attention_norm=self.norm(prefix + "input_layernorm"),
            qkv=self.linear(qkv, prefix),
            attention=self.backend.new_attention(
                scale=default_attention_scale(config.head_dim),
                rope=config.rope,
                query_norm=self.norm(prefix + "self_attn.q_norm", config.head_dim) if config.qk_norm else None,
                key_norm=self.norm(prefix + "self_attn.k_norm", config.head_dim) if config.qk_norm else None,
            ),
            output=self.linear(output, prefix),
            mlp=self._mlp(prefix, is_sparse),
            tp_group=self.tp_group,
        )

    def _mlp(self, prefix: str, is_sparse: bool) -> DenseMlp | SparseMlp:
        config, shard, norm = self.config, self.tp_group.shard, self.norm(prefix + "post_attention_layernorm")
        if not (is_sparse and config.moe):
            return DenseMlp(norm, *(self.linear(one, prefix) for one in mlp_projections(config, shard)))
        prefixes = [f"{prefix}mlp.experts.{expert}." for expert in range(config.moe.experts)]
        gate_up, down = (
            self.backend.new_experts(one.shape(self.weight_format), [self._blocks(one, own) for own in prefixes])
            for one in expert_projections(config, shard)
        )
        return SparseMlp(norm, self.linear(router_projection(config), prefix), config.moe.routing, gate_up, down)

    def _blocks(self, projection: Projection, prefix: str) -> Iterator[torch.Tensor]:
        columns = projection.own_inputs
        for name, rows in projection.outputs.items():
            own_rows = projection.own_outputs(name)
            for block in self.weights.matrix(f"{prefix}{name}.weight", rows, projection.inputs, own_rows):
                yield block[:, columns.start : columns.stop]
        self.on_packed(self.backend.linear_bytes(projection.shape(self.weight_format)))

    def _bias(self, projection: Projection, prefix: str) -> torch.Tensor:
        parts = ((name, rows, projection.own_outputs(name)) for name, rows in projection.outputs.items())
        return torch.cat(
            [self.weights.vector(f"{prefix}{name}.bias", rows)[own.start : own.stop] for name, rows, own in parts]
        )
