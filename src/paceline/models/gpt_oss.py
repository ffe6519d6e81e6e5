"""gpt-oss: attention sinks, a sliding window in every other layer, and experts with biases and a clamped SwiGLU."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from paceline.backends.coded_formats import CODED_FORMATS
from paceline.backends.shapes import SWIGLU_ALPHA, SWIGLU_LIMIT, Routing
from paceline.models.family import Family, GgufFile, GgufMapping
from paceline.models.spec import AttentionSpec, ExpertStacking, ModelSpec, MoeSpec, TensorNames


def _gguf_config(file: GgufFile, config: Mapping[str, Any]) -> dict[str, Any]:
    """Older converters did not record that the model's YaRN is not truncated.

    A file with no scaling must say so, since the default of transformers' config is YaRN.
    """
    scaling = config.get("rope_scaling", {"rope_type": "default"})
    return {"rope_scaling": {"truncate": False} | scaling if scaling["rope_type"] == "yarn" else scaling}


class GptOss(Family):
    architecture = "GptOssForCausalLM"
    names = TensorNames(router="mlp.router", expert_stacking=ExpertStacking(is_transposed=True, is_interleaved=True))
    gguf = GgufMapping(
        architecture="gpt-oss",
        keys={
            "attention.sliding_window": "sliding_window",
            "expert_count": "num_local_experts",
            "expert_used_count": "num_experts_per_tok",
            "expert_feed_forward_length": "intermediate_size",
        },
        read_config=_gguf_config,
        layer_tensors=(("attn_sinks.weight", names.sinks), ("post_attention_norm", "post_attention_layernorm")),
    )

    def describe(self) -> ModelSpec:
        self.require("hidden_act", "silu")
        # The config class has these two keys only in recent versions of transformers.
        self.require("swiglu_alpha", SWIGLU_ALPHA, None)
        self.require("swiglu_limit", SWIGLU_LIMIT, None)
        spec = super().describe()
        return spec if self.config.dtype else replace(spec, dtype="bfloat16")  # The published configs name none.

    def attention(self, index: int) -> AttentionSpec:
        bias, window = self.config.attention_bias, self.sliding_window(index)
        return replace(super().attention(index), sliding_window=window, qkv_bias=bias, output_bias=bias, sinks=True)

    def mlp(self, index: int) -> MoeSpec:
        num_experts = self.size("num_local_experts", 1024)
        return MoeSpec(
            num_experts=num_experts,
            intermediate_size=self.size("intermediate_size"),
            activation="clamped_swiglu",
            routing=Routing(self.size("num_experts_per_tok", num_experts), renormalizes=True),
            bias=True,
            router_bias=True,
            split_block=CODED_FORMATS["mxfp4"].block_inputs,
        )
