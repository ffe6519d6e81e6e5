"""A request's sampling settings, and the checks of their values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from paceline.sampling.schema import checked_schema
from paceline.utils.checks import check_flag, check_integer, check_list, check_number, refuse
from paceline.utils.foreign_names import refusing_foreign

MAX_LOGPROBS = 256
MAX_CHOICES = 1024
MAX_STOPS = 256
MAX_STOP_CHARACTERS = 4096


class _FloatRange(NamedTuple):
    minimum: float
    maximum: float
    excludes_minimum: bool = False


# The minimum and maximum of each integer setting.
_INTEGER_RANGES: dict[str, tuple[int, int | None]] = {
    "n": (1, MAX_CHOICES),
    "max_tokens": (0, None),
    "min_tokens": (0, None),
    "thinking_token_budget": (-1, None),
    "top_k": (-1, None),
    "seed": (-(2**63), 2**64 - 1),
    "logprobs": (0, MAX_LOGPROBS),
    "prompt_logprobs": (0, MAX_LOGPROBS),
}
_FLOAT_RANGES = {
    "temperature": _FloatRange(0, 100),
    "top_p": _FloatRange(0, 1, excludes_minimum=True),
    "min_p": _FloatRange(0, 1),
    "repetition_penalty": _FloatRange(0.01, 100),
    "presence_penalty": _FloatRange(-2, 2),
    "frequency_penalty": _FloatRange(-2, 2),
}


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to continue a prompt. A setting left as None takes its value from the model's generation config."""

    n: int = 1
    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    thinking_token_budget: int | None = None
    json_schema: Mapping[str, Any] | None = None
    prediction: str | None = None
    speculative: bool = True
    verify: str | None = None
    lora: str | None = None
    cache_salt: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            default = getattr(SamplingParams, name)
            object.__setattr__(self, name, default if value is None else _checked(name, value))
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            refuse("min_tokens", self.min_tokens, f"at most max_tokens ({self.max_tokens})")


SamplingParams.__init__ = refusing_foreign("setting")(SamplingParams.__init__)  # type: ignore[method-assign]


def setting_range(name: str) -> dict[str, float]:
    """Returns a setting's bounds as JSON Schema keywords. The result is empty if the setting is not a number."""
    minimum, maximum, *_ = _INTEGER_RANGES.get(name) or _FLOAT_RANGES.get(name) or (None, None)
    bounds = {"minimum": minimum, "maximum": maximum}
    return {keyword: bound for keyword, bound in bounds.items() if bound is not None}


def _checked(name: str, value: object) -> object:
    """Validates one setting, and returns it in its canonical type. A setting that is not listed here is a flag."""
    if name in _INTEGER_RANGES:
        value = int(value) if isinstance(value, float) and value.is_integer() else value  # as JSON often has it
        return check_integer(name, value, *_INTEGER_RANGES[name])
    if name in _FLOAT_RANGES:
        bounds = _FLOAT_RANGES[name]
        return check_number(name, value, bounds.minimum, bounds.maximum, above=bounds.excludes_minimum)
    if name == "stop":
        return _checked_stops(value)
    if name == "stop_token_ids":
        return tuple(check_integer(name, token, 0) for token in check_list(name, value, "a list of token ids"))
    if name == "logit_bias":
        return _checked_bias(value)
    if name == "json_schema":
        return checked_schema(name, value)
    if name == "prediction":
        return value if isinstance(value, str) else refuse(name, value, "text")
    if name in ("lora", "cache_salt"):
        return value if isinstance(value, str) and value else refuse(name, value, "text that is not empty")
    if name == "verify":
        expected = '"full" or "deferred", or left out for the engine\'s setting'
        return value if value in ("full", "deferred") else refuse(name, value, expected)
    check_flag(name, value)
    return value


def _checked_stops(value: object) -> tuple[object, ...]:
    expected = f"up to {MAX_STOPS} strings of 1 to {MAX_STOP_CHARACTERS} characters"
    stops = (value,) if isinstance(value, str) else check_list("stop", value, expected)
    if len(stops) > MAX_STOPS or not all(
        isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_CHARACTERS for stop in stops
    ):
        refuse("stop", value, expected)
    return stops


def _checked_bias(value: object) -> dict[int, float]:
    if not isinstance(value, Mapping):
        refuse("logit_bias", value, "a mapping from token id to bias")
    checked = {}
    for key, bias in value.items():
        token = int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key  # JSON keys are text
        checked[check_integer("logit_bias", token, 0)] = check_number("logit_bias", bias, -100, 100)
    return checked
