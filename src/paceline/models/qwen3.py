"""Dense Qwen3: each query head and key head is normalized before rope."""

from dataclasses import replace

from paceline.models.family import Family, GgufMapping
from paceline.models.spec import AttentionSpec


class Qwen3(Family):
    architecture = "Qwen3ForCausalLM"
    gguf = GgufMapping(architecture="qwen3")

    def attention(self, index: int) -> AttentionSpec:
        return replace(
            super().attention(index),
            qk_norm=True,
            qkv_bias=self.config.attention_bias,
            output_bias=self.config.attention_bias,
            sliding_window=self.sliding_window(index),
        )
