"""OLMo 2 and 3: a norm after each block and none before it, and one over all query heads and all key heads at once."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from paceline.backends.handles import Activations, Norm
from paceline.models.context import ForwardContext
from paceline.models.family import Family, GgufFile, GgufMapping
from paceline.models.gemma3 import GGUF_NORMS, GGUF_WINDOW_KEYS, Gemma3Layer, gguf_layer_types
from paceline.models.layers import QkvMatrices, SelfAttention, TokenMixer, qkv_matrices
from paceline.models.spec import AttentionSpec, ModelSpec, TensorNames
from paceline.models.weight_loader import WeightProvider
from paceline.sharding import UNSHARDED, HeadShard

_YARN_FACTOR_KEYS = ("rope.scaling.yarn_attn_factor", "rope.scaling.attn_factor")  # The second is the older spelling.


class OlmoAttention(SelfAttention):
    """Every rank computes all queries and keys, which spares the norms a collective in each layer."""

    def __init__(self, weights: WeightProvider, model: ModelSpec, index: int, prefix: str, input_size: int) -> None:
        super().__init__(weights, model, index, prefix, input_size)
        spec = model.attention_layers[index]
        heads, size = weights.shard.heads(spec.num_heads, spec.num_kv_heads), spec.head_dim
        keys_start, values_start = spec.num_heads * size, (spec.num_heads + spec.num_kv_heads) * size
        self._values = range(values_start, values_start + len(heads.keys) * size)
        # Each has its columns of the product, its norm, and this rank's columns among those.
        self._normed_parts = [
            (columns, model.norm(weights, prefix + name, len(columns)), range(own.start * size, own.stop * size))
            for columns, name, own in (
                (range(keys_start), model.names.query_norm, heads.queries),
                (range(keys_start, values_start), model.names.key_norm, heads.keys),
            )
        ]

    def matrices(self, spec: AttentionSpec, names: TensorNames, heads: HeadShard) -> QkvMatrices:
        whole = qkv_matrices(spec, names, UNSHARDED.heads(spec.num_heads, spec.num_kv_heads))
        return whole._replace(value=qkv_matrices(spec, names, heads).value)

    def qkv(self, context: ForwardContext, hidden_states: Activations, norm: Norm | None) -> Activations:
        ops, product, parts = context.backend, super().qkv(context, hidden_states, norm), []
        for columns, part_norm, own in self._normed_parts:
            normed = ops.normalize(ops.take_columns(product, columns), part_norm)
            parts.append(normed if len(own) == len(columns) else ops.take_columns(normed, own))
        return ops.join_columns([*parts, ops.take_columns(product, self._values)])


class OlmoLayer(Gemma3Layer):
    def new_mixer(
        self, weights: WeightProvider, model: ModelSpec, index: int, prefix: str, input_size: int
    ) -> TokenMixer:
        return OlmoAttention(weights, model, index, prefix, input_size)


def _gguf_config(file: GgufFile, config: Mapping[str, Any]) -> dict[str, Any]:
    """Both generations have one architecture in GGUF. OLMo 3 is the one with a window."""
    metadata, settings = file.metadata, {}
    factors = [metadata[key] for key in _YARN_FACTOR_KEYS if key in metadata]
    if factors and (scaling := config.get("rope_scaling")):
        settings["rope_scaling"] = scaling | {"attention_factor": factors[0]}
    if not metadata.get("attention.sliding_window"):
        return settings
    theta = metadata.get("rope.freq_base_swa", config["rope_theta"])
    ropes = {
        "full_attention": {"rope_type": "default"},
        "sliding_attention": {"rope_type": "default", "rope_theta": theta},
    }
    return settings | gguf_layer_types(file, config) | {"model_type": "olmo3", "rope_parameters": ropes}


class Olmo2(Family):
    architecture = "Olmo2ForCausalLM"
    names = TensorNames(input_norm=None, mlp_norm=None)
    layer_class = OlmoLayer
    gguf = GgufMapping(
        architecture="olmo2",
        read_config=_gguf_config,
        further_keys=(*GGUF_WINDOW_KEYS, *_YARN_FACTOR_KEYS, "rope.freq_base_swa"),
        layer_tensors=GGUF_NORMS,
    )

    def attention(self, index: int) -> AttentionSpec:
        bias = self.config.attention_bias
        return replace(super().attention(index), qkv_bias=bias, output_bias=bias)


class Olmo3(Olmo2):
    architecture = "Olmo3ForCausalLM"

    def attention(self, index: int) -> AttentionSpec:
        return replace(super().attention(index), sliding_window=self.sliding_window(index))

    def rope_parameters(self, index: int) -> dict[str, Any]:
        return dict(self.config.rope_parameters[self.per_layer("layer_types", index)])
