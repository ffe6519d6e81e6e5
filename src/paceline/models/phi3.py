"""Phi-3 and Phi-4: a Llama decoder with fused projections, and often with LongRoPE on a part of each head."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from paceline.models.family import Family, GgufFile, GgufMapping
from paceline.models.spec import AttentionSpec, TensorNames

_FACTORS = {"long_factor": "rope_factors_long.weight", "short_factor": "rope_factors_short.weight"}


def _gguf_config(file: GgufFile, config: Mapping[str, Any]) -> dict[str, Any]:
    metadata, head_dim = file.metadata, config["head_dim"]
    settings = {
        "partial_rotary_factor": metadata.get("rope.dimension_count", head_dim) / head_dim,
        "sliding_window": metadata.get("attention.sliding_window") or None,
        "original_max_position_embeddings": metadata.get(
            "rope.scaling.original_context_length", config["max_position_embeddings"]
        ),
    }
    if file.vectors:
        rope = {"rope_type": "longrope", "attention_factor": metadata.get("rope.scaling.attn_factor")}
        settings["rope_scaling"] = rope | {key: file.vectors[name] for key, name in _FACTORS.items()}
    return settings


class Phi3(Family):
    architecture = "Phi3ForCausalLM"
    further_keys = ("partial_rotary_factor",)
    names = TensorNames(fused_qkv="self_attn.qkv_proj", fused_gate_up="gate_up_proj")
    gguf = GgufMapping(
        architecture="phi3",
        read_config=_gguf_config,
        further_keys=("rope.dimension_count", "attention.sliding_window", "rope.scaling.attn_factor"),
        config_tensors=tuple(_FACTORS.values()),
        layer_tensors=(("attn_qkv", "self_attn.qkv_proj"), ("ffn_up", "mlp.gate_up_proj")),
        strips_after=lambda token: token not in ("<unk>", "<s>", "<|endoftext|>"),
    )

    def attention(self, index: int) -> AttentionSpec:
        return replace(super().attention(index), sliding_window=self.sliding_window(index))
