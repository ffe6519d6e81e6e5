"""Gemma 3: five layers with a sliding window to each full one, and a norm on both sides of every block."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from paceline.backends.handles import Activations
from paceline.models.context import ForwardContext
from paceline.models.family import Family, GgufFile, GgufMapping
from paceline.models.layers import DecoderLayer
from paceline.models.spec import AttentionSpec, ModelSpec, TensorNames
from paceline.models.weight_loader import WeightProvider
from paceline.utils.checks import check_number

GGUF_NORMS = (("post_attention_norm", "post_attention_layernorm"), ("post_ffw_norm", "post_feedforward_layernorm"))
GGUF_WINDOW_KEYS = ("attention.sliding_window", "attention.sliding_window_pattern")
_LAYERS_OF_27B = 62


class Gemma3Layer(DecoderLayer):
    def __init__(self, weights: WeightProvider, model: ModelSpec, index: int, prefix: str) -> None:
        super().__init__(weights, model, index, prefix)
        self._attention_output_norm = model.norm(weights, prefix + "post_attention_layernorm")
        self._mlp_output_norm = model.norm(weights, prefix + "post_feedforward_layernorm")

    def after_attention(self, context: ForwardContext, attended: Activations, residual: Activations) -> Activations:
        ops = context.backend
        projected = self.attention.project(context, attended, None)
        hidden_states = ops.normalize(projected, self._attention_output_norm, residual)
        return ops.normalize(self._feed_forward(context, hidden_states), self._mlp_output_norm, hidden_states)

    def _feed_forward(self, context: ForwardContext, hidden_states: Activations) -> Activations:
        return self.mlp.forward(context, hidden_states, self.mlp_norm, None)


def _gguf_config(file: GgufFile, config: Mapping[str, Any]) -> dict[str, Any]:
    """The file has no softmax scale. As in llama.cpp, it is that of the published model with so many layers."""
    is_27b = config["num_hidden_layers"] == _LAYERS_OF_27B
    scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    return {"query_pre_attn_scalar": scalar, **gguf_layer_types(file, config)}


def gguf_layer_types(file: GgufFile, config: Mapping[str, Any]) -> dict[str, Any]:
    """Reads `GGUF_WINDOW_KEYS`. A window with no pattern has that of the family."""
    num_layers, window = config["num_hidden_layers"], file.metadata.get("attention.sliding_window")
    layers = {"sliding_window": window} if window else {"layer_types": ["full_attention"] * num_layers}
    if window and (pattern := file.metadata.get("attention.sliding_window_pattern")):
        is_sliding = pattern if isinstance(pattern, list) else [(index + 1) % pattern for index in range(num_layers)]
        layers["layer_types"] = ["sliding_attention" if one else "full_attention" for one in is_sliding]
    return layers


class Gemma3(Family):
    architecture = "Gemma3ForCausalLM"
    further_keys: ClassVar[tuple[str, ...]] = ("rope_local_base_freq",)
    activation_key = "hidden_activation"
    names = TensorNames(mlp_norm="pre_feedforward_layernorm")
    layer_class: ClassVar[type[DecoderLayer]] = Gemma3Layer
    gguf = GgufMapping(
        architecture="gemma3",
        keys={"rope.freq_base_swa": "rope_local_base_freq", "final_logit_softcapping": "final_logit_softcapping"},
        read_config=_gguf_config,
        further_keys=GGUF_WINDOW_KEYS,
        layer_tensors=GGUF_NORMS,
    )

    def describe(self) -> ModelSpec:
        self.require("attn_logit_softcapping", None)
        self.require("use_bidirectional_attention", None, False, "vision")
        spec, cap = super().describe(), self.config.final_logit_softcapping
        return replace(
            spec,
            norm_offset=1.0,
            embedding_scale=spec.hidden_size**0.5,
            logit_cap=check_number("final_logit_softcapping", cap, 0, 1e6) if cap else None,
        )

    def attention(self, index: int) -> AttentionSpec:
        return replace(
            super().attention(index),
            scale=self.softmax_scale,
            sliding_window=self.sliding_window(index),
            qk_norm=True,
            qkv_bias=self.config.attention_bias,
            output_bias=self.config.attention_bias,
        )

    @property
    def softmax_scale(self) -> float:
        return float(
            check_number("query_pre_attn_scalar", self.config.query_pre_attn_scalar, 0, 1e6, above=True) ** -0.5
        )

    def rope_parameters(self, index: int) -> dict[str, Any]:
        return dict(self.config.rope_parameters[self.per_layer("layer_types", index)])
