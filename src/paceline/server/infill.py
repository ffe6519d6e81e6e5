"""A completion's `suffix`, with which a code model fills in the middle."""

from collections.abc import Sequence
from dataclasses import replace

from paceline.engine.input_processor import InputProcessor
from paceline.errors import OptionError
from paceline.sampling.params import SamplingParams
from paceline.server.body_limits import MAX_COMMAS
from paceline.server.errors import bad_request

# Each prompt of a list gets a copy of the suffix, so a small body could stand for far more tokens than any can hold.
_MAX_COPIED_TOKENS = MAX_COMMAS


class Infill:
    def __init__(self, input_processor: InputProcessor, suffix: str) -> None:
        self._tokenizer, self._limit = input_processor.tokenizer, input_processor.max_model_len
        if (tokens := self._tokenizer.fim_tokens) is None:
            message = (
                "suffix needs a model that can fill in the middle, and this one has no tokens for that, such as "
                "<|fim_prefix|>; leave it out, or serve a code model such as Qwen2.5-Coder or Granite"
            )
            raise bad_request("suffix", message, "unsupported_parameter")
        self._tokens = tokens
        self._end_tokens = sorted(token for token in tokens.markers if token < input_processor.limits.vocab_size)
        encoded = self._tokenizer.encode_as_text(suffix, limit=self._limit, field="suffix", continues_text=True)
        self._ending = [tokens.suffix, *encoded, tokens.middle]

    def encode(self, prompts: Sequence[str | list[int]], *, add_special_tokens: bool) -> list[list[int]]:
        if (num_copied := len(prompts) * len(self._ending)) > _MAX_COPIED_TOKENS:
            message = f"suffix makes {num_copied:,} tokens in all the prompts, and the limit is {_MAX_COPIED_TOKENS:,}"
            raise OptionError(f"{message}; send fewer prompts", "suffix")
        return [self._beginning(prompt, add_special_tokens=add_special_tokens) + self._ending for prompt in prompts]

    def with_end_tokens(self, params: SamplingParams) -> SamplingParams:
        """A marker begins another file or another hole, so it ends the middle as the model's own end tokens do."""
        if params.ignore_eos:
            return params
        return replace(params, stop_token_ids=[*(params.stop_token_ids or ()), *self._end_tokens])

    def _beginning(self, prompt: str | list[int], *, add_special_tokens: bool) -> list[int]:
        """A beginning-of-sequence token stays in front of the marker."""
        lead = self._tokenizer.leading_token_ids
        if isinstance(prompt, str):
            prompt = lead * add_special_tokens + self._tokenizer.encode_as_text(prompt, limit=self._limit)
        count = len(lead) if prompt[: len(lead)] == lead else 0
        return [*prompt[:count], self._tokens.prefix, *prompt[count:]]
