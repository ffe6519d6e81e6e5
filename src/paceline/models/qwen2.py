"""Qwen2 and Qwen2.5: the queries, keys and values have a bias, and the later layers may have a sliding window."""

from dataclasses import replace

from paceline.models.family import Family, GgufMapping
from paceline.models.spec import AttentionSpec


class Qwen2(Family):
    architecture = "Qwen2ForCausalLM"
    gguf = GgufMapping(architecture="qwen2")

    def attention(self, index: int) -> AttentionSpec:
        return replace(super().attention(index), qkv_bias=True, sliding_window=self.sliding_window(index))
