"""Llama 2 and 3, and the models that share their architecture, such as SmolLM2."""

from dataclasses import replace

from paceline.models.family import Family, GgufMapping
from paceline.models.spec import AttentionSpec, MlpSpec


class Llama(Family):
    architecture = "LlamaForCausalLM"
    gguf = GgufMapping(architecture="llama", interleaves_rope=True)

    def attention(self, index: int) -> AttentionSpec:
        bias = self.config.attention_bias
        return replace(super().attention(index), qkv_bias=bias, output_bias=bias)

    def mlp(self, index: int) -> MlpSpec:
        size = self.size("intermediate_size")
        return MlpSpec(intermediate_size=size, activation=self.activation, bias=self.config.mlp_bias)
