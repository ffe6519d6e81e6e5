"""Qwen3.5 and its successors: three gated delta-net layers to each attention layer, and an MTP layer for drafting."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from paceline.backends.shapes import DeltaNetShape, Routing
from paceline.models.delta_net import GatedDeltaNet
from paceline.models.family import Family, GgufChange, GgufFile, GgufMapping, UnsupportedConfigError
from paceline.models.layers import DecoderLayer, TokenMixer
from paceline.models.spec import AttentionSpec, LayerSpec, ModelSpec, MoeSpec
from paceline.models.weight_loader import WeightProvider

_LAYER_TYPES = ("linear_attention", "full_attention")
_MAX_CONV_WIDTH = 4  # the kernels' limits
_MAX_STATE_SIDE = 256


class HybridLayer(DecoderLayer):
    def new_mixer(
        self, weights: WeightProvider, model: ModelSpec, index: int, prefix: str, input_size: int
    ) -> TokenMixer:
        if isinstance(shape := model.layers[index].attention, DeltaNetShape):
            return GatedDeltaNet(weights, model, shape, index, prefix + "linear_attn.")
        return super().new_mixer(weights, model, index, prefix, input_size)


def _gguf_config(file: GgufFile, config: Mapping[str, Any]) -> dict[str, Any]:
    metadata, num_mtp_layers = file.metadata, config.get("mtp_num_hidden_layers", 0)
    num_layers = config["num_hidden_layers"] - num_mtp_layers
    settings = {
        "num_hidden_layers": num_layers,
        "linear_value_head_dim": metadata["ssm.inner_size"] // config["linear_num_value_heads"],
        "partial_rotary_factor": metadata["rope.dimension_count"] / config["head_dim"],
    }
    if is_recurrent := metadata.get("attention.recurrent_layers"):
        settings["layer_types"] = [_LAYER_TYPES[not one] for one in is_recurrent[:num_layers]]
    return settings


def _gguf_changes(layer: LayerSpec) -> dict[str, GgufChange]:
    """In GGUF, value heads that are a multiple of the key heads' number apart share a key head."""
    if not isinstance(shape := layer.attention, DeltaNetShape):
        return {}
    heads = np.arange(shape.num_value_heads).reshape(-1, shape.num_key_heads).T.ravel()
    values = (heads[:, None] * shape.value_dim + np.arange(shape.value_dim)).ravel()
    first_value = shape.num_channels - len(values)
    channels = np.concatenate([np.arange(first_value), first_value + values])
    changes = {
        "in_proj_qkv.weight": GgufChange(rows=channels),
        "conv1d.weight": GgufChange(rows=channels),
        "in_proj_z.weight": GgufChange(rows=values),
        "in_proj_b.weight": GgufChange(rows=heads),
        "in_proj_a.weight": GgufChange(rows=heads),
        "dt_bias": GgufChange(rows=heads),
        "A_log": GgufChange(rows=heads, undo=lambda stored: stored.neg().log()),
        "out_proj.weight": GgufChange(columns=values if shape.num_value_heads > shape.num_key_heads else None),
    }
    return {"linear_attn." + name: change for name, change in changes.items()}


