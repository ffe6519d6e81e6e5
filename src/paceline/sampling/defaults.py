"""The sampling settings and end tokens that a model's authors chose."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from paceline.errors import ModelError, OptionError
from paceline.loader.source import ModelSource
from paceline.sampling.params import SamplingParams
from paceline.utils.checks import check_integer, check_list

if TYPE_CHECKING:  # It imports torch, which the server's front process does without.
    from paceline.loader.gguf.source import GgufSource

# For each field of SamplingParams that a model can set, its key in generation_config.json.
_CONFIG_KEYS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_tokens": "max_new_tokens",
}
_SUPPRESSING_BIAS = -100.0  # the lowest that a request may give


@dataclass(frozen=True)
class GenerationDefaults:
    """A model's default sampling settings, and the tokens that end its output."""

    params: SamplingParams
    eos_token_ids: frozenset[int]

    @classmethod
    def read(cls, source: "ModelSource | GgufSource", tokenizer_ends: Sequence[int]) -> Self:
        """Reads the model's generation config, whose end tokens join the tokenizer's."""
        config = source.generation_config()
        settings: dict[str, Any] = {name: config.get(key) for name, key in _CONFIG_KEYS.items()}
        if config.get("do_sample") is False:
            settings["temperature"] = 0
        eos = config["eos_token_id"]
        eos_tokens = [*(eos if isinstance(eos, list) else [eos]), *tokenizer_ends]
        try:
            checked = frozenset(check_integer("eos_token_id", token, 0) for token in eos_tokens if token is not None)
            # A multimodal model lists here the tokens that only its images and audio may have.
            suppressed = check_list("suppress_tokens", config.get("suppress_tokens") or [], "a list of token ids")
            bias = {check_integer("suppress_tokens", token, 0): _SUPPRESSING_BIAS for token in suppressed}
            return cls(SamplingParams(**settings, logit_bias=bias or None), checked)
        except OptionError as error:
            raise ModelError(f"{source.generation_config_name} of {source.name} is not valid: {error}") from error

    def fill(self, params: SamplingParams) -> SamplingParams:
        """Returns `params` with the model's default in place of each setting that is None."""
        missing = {name: getattr(self.params, name) for name in _CONFIG_KEYS if getattr(params, name) is None}
        if missing.get("max_tokens") is not None:
            missing["max_tokens"] = max(missing["max_tokens"], params.min_tokens)
        if self.params.logit_bias:
            missing["logit_bias"] = {**self.params.logit_bias, **(params.logit_bias or {})}
        return replace(params, **missing)
