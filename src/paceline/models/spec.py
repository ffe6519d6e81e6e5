"""A model, described layer by layer. Loading, the memory plan, the KV cache and the forward pass all follow it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from paceline.backends.handles import Norm
from paceline.backends.shapes import Activation, DeltaNetShape, Rope, Routing
from paceline.kv_cache.groups import KvCacheLayout, KvSpec, SharedKv
from paceline.models.context import Layer
from paceline.models.weight_loader import WeightProvider
from paceline.sharding import UNSHARDED, Shard


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float  # multiplies the products of queries and keys before the softmax
    rope: Rope | None  # None for a layer with no positional encoding
    short_rope: tuple[int, Rope] | None = None  # LongRoPE's rope for a context of up to this many tokens
    sliding_window: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False  # an RMSNorm over each query head and each key head, before rope
    value_norm: bool = False  # an RMSNorm with no weights over each value head
    values_from_keys: bool = False  # whether the key projection gives the values too
    output_gate: bool = False  # whether each head's query rows are followed by as many for a sigmoid gate on its output
    sinks: bool = False  # whether each head has a learned logit that takes part in its softmax, and has no value
    kv_source: int | None = None  # an earlier layer, to whose KV this one attends in place of having any
    is_causal: bool = True
    takes_external_kv: bool = False  # whether KV is also made from hidden states that do not pass through the layer

    @property
    def kv_spec(self) -> KvSpec | SharedKv:
        if self.kv_source is not None:
            return SharedKv(self.kv_source)
        return KvSpec(
            num_heads=self.num_heads,
            num_kv_heads=self.num_kv_heads,
            head_dim=self.head_dim,
            sliding_window=self.sliding_window,
        )


@dataclass(frozen=True, kw_only=True)
class MlpSpec:
    """A gated MLP: down(activation(gate(x), up(x)))."""

    intermediate_size: int
    activation: Activation
    bias: bool = False


@dataclass(frozen=True, kw_only=True)
class MoeSpec:
    """A mixture of experts, each of which is a gated MLP."""

    num_experts: int
    intermediate_size: int  # of one expert
    activation: Activation
    routing: Routing
    bias: bool = False  # in each of an expert's projections
    router_bias: bool = False
    # Ranks split an expert at multiples of this. A GPU's fast kernels need whole blocks of a coded format.
    split_block: int = 1
    shared_expert_size: int = 0  # the intermediate size of an MLP that every token goes through as well


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    attention: AttentionSpec | DeltaNetShape
    mlp: MlpSpec | MoeSpec


@dataclass(frozen=True, kw_only=True)
class ExpertStacking:
    """How a layer's experts lie in a checkpoint that stacks them. The tensors' names and shapes do not show that."""

    is_transposed: bool = False  # whether a matrix of floats is [inputs, outputs]
    is_interleaved: bool = False  # whether gates and up projections alternate, in place of making a half each


@dataclass(frozen=True, kw_only=True)
class TensorNames:
    """What a checkpoint calls its tensors, without `.weight` or `.bias`. The defaults are Llama's."""

    embedding: str = "model.embed_tokens"
    final_norm: str = "model.norm"
    lm_head: str = "lm_head"
    per_layer_embedding: str = "model.embed_tokens_per_layer"
    per_layer_projection: str = "model.per_layer_model_projection"
    per_layer_norm: str = "model.per_layer_projection_norm"
    layers: str = "model.layers."  # followed by the layer's number, a dot, and one of the names below
    input_norm: str | None = "input_layernorm"  # This and `mlp_norm` are None if the block has no norm before it.
    query: str = "self_attn.q_proj"
    key: str = "self_attn.k_proj"
    value: str = "self_attn.v_proj"
    fused_qkv: str | None = None  # one tensor in place of the last three
    query_norm: str = "self_attn.q_norm"
    key_norm: str = "self_attn.k_norm"
    sinks: str = "self_attn.sinks"  # has no `.weight`
    attention_output: str = "self_attn.o_proj"
    mlp_norm: str | None = "post_attention_layernorm"
    router: str = "mlp.gate"
    shared_expert_gate: str = "mlp.shared_expert_gate"
    mlp: str = "mlp."  # This and the next two are followed by one of the names below them.
    shared_expert: str = "mlp.shared_expert."
    experts: str = "mlp.experts."  # The expert's number and a dot come first.
    gate: str = "gate_proj"
    up: str = "up_proj"
    fused_gate_up: str | None = None  # one tensor in place of the last two
    down: str = "down_proj"
    expert_stacking: ExpertStacking = ExpertStacking()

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
    layer_class: Callable[[WeightProvider, ModelSpec, int, str], Layer]  # takes the layer's index and prefix too
    norm_offset: float = 0.0  # is added to the stored weights of a norm
    embedding_scale: float = 1.0
    # Multiplies each block's output. The decoder instead keeps the residual divided by it, which costs no operation.
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    magnifies_kv_rounding: bool = False  # so much that float weights get float32 KV on a CPU
    logit_cap: float | None = None
    per_layer_input_size: int = 0  # the width of a further embedding that each layer gets
    mtp_layer: LayerSpec | None = None  # a layer that the checkpoint has for drafting
    notices: tuple[str, ...] = ()  # what the user should know about how config.json was read

    @property
    def max_tensor_parallel_size(self) -> int:
        """Every rank needs at least one query head or key head of each layer, one column of each MLP and one token."""
        sizes = [self.vocab_size]
        for layer in self.layers:
            mixer, mlp = layer.attention, layer.mlp
            sizes += [
                mixer.num_heads if isinstance(mixer, AttentionSpec) else mixer.num_key_heads,
                mlp.intermediate_size,
            ]
        return min(sizes)

    @property
    def attention_layers(self) -> dict[int, AttentionSpec]:
        """The layers that are not recurrent, by index."""
        mixers = enumerate(layer.attention for layer in self.layers)
        return {index: mixer for index, mixer in mixers if isinstance(mixer, AttentionSpec)}

    @property
    def shared_kv_layers(self) -> list[int]:
        """The layers that have no KV of their own. They are always the last ones."""
        return [index for index, attention in self.attention_layers.items() if attention.kv_source is not None]

    def with_attention(self, change: Callable[[AttentionSpec], AttentionSpec]) -> ModelSpec:
        """Returns the model with the change made to every layer that is not recurrent."""

        def changed(layer: LayerSpec) -> LayerSpec:
            return (
                replace(layer, attention=change(layer.attention))
                if isinstance(layer.attention, AttentionSpec)
                else layer
            )

        return replace(
            self, layers=tuple(map(changed, self.layers)), mtp_layer=self.mtp_layer and changed(self.mtp_layer)
        )

    def for_context(self, max_model_len: int | None) -> ModelSpec:
        """Chooses between LongRoPE's two ropes as vLLM does: once, for the longest context that will be served."""

        def choose(attention: AttentionSpec) -> AttentionSpec:
            if attention.short_rope and (max_model_len or self.max_model_len) <= attention.short_rope[0]:
                return replace(attention, rope=attention.short_rope[1])
            return attention

        return self.with_attention(choose)

    def norm(self, weights: WeightProvider, name: str, size: int | None = None, scale: float = 1.0) -> Norm:
        """Loads one of the model's RMSNorms, which by default is as wide as the hidden states."""
        epsilon = self.norm_epsilon if size else self.norm_epsilon / self.residual_scale**2
        return weights.norm(name, size or self.hidden_size, epsilon, self.norm_offset, scale)

    def kv_layout(self, kv_format: str, shard: Shard = UNSHARDED, *, frees_windows: bool = True) -> KvCacheLayout:
        mixers = [layer.attention for layer in self.layers]
        specs = [mixer.kv_spec if isinstance(mixer, AttentionSpec) else mixer for mixer in mixers]
        return KvCacheLayout(specs, kv_format, shard, frees_windows=frees_windows)
