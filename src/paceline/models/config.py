"""Turns a config.json into a `ModelSpec`, and refuses a config that Paceline would not run as it is meant."""

import reprlib
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from transformers import AutoConfig

from paceline.errors import ModelError
from paceline.models.family import ACTIVATIONS, UnsupportedConfigError
from paceline.models.registry import MULTIMODAL_TYPES, find_family, supported_architectures
from paceline.models.rope import ROPE_TYPES
from paceline.models.spec import ModelSpec
from paceline.utils.checks import check_integer, check_known, check_list

ROPE_KEYS = ("rope_scaling", "rope_parameters")
_LEGACY_KEYS = ("rope_theta", "rope_scaling", "torch_dtype", "head_dim")

# Keys that change the result in some engine, each with the values at which it changes nothing; None always counts as
# such a value. transformers passes over a key that the family's config class lacks, and so would we, without a word.
# A key that the class does have is the family's to implement. Other unknown keys are common, and harmless.
_RESULT_CHANGING_KEYS: dict[str, tuple[object, ...]] = {
    "alibi": (False,),
    "attention_chunk_size": (),
    "attention_multiplier": (),
    "attn_logit_softcapping": (0,),
    "attn_output_gate": (False,),
    "attn_temperature_tuning": (False,),
    "clip_qkv": (),
    "embedding_multiplier": (1,),
    "final_logit_softcapping": (0,),
    "is_causal": (True,),
    "llama_4_scaling": (),
    "llama_4_scaling_beta": (0,),
    "logit_scale": (1,),
    "logits_scaling": (1,),
    "no_rope_layer_interval": (),
    "no_rope_layers": ([],),
    "num_kv_shared_layers": (0,),
    "parallel_attn": (False,),
    "partial_rotary_factor": (1,),
    "query_pre_attn_scalar": (),
    "residual_multiplier": (1,),
    "rope_interleaved": (False,),
    "rope_local_base_freq": (),
    "rope_traditional": (False,),
    "rotary_pct": (1,),
    "use_alibi": (False,),
    "use_bidirectional_attention": (False,),
    "use_parallel_residual": (False,),
}
_WHAT_IS_SUPPORTED = (
    "causal attention, full or with a sliding window",
    f"the rope types {' / '.join(ROPE_TYPES)}",
    f"the activations {' / '.join(ACTIVATIONS)}",
)


def parse_config(
    name: str,
    config_json: dict[str, Any],
    overrides: Mapping[str, Any] | None = None,
    *,
    config_name: str = "config.json",
) -> ModelSpec:
    """`name` is the model's, and like `config_name` is for error messages. `overrides` are the option hf_overrides."""
    config_json, overrides = _text_config(config_json), dict(overrides or {})
    if isinstance(nested := overrides.get("text_config"), Mapping):  # as vLLM takes them for a multimodal model
        del overrides["text_config"]
        overrides |= nested
    settings = _apply_overrides(config_json, overrides)
    model_type = str(settings.get("model_type"))
    family = find_family(model_type)
    architectures = settings.get("architectures")
    if family is None or architectures not in (None, [], [family.architecture], family.architecture):
        named = f"{architectures!r} (model_type {model_type!r})" if architectures else repr(model_type)
        raise ModelError(f"{name} has the architecture {named}; Paceline runs {', '.join(supported_architectures())}")
    family_keys = {*AutoConfig.for_model(model_type).to_dict(), *family.further_keys}
    try:
        foreign = _foreign_settings(settings, family_keys)
        _refuse_result_changing_keys(foreign)
        spec = _limit_context(name, family(AutoConfig.for_model(**settings)).describe(), foreign)
    except UnsupportedConfigError as error:
        raise ModelError(
            f"{name} has {error.key} {reprlib.repr(error.value)} in its config, which Paceline does not implement for "
            f"{family.architecture}; it supports {error.supported}"
        ) from None
    except Exception as error:  # transformers refuses a bad value with any of several types
        cause = " ".join(str(error).split())
        raise ModelError(
            f"the config of {name} is not valid ({cause}); correct {config_name} or hf_overrides"
        ) from error
    check_known(overrides, sorted({*config_json, *family_keys, *_LEGACY_KEYS}), "key in hf_overrides:")
    return spec


