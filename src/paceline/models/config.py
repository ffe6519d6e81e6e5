"""A checkpoint's config.json, reduced to what the decoder needs. Families differ only here."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from transformers import AutoConfig

from paceline.backends.protocol import Rope, Routing
from paceline.errors import ModelError, OptionError
from paceline.loader.source import ModelSource
from paceline.models.rope import ROPE_TYPES, make_rope
from paceline.utils.checks import check_integer, check_known

_ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}
_ROPE_KEYS = ("rope_scaling", "rope_parameters")
_OLD_KEYS = ("rope_theta", "rope_scaling", "torch_dtype", "head_dim")


@dataclass(frozen=True)
class MoeConfig:
    layers: frozenset[int]  # the others are dense
    experts: int
    intermediate: int
    routing: Routing


@dataclass(frozen=True)
class ModelConfig:
    family: str
    vocab_size: int
    hidden_size: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_model_len: int
    norm_epsilon: float
    rope: Rope
    dtype: str
    tied_embeddings: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    moe: MoeConfig | None


def read_config(source: ModelSource, overrides: Mapping[str, Any] | None = None) -> ModelConfig:
    stated = source.read_json("config.json")
    if stated is None:
        raise ModelError(f"{source.name} has no config.json; give a Hugging Face model's name or folder")
    if is_head(stated):
        raise ModelError(f"{source.name} is a draft head, not a model; name its model, and give the head as the draft")
    return parse_config(source.name, stated, overrides)


def is_head(stated: Mapping[str, Any]) -> bool:
    """The authors' configs may name Llama's architecture, so the reduced vocabulary counts as a sign too."""
    marked = "speculators_model_type" in stated or "draft_vocab_size" in stated
    return marked or "eagle3" in str(stated.get("architectures")).lower()


def parse_config(name: str, stated: dict[str, Any], overrides: Mapping[str, Any] | None = None) -> ModelConfig:
    settings = _apply_overrides(stated, overrides or {})
    if problem := _unsupported_architecture(settings):
        raise ModelError(f"{name} {problem}")
    try:
        parsed = AutoConfig.for_model(**settings)
        problem = _unsupported_feature(parsed)
        config = None if problem else _reduce(parsed)
    except Exception as error:  # transformers refuses a bad value with any of several types
        cause = " ".join(str(error).split())
        raise ModelError(f"the config of {name} is not valid ({cause}); correct config.json or hf_overrides") from error
    if config is None:
        raise ModelError(f"{name} uses {problem}, which Paceline does not support; choose another model")
    known = {*stated, *AutoConfig.for_model(config.family).to_dict(), *_OLD_KEYS}
    check_known(overrides or {}, sorted(known), "key in hf_overrides:")
    return config


def _apply_overrides(stated: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Rope settings have an old and a new spelling; an override in either replaces both, but keeps the base."""
    settings = {key: dict(value) if isinstance(value, dict) else value for key, value in stated.items()}
    for key in _ROPE_KEYS:
        if isinstance(settings.get(key), dict) and "rope_theta" in settings[key]:
            settings["rope_theta"] = settings[key].pop("rope_theta")
        if any(other in overrides for other in _ROPE_KEYS):
            settings.pop(key, None)
    return settings | {key: dict(value) if isinstance(value, Mapping) else value for key, value in overrides.items()}


def _unsupported_architecture(settings: Mapping[str, Any]) -> str | None:
    expected = _ARCHITECTURES.get(str(settings.get("model_type")))
    stated = settings.get("architectures") or [expected]
    if expected is None or stated != [expected]:
        found = stated if expected else settings.get("model_type")
        return f"has the architecture {found!r}; Paceline runs {', '.join(_ARCHITECTURES.values())}"
    if settings.get("quantization_config"):
        return "is already quantized; give the unquantized model, with quantization int8"
    return None


def _unsupported_feature(parsed: Any) -> str | None:
    if parsed.rope_parameters["rope_type"] not in ROPE_TYPES:
        return f"the rope type {parsed.rope_parameters['rope_type']!r}"
    if parsed.rope_parameters.get("partial_rotary_factor", 1) != 1:
        return "partial rotary embeddings"
    if parsed.hidden_act != "silu":
        return f"the activation {parsed.hidden_act!r}"
    slides_in_all = parsed.model_type == "qwen3_moe" and parsed.sliding_window
    if slides_in_all or "sliding_attention" in (getattr(parsed, "layer_types", None) or ()):
        return "sliding-window attention"
    return None


def _reduce(parsed: Any) -> ModelConfig:
    def size(name: str, most: int = 2**23) -> int:
        return check_integer(name, getattr(parsed, name), 1, most)

    heads, kv_heads = size("num_attention_heads", 1024), size("num_key_value_heads", 1024)
    head_dim = check_integer("head_dim", getattr(parsed, "head_dim", None) or size("hidden_size") // heads, 2, 256)
    if heads % kv_heads or head_dim % 2:
        raise OptionError("num_attention_heads must be a multiple of num_key_value_heads, and head_dim even")
    rope = parsed.rope_parameters
    max_model_len = size("max_position_embeddings", 2**27)
    if rope["rope_type"] == "yarn":
        rope["factor"] = rope.get("factor") or max_model_len / rope["original_max_position_embeddings"]
        max_model_len = max(max_model_len, int(rope["original_max_position_embeddings"] * rope["factor"]))
    attention_bias = parsed.model_type != "qwen2" and parsed.attention_bias
    dtype = str(parsed.dtype).removeprefix("torch.")
    return ModelConfig(
        family=parsed.model_type,
        vocab_size=size("vocab_size"),
        hidden_size=size("hidden_size"),
        intermediate=size("intermediate_size"),
        layers=size("num_hidden_layers", 1024),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        max_model_len=max_model_len,
        norm_epsilon=parsed.rms_norm_eps,
        rope=make_rope(head_dim, rope),
        dtype=dtype if dtype in ("bfloat16", "float16") else "float32",
        tied_embeddings=parsed.tie_word_embeddings,
        qkv_bias=parsed.model_type == "qwen2" or attention_bias,
        output_bias=attention_bias,
        mlp_bias=parsed.model_type == "llama" and parsed.mlp_bias,
        qk_norm=parsed.model_type in ("qwen3", "qwen3_moe"),
        moe=_reduce_experts(parsed) if parsed.model_type == "qwen3_moe" and parsed.num_experts else None,
    )


def _reduce_experts(parsed: Any) -> MoeConfig:
    experts = check_integer("num_experts", parsed.num_experts, 1, 1024)
    step = check_integer("decoder_sparse_step", parsed.decoder_sparse_step, 1)
    return MoeConfig(
        layers=frozenset(range(step - 1, parsed.num_hidden_layers, step)) - set(parsed.mlp_only_layers),
        experts=experts,
        intermediate=check_integer("moe_intermediate_size", parsed.moe_intermediate_size, 1, 2**23),
        routing=Routing(
            check_integer("num_experts_per_tok", parsed.num_experts_per_tok, 1, experts), parsed.norm_topk_prob
        ),
    )
