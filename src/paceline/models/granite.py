"""Granite: a Llama decoder with a multiplier on its embedding, its attention scores, its blocks and its logits."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from paceline.backends.shapes import Routing
from paceline.models.family import Family, GgufFile, GgufMapping, UnsupportedConfigError
from paceline.models.spec import AttentionSpec, MlpSpec, ModelSpec, MoeSpec, TensorNames
from paceline.utils.checks import check_number

_GGUF_MULTIPLIERS = {
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
# The converter writes these for every `granitemoehybrid` checkpoint, even if it has no Mamba layer and no experts.
_UNUSED_GGUF_KEYS = (
    *(f"ssm.{key}" for key in ("conv_kernel", "state_size", "group_count", "inner_size", "time_step_rank")),
    "expert_shared_feed_forward_length",
)


def _gguf_config(file: GgufFile, config: Mapping[str, Any]) -> dict[str, Any]:
    if file.metadata.get("rope.scaling.finetuned") is False:
        raise ValueError("rope.scaling.finetuned turns rope off, as only a Granite with Mamba layers does")
    num_kv_heads = config["num_key_value_heads"]
    is_repeated = isinstance(num_kv_heads, list) and len(set(num_kv_heads)) == 1
    return {
        "num_key_value_heads": num_kv_heads[0] if is_repeated else num_kv_heads,
        "attention_multiplier": file.metadata.get("attention.scale") or config["head_dim"] ** -0.5,
    }


class Granite(Family):
    architecture = "GraniteForCausalLM"
    gguf = GgufMapping(
        architecture="granite",
        interleaves_rope=True,
        keys=_GGUF_MULTIPLIERS,
        read_config=_gguf_config,
        further_keys=("attention.scale", *_UNUSED_GGUF_KEYS),
    )

    def describe(self) -> ModelSpec:
        return replace(
            super().describe(),
            embedding_scale=self._multiplier("embedding_multiplier"),
            residual_scale=self._multiplier("residual_multiplier"),
            logit_scale=1 / self._multiplier("logits_scaling"),
        )

    def attention(self, index: int) -> AttentionSpec:
        scale, bias = self._multiplier("attention_multiplier"), self.config.attention_bias
        return replace(super().attention(index), scale=scale, qkv_bias=bias, output_bias=bias)

    def mlp(self, index: int) -> MlpSpec | MoeSpec:
        size = self.size("intermediate_size")
        return MlpSpec(intermediate_size=size, activation=self.activation, bias=self.config.mlp_bias)

    def _multiplier(self, key: str) -> float:
        return float(check_number(key, getattr(self.config, key), 1e-6, 1e6))


class GraniteMoe(Granite):
    architecture = "GraniteMoeForCausalLM"
    names = TensorNames(router="block_sparse_moe.router.layer", experts="block_sparse_moe.experts.")
    gguf = replace(
        Granite.gguf,
        architecture="granitemoe",
        keys=_GGUF_MULTIPLIERS | {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"},
        further_keys=("attention.scale",),
    )

    def describe(self) -> ModelSpec:
        # With 16-bit KV, a logprob of Granite 3.1 1B-A400M can be off by more than 2.
        return replace(super().describe(), magnifies_kv_rounding=True)

    def mlp(self, index: int) -> MoeSpec:
        num_experts = self.size("num_local_experts", 1024)
        return MoeSpec(
            num_experts=num_experts,
            intermediate_size=self.size("intermediate_size"),
            activation=self.activation,
            routing=Routing(self.size("num_experts_per_tok", num_experts), renormalizes=True),
        )


class GraniteMoeHybrid(Granite):
    """Granite 4's dense models, which have this type but no Mamba layers or experts. In GGUF they are `granite`."""

    architecture = "GraniteMoeHybridForCausalLM"
    names = TensorNames(mlp="shared_mlp.", fused_gate_up="input_linear", down="output_linear")

    def attention(self, index: int) -> AttentionSpec:
        if self.per_layer("layer_types", index) not in ("attention", "full_attention"):
            raise UnsupportedConfigError("layer_types", "mamba", ["attention"])
        spec = super().attention(index)
        return spec if self.config.position_embedding_type == "rope" else replace(spec, rope=None)

    def mlp(self, index: int) -> MlpSpec:
        self.require("num_local_experts", 0)
        return MlpSpec(intermediate_size=self.size("shared_intermediate_size"), activation=self.activation)