class Qwen35(Family):
    architecture = "Qwen3_5ForCausalLM"
    further_keys = ("partial_rotary_factor", "attn_output_gate")
    layer_class = HybridLayer
    gguf = GgufMapping(
        architecture="qwen35",
        keys={
            "ssm.conv_kernel": "linear_conv_kernel_dim",
            "ssm.state_size": "linear_key_head_dim",
            "ssm.group_count": "linear_num_key_heads",
            "ssm.time_step_rank": "linear_num_value_heads",
            "full_attention_interval": "full_attention_interval",
            "nextn_predict_layers": "mtp_num_hidden_layers",
        },
        read_config=_gguf_config,
        # The sections of the rope are for images. In text they all have the same position.
        further_keys=(
            "ssm.inner_size",
            "rope.dimension_count",
            "rope.dimension_sections",
            "attention.recurrent_layers",
        ),
        layer_tensors=(
            ("post_attention_norm", "post_attention_layernorm"),
            ("attn_qkv_gate", "linear_attn.in_proj_qkv", "linear_attn.in_proj_z"),
            ("attn_qkv", "linear_attn.in_proj_qkv"),
            ("attn_gate", "linear_attn.in_proj_z"),
            ("ssm_beta_alpha", "linear_attn.in_proj_b", "linear_attn.in_proj_a"),
            ("ssm_beta", "linear_attn.in_proj_b"),
            ("ssm_alpha", "linear_attn.in_proj_a"),
            ("ssm_conv1d", "linear_attn.conv1d"),
            ("ssm_a", "linear_attn.A_log"),
            ("ssm_dt.bias", "linear_attn.dt_bias"),
            ("ssm_norm", "linear_attn.norm"),
            ("ssm_out", "linear_attn.out_proj"),
        ),
        changes=_gguf_changes,
    )

    def describe(self) -> ModelSpec:
        self.require("attn_output_gate", None, True)
        self.require("output_gate_type", None, "swish", "silu")
        self.require("hidden_act", "silu")
        self.require("mlp_only_layers", None, [])
        spec = replace(super().describe(), norm_offset=1.0)
        has_mtp = getattr(self.config, "mtp_num_hidden_layers", 0) == 1
        if has_mtp and not getattr(self.config, "mtp_use_dedicated_embeddings", False):
            return replace(spec, mtp_layer=LayerSpec(attention=self.attention(0), mlp=self.mlp(0)))
        return spec

    def layer(self, index: int) -> LayerSpec:
        layer_type = self.per_layer("layer_types", index)
        if layer_type not in _LAYER_TYPES:
            raise UnsupportedConfigError("layer_types", layer_type, _LAYER_TYPES)
        return (
            super().layer(index)
            if layer_type == "full_attention"
            else LayerSpec(attention=self._delta_net(), mlp=self.mlp(index))
        )

    def attention(self, index: int) -> AttentionSpec:
        bias = self.config.attention_bias
        return replace(super().attention(index), qk_norm=True, output_gate=True, qkv_bias=bias, output_bias=bias)

    def _delta_net(self) -> DeltaNetShape:
        shape = DeltaNetShape(
            num_key_heads=self.size("linear_num_key_heads", 1024),
            num_value_heads=self.size("linear_num_value_heads", 1024),
            key_dim=self.size("linear_key_head_dim", _MAX_STATE_SIDE),
            value_dim=self.size("linear_value_head_dim", _MAX_STATE_SIDE),
            conv_width=self.size("linear_conv_kernel_dim", _MAX_CONV_WIDTH),
        )
        if shape.num_value_heads % shape.num_key_heads or shape.key_dim % 2:
            raise ValueError(
                "linear_num_value_heads must be a multiple of linear_num_key_heads, and linear_key_head_dim even"
            )
        return shape


class Qwen35Moe(Qwen35):
    architecture = "Qwen3_5MoeForCausalLM"
    gguf = replace(
        Qwen35.gguf,
        architecture="qwen35moe",
        keys={
            **Qwen35.gguf.keys,
            "expert_count": "num_experts",
            "expert_used_count": "num_experts_per_tok",
            "expert_feed_forward_length": "moe_intermediate_size",
            "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
        },
    )

    def mlp(self, index: int) -> MoeSpec:
        self.require("norm_topk_prob", None, True)
        num_experts = self.size("num_experts", 1024)
        return MoeSpec(
            num_experts=num_experts,
            intermediate_size=self.size("moe_intermediate_size"),
            activation=self.activation,
            routing=Routing(self.size("num_experts_per_tok", num_experts), renormalizes=True),
            shared_expert_size=self.size("shared_expert_intermediate_size"),
        )
