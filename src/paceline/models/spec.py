"""A model, described layer by layer. Loading, the memory plan, the KV cache and the forward pass all follow it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from paceline.backends.protocol import Activation, Rope, Routing
from paceline.distributed.shard import UNSHARDED, Shard
from paceline.kv_cache.groups import KvCacheLayout, KvSpec

if TYPE_CHECKING:
    from paceline.models.layers import DecoderLayer


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float  # multiplies the products of queries and keys before the softmax
    rope: Rope | None  # None for a layer with no positional encoding
    sliding_window: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False  # an RMSNorm over each query head and each key head, before rope
    is_causal: bool = True
    takes_external_kv: bool = False  # whether KV is also made from hidden states that do not pass through the layer

    @property
    def kv_spec(self) -> KvSpec:
        return KvSpec(
            num_heads=self.num_heads,
            num_kv_heads=self.num_kv_heads,
            head_dim=self.head_dim,
            sliding_window=self.sliding_window,
        )


@dataclass(frozen=True, kw_only=True)
class MlpSpec:
    """A gated MLP: down(activation(gate(x)) * up(x))."""

    intermediate_size: int
    activation: Activation
    bias: bool = False


@dataclass(frozen=True, kw_only=True)
class MoeSpec:
    """A mixture of experts, each of which is a gated MLP with no bias."""

    num_experts: int
    intermediate_size: int  # of one expert
    activation: Activation
    routing: Routing


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    attention: AttentionSpec
    mlp: MlpSpec | MoeSpec


@dataclass(frozen=True, kw_only=True)
class TensorNames:
    """What a checkpoint calls its tensors, without `.weight` or `.bias`. The defaults are Llama's."""

    embedding: str = "model.embed_tokens"
    final_norm: str = "model.norm"
    lm_head: str = "lm_head"
    layers: str = "model.layers."  # followed by the layer's number, a dot, and one of the names below
    input_norm: str = "input_layernorm"
    query: str = "self_attn.q_proj"
    key: str = "self_attn.k_proj"
    value: str = "self_attn.v_proj"
    query_norm: str = "self_attn.q_norm"
    key_norm: str = "self_attn.k_norm"
    attention_output: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    router: str = "mlp.gate"
    mlp: str = "mlp."  # followed by one of the last three names
    experts: str = "mlp.experts."  # followed by the expert's number, a dot, and one of the last three names
    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"

    def layer_prefix(self, index: int) -> str:
        return f"{self.layers}{index}."


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    model_type: str
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    max_model_len: int
    norm_epsilon: float
    dtype: str  # of the checkpoint's weights
    tied_embeddings: bool
    names: TensorNames
    layer_class: type[DecoderLayer]
    notices: tuple[str, ...] = ()  # what the user should know about how config.json was read

    @property
    def max_tensor_parallel_size(self) -> int:
        """Every rank needs at least one query head, one column of each MLP and one token."""
        by_layer = (min(layer.attention.num_heads, layer.mlp.intermediate_size) for layer in self.layers)
        return min(self.vocab_size, *by_layer)

    def kv_layout(self, kv_format: str, shard: Shard = UNSHARDED) -> KvCacheLayout:
        return KvCacheLayout([layer.attention.kv_spec for layer in self.layers], kv_format, shard)
