"""Mistral and Ministral: a Llama decoder with an optional sliding window. Ministral 3 also scales its far queries."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from paceline.models.family import Family, GgufFile, GgufMapping
from paceline.models.spec import AttentionSpec
from paceline.utils.checks import check_integer, check_number


class Mistral(Family):
    """Its GGUF files have Llama's architecture, and no window."""

    architecture = "MistralForCausalLM"
    further_keys: ClassVar[tuple[str, ...]] = ("layer_types",)

    def attention(self, index: int) -> AttentionSpec:
        return replace(super().attention(index), sliding_window=self.sliding_window(index))


class Ministral(Mistral):
    architecture = "MinistralForCausalLM"


def _gguf_config(file: GgufFile, config: Mapping[str, Any]) -> dict[str, Any]:
    rope = dict(config.get("rope_scaling") or {"rope_type": "default"})
    if multiplier := file.metadata.get("rope.scaling.yarn_log_multiplier"):
        rope |= {"mscale": 1.0, "mscale_all_dim": multiplier}
    return {"rope_scaling": rope | {"llama_4_scaling_beta": file.metadata.get("attention.temperature_scale", 0)}}


class Ministral3(Mistral):
    architecture = "Ministral3ForCausalLM"
    further_keys = ("llama_4_scaling_beta",)
    gguf = GgufMapping(
        architecture="mistral3",
        interleaves_rope=True,
        read_config=_gguf_config,
        further_keys=("rope.scaling.yarn_log_multiplier", "attention.temperature_scale"),
    )

    def attention(self, index: int) -> AttentionSpec:
        spec, parameters = super().attention(index), self.rope_parameters(index)
        if not (spec.rope and (growth := parameters.get("llama_4_scaling_beta"))):
            return spec
        key = "original_max_position_embeddings"
        rope = replace(
            spec.rope,
            query_growth=check_number("llama_4_scaling_beta", growth, 0, 10),
            query_interval=check_integer(key, parameters.get(key), 1, 2**30),
        )
        return replace(spec, rope=rope)
