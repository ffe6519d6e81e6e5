"""Checks a request against the model and its limits, and makes the sequences that serve it."""

import itertools
import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import Any

from paceline.backends.noise import noise_key
from paceline.engine.request import Request
from paceline.errors import OptionError
from paceline.kv_cache.manager import KvCacheManager
from paceline.kv_cache.partial.protocol import KvView
from paceline.loader.tokenizer import Message, Tokenizer
from paceline.sampling.defaults import GenerationDefaults
from paceline.sampling.grammar import ByteVocabulary, Grammar, json_rule
from paceline.sampling.logprobs import TokenLogprob
from paceline.sampling.output_state import Detokenizer, OutputState
from paceline.sampling.params import SamplingParams
from paceline.sampling.sampler import RequestSampler
from paceline.utils.checks import check_integer

_PREDICTION_LEAD = 4  # of the prompt's last tokens, by which lookup finds the prediction's start


class InputProcessor:
    """Touches no engine state, so a request can be refused before anything is queued."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        defaults: GenerationDefaults,
        new_view: Callable[[str | None], KvView],
        kv_manager: KvCacheManager,
        *,
        vocab_size: int,
        max_model_len: int,
    ) -> None:
        self.tokenizer = tokenizer
        self.max_model_len = max_model_len
        self._defaults = defaults
        self._vocab_size = vocab_size
        self._new_view = new_view
        self._offloads = kv_manager.offloads
        self._most_tokens = cache(kv_manager.most_tokens)
        self._ids = itertools.count()

    @cached_property
    def byte_vocabulary(self) -> ByteVocabulary:
        return ByteVocabulary(self.tokenizer, self._vocab_size, self._defaults.eos_token_ids)

    def encode_chat(
        self, messages: Sequence[Message], template_arguments: Mapping[str, Any] | None = None
    ) -> list[int]:
        return self.tokenizer.encode_chat(messages, template_arguments, limit=self.max_model_len)

    def grammar(self, params: SamplingParams) -> Grammar | None:
        if params.json_schema is None:
            return None
        return self.byte_vocabulary.compile(f"start: {json_rule(params.json_schema)}", "json_schema")

    def create_requests(
        self, prompt: str | Sequence[int], asked: SamplingParams, grammar: Grammar | None = None
    ) -> list[Request]:
        """One for each of the request's `n` choices. A `grammar` takes the place of its JSON schema."""
        tokens = self.tokenizer.encode(prompt, limit=self.max_model_len) if isinstance(prompt, str) else prompt
        params = self._defaults.fill(asked)
        kv_tokens = self._most_tokens(self._new_view(params.verify).footprint)
        max_tokens = self._answer_limit(
            len(tokens), params.max_tokens, kv_tokens, must_fit=asked.max_tokens is not None
        )
        tokens = self.checked_ids("prompt", tokens)
        self.checked_ids("logit_bias", list(params.logit_bias or ()))
        end_tokens = set(self.checked_ids("stop_token_ids", params.stop_token_ids or ()))
        if not params.ignore_eos:
            end_tokens |= self._defaults.eos_token_ids
        grammar = grammar or self.grammar(params)
        if grammar and params.ignore_eos:
            raise OptionError(
                "ignore_eos cannot go with structured output, which ends with the end token", "ignore_eos"
            )
        prediction = self._prediction(tokens, params.prediction)
        prompt_logprobs: list[TokenLogprob] | None = None if params.prompt_logprobs is None else []
        decode = partial(self.tokenizer.decode, skip_special_tokens=params.skip_special_tokens)
        seed = secrets.randbits(64) if params.seed is None else params.seed
        return [
            Request(
                next(self._ids),
                list(tokens),
                # Hashed, so that the second choice of one seed is not the first of the next.
                RequestSampler(
                    params,
                    noise_key(seed, -choice) if choice else seed,
                    tokens,
                    end_tokens,
                    grammar and grammar.fresh(),
                ),
                OutputState(
                    Detokenizer(decode, tokens),
                    stops=params.stop or (),
                    end_tokens=end_tokens,
                    min_tokens=params.min_tokens,
                    max_tokens=max_tokens,
                ),
                self._new_view(params.verify),
                prediction,
                prompt_logprobs,
            )
            for choice in range(params.n)
        ]

    def _prediction(self, prompt: list[int], text: str | None) -> list[int]:
        if not text:
            return []
        expected = self.tokenizer.encode(text, add_special_tokens=False, limit=self.max_model_len, field="prediction")
        return prompt[-_PREDICTION_LEAD:] + [token for token in expected if token < self._vocab_size]

    def _answer_limit(self, prompt_length: int, max_tokens: int | None, kv_tokens: int, *, must_fit: bool) -> int:
        if prompt_length == 0:
            raise OptionError("the prompt is empty; give at least one token", "prompt")
        if prompt_length + (max_tokens != 0) > self.max_model_len:
            raise OptionError(
                f"the prompt's {prompt_length:,} tokens leave no room in the context of {self.max_model_len:,}; "
                "shorten it, or raise max_model_len if the model allows",
                "prompt",
            )
        limit = min(self.max_model_len - prompt_length, self.max_model_len if max_tokens is None else max_tokens)
        needed = prompt_length + (limit if must_fit else 1)
        if needed - 1 > kv_tokens:  # the last token needs no KV
            remedy = "lower kv_budget or max_num_batched_tokens" if self._offloads else "set kv_offload"
            raise OptionError(
                f"the request needs {needed:,} tokens but the KV cache holds {kv_tokens:,}; "
                f"raise kv_cache_memory_bytes, {remedy}, or ask for fewer tokens",
                "prompt" if prompt_length > kv_tokens else "max_tokens",
            )
        return min(limit, kv_tokens + 1 - prompt_length)

    def checked_ids(self, field: str, token_ids: Sequence[int]) -> list[int]:
        if set(map(type, token_ids)) == {int} and min(token_ids) >= 0 and max(token_ids) < self._vocab_size:
            return list(token_ids)
        try:
            return [check_integer(f"a token id in {field}", token, 0, self._vocab_size - 1) for token in token_ids]
        except OptionError as error:
            raise OptionError(str(error), field) from None
