"""What a request asks of sampling."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from paceline.sampling.schema import checked_schema
from paceline.utils.checks import check_flag, check_integer, check_list, check_number, refuse

MAX_LOGPROBS = 256
MAX_CHOICES = 1024
MAX_STOPS = 256
MAX_STOP_CHARACTERS = 4096

_WHOLE_NUMBERS: dict[str, tuple[int, int | None]] = {
    "n": (1, MAX_CHOICES),
    "max_tokens": (0, None),
    "min_tokens": (0, None),
    "top_k": (-1, None),
    "seed": (-(2**63), 2**64 - 1),
    "logprobs": (0, MAX_LOGPROBS),
    "prompt_logprobs": (0, MAX_LOGPROBS),
}
# least, most, and whether least itself is refused
_NUMBERS = {
    "temperature": (0, 100, False),
    "top_p": (0, 1, True),
    "min_p": (0, 1, False),
    "repetition_penalty": (0.01, 100, False),
    "presence_penalty": (-2, 2, False),
    "frequency_penalty": (-2, 2, False),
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
    json_schema: Mapping[str, Any] | None = None
    prediction: str | None = None
    speculative: bool = True
    verify: str | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            default = getattr(SamplingParams, name)
            object.__setattr__(self, name, default if value is None else _checked(name, value))
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            refuse("min_tokens", self.min_tokens, f"at most max_tokens ({self.max_tokens})")


def setting_range(name: str) -> dict[str, float]:
    """In JSON Schema's words; empty for a setting that is no number."""
    least, most, *_ = _WHOLE_NUMBERS.get(name) or _NUMBERS.get(name) or (None, None)
    return {word: bound for word, bound in (("minimum", least), ("maximum", most)) if bound is not None}


def _checked(name: str, value: object) -> object:
    if name in _WHOLE_NUMBERS:
        return check_integer(name, value, *_WHOLE_NUMBERS[name])
    if name in _NUMBERS:
        least, most, above = _NUMBERS[name]
        return check_number(name, value, least, most, above=above)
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
    if name == "verify":
        return value if value == "full" else refuse(name, value, '"full", or left out for the engine\'s setting')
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
