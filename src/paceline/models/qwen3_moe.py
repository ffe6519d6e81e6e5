"""Qwen3-MoE: Qwen3's attention, with a mixture of experts in place of most MLPs."""

from paceline.backends.shapes import Routing
from paceline.models.family import GgufMapping
from paceline.models.qwen3 import Qwen3
from paceline.models.spec import MlpSpec, MoeSpec


class Qwen3Moe(Qwen3):
    architecture = "Qwen3MoeForCausalLM"
    gguf = GgufMapping(
        architecture="qwen3moe",
        keys={
            "expert_count": "num_experts",
            "expert_used_count": "num_experts_per_tok",
            "expert_feed_forward_length": "moe_intermediate_size",
            "expert_weights_norm": "norm_topk_prob",
        },
        implied_config={"norm_topk_prob": True},
    )

    def mlp(self, index: int) -> MlpSpec | MoeSpec:
        is_dense = not self.config.num_experts or index in self.config.mlp_only_layers
        if is_dense or (index + 1) % self.size("decoder_sparse_step"):
            return super().mlp(index)
        num_experts = self.size("num_experts", 1024)
        return MoeSpec(
            num_experts=num_experts,
            intermediate_size=self.size("moe_intermediate_size"),
            activation=self.activation,
            routing=Routing(self.size("num_experts_per_tok", num_experts), self.config.norm_topk_prob),
        )
