"""SmolLM3: Llama, except that some layers, by default every fourth, have no positional encoding."""

from dataclasses import replace

from paceline.models.family import GgufMapping
from paceline.models.llama import Llama
from paceline.models.spec import AttentionSpec


class SmolLm3(Llama):
    architecture = "SmolLM3ForCausalLM"
    gguf = GgufMapping(architecture="smollm3", interleaves_rope=True, keys={"attention.rope_pattern": "no_rope_layers"})

    def attention(self, index: int) -> AttentionSpec:
        spec = replace(super().attention(index), sliding_window=self.sliding_window(index))
        uses_rope = self.per_layer("no_rope_layers", index)  # despite the key's name, 1 means that the layer has rope
        return spec if uses_rope else replace(spec, rope=None)