def _text_config(config_json: dict[str, Any]) -> dict[str, Any]:
    """Returns the config of a multimodal checkpoint's text model, and any other config as it is."""
    model_type, text = config_json.get("model_type"), config_json.get("text_config")
    if model_type not in MULTIMODAL_TYPES or not isinstance(text, dict):
        return config_json
    defaults = AutoConfig.for_model(model_type)
    inherited = {"model_type": defaults.text_config.model_type, "tie_word_embeddings": defaults.tie_word_embeddings}
    outer = {
        key: config_json[key]
        for key in ("tie_word_embeddings", "dtype", "torch_dtype")
        if config_json.get(key) is not None
    }
    return inherited | text | outer | {"architectures": None}


def _apply_overrides(config_json: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Rope settings have two spellings. An override in either replaces both, but keeps the rope's base and width."""
    settings = {key: dict(value) if isinstance(value, dict) else value for key, value in config_json.items()}
    for key in ROPE_KEYS:
        if isinstance(settings.get(key), dict) and "rope_theta" in settings[key]:
            settings["rope_theta"] = settings[key].pop("rope_theta")
        if any(other in overrides for other in ROPE_KEYS):
            replaced = settings.pop(key, None)
            if isinstance(replaced, dict) and "partial_rotary_factor" in replaced:
                settings["partial_rotary_factor"] = replaced["partial_rotary_factor"]
    return settings | {key: dict(value) if isinstance(value, Mapping) else value for key, value in overrides.items()}


def _foreign_settings(settings: Mapping[str, Any], family_keys: Collection[str]) -> dict[str, Any]:
    """The settings that are given, at the top or among the rope's, and that the family's config class lacks."""
    sections = [settings, *(settings[key] for key in ROPE_KEYS if isinstance(settings.get(key), dict))]
    given = (item for section in sections for item in section.items())
    return {key: value for key, value in given if key not in family_keys and value is not None}


def _refuse_result_changing_keys(foreign: Mapping[str, Any]) -> None:
    for key, neutral_values in _RESULT_CHANGING_KEYS.items():
        if key in foreign and foreign[key] not in neutral_values:
            raise UnsupportedConfigError(key, foreign[key], _WHAT_IS_SUPPORTED)
    for layer_type in check_list("layer_types", foreign.get("layer_types", ()), "a list"):
        if layer_type != "full_attention":
            raise UnsupportedConfigError("layer_types", layer_type, ["full_attention"])


def _limit_context(name: str, spec: ModelSpec, foreign: Mapping[str, Any]) -> ModelSpec:
    """Some keys change attention only past a certain length. Up to that length the model runs exactly."""
    limits = {}
    if dual_chunk := foreign.get("dual_chunk_attention_config"):
        if not isinstance(dual_chunk, dict) or "chunk_size" not in dual_chunk:
            raise UnsupportedConfigError("dual_chunk_attention_config", dual_chunk, _WHAT_IS_SUPPORTED)
        chunk_length = dual_chunk["chunk_size"] - dual_chunk.get("local_size", 0)
        unscaled_length = dual_chunk.get("original_max_position_embeddings") or chunk_length
        limits["dual_chunk_attention_config"] = min(chunk_length, unscaled_length)
    if foreign.get("sliding_window") and foreign.get("use_sliding_window", True):
        limits["sliding_window"] = foreign["sliding_window"]
    for key, limit in limits.items():
        if check_integer(f"the length in {key}", limit, 1) < spec.max_model_len:
            notice = (
                f"The context of {name} is limited to {limit:,} tokens: "
                f"its config has {key}, which Paceline does not implement for {spec.model_type} models."
            )
            spec = replace(spec, max_model_len=limit, notices=(*spec.notices, notice))
    return spec
