"""Checks a prompt and its settings against the model's limits, and makes the engine's requests from them."""

import hashlib
import itertools
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, cached_property
from typing import Any

from paceline.backends.noise import noise_key
from paceline.engine.request import Request
from paceline.engine.request_spec import RequestSpec
from paceline.errors import ContextLengthError, OptionError
from paceline.kv_cache.manager import KvCacheManager
from paceline.kv_cache.partial.protocol import KvView
from paceline.loader.thinking import ThinkingState
from paceline.loader.tokenizer import ChatPrompt, Message, ReplyPrompt, Tokenizer
from paceline.sampling.constraints import Constraint, compile_constraint
from paceline.sampling.defaults import GenerationDefaults
from paceline.sampling.grammar import ByteVocabulary, Grammar
from paceline.sampling.logprobs import TokenLogprob
from paceline.sampling.params import SamplingParams
from paceline.sampling.sampler import RequestSampler
from paceline.sampling.thinking_budget import ThinkingBudget
from paceline.utils.checks import check_integer


class InputProcessor:
    """Changes no engine state, so any thread may use it, and a request can be refused before anything is queued."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        defaults: GenerationDefaults,
        *,
        new_view: Callable[[str | None], KvView],
        kv_manager: KvCacheManager,
        vocab_size: int,
        max_model_len: int,
    ) -> None:
        self.tokenizer = tokenizer
        self.max_model_len = max_model_len
        self._defaults = defaults
        self._vocab_size = vocab_size
        self._new_view = new_view
        self._offloads = kv_manager.offloads
        self._needs_checkpoints = kv_manager.memory.needs_checkpoints
        self._max_kv_tokens = cache(kv_manager.max_tokens)
        self._request_ids = itertools.count()
        self._caller_ids = itertools.count()

    @cached_property
    def byte_vocabulary(self) -> ByteVocabulary:
        return ByteVocabulary(self.tokenizer, self._vocab_size, self._defaults.eos_token_ids)

    @cached_property
    def context_length(self) -> int:
        """The most tokens that a request can have, which a small KV cache makes fewer than `max_model_len`."""
        return min(self.max_model_len, self._max_kv_tokens(self._new_view(None).footprint) + 1)

    def encode_chat(
        self, messages: Sequence[Message], template_arguments: Mapping[str, Any] | None = None
    ) -> list[int]:
        return self.tokenizer.encode_chat(messages, template_arguments, limit=self.max_model_len)

    def grammar(self, params: SamplingParams) -> Grammar | None:
        """Compiles the JSON schema in `params`, if there is one."""
        if params.json_schema is None:
            return None
        return compile_constraint(self.byte_vocabulary, Constraint("json", params.json_schema, "json_schema"))

    def create_requests(
        self,
        prompt: str | Sequence[int],
        params: SamplingParams,
        grammar: Grammar | None = None,
        *,
        cuts_max_tokens: bool = False,
        thinking: ThinkingState | None = None,
    ) -> list[Request]:
        """Returns a request for each of the `n` choices. A `grammar` takes the place of the JSON schema in `params`.

        A `max_tokens` for which the KV cache has no room is an error, unless `cuts_max_tokens` is set.
        A caller that separates the thinking from the answer gives `thinking`, so that stops apply to the answer alone.
        """
        return self.create_batch([prompt], params, grammar, cuts_max_tokens=cuts_max_tokens, thinking=thinking)

    def create_batch(
        self,
        prompts: Iterable[str | Sequence[int]],
        params: SamplingParams,
        grammar: Grammar | None = None,
        *,
        cuts_max_tokens: bool = False,
        thinking: ThinkingState | None = None,
    ) -> list[Request]:
        """As `create_requests` for each prompt in turn. The settings are checked and stored only once."""
        must_fit = params.max_tokens is not None and not cuts_max_tokens
        params = self._defaults.fill(params)
        self.checked_ids("logit_bias", list(params.logit_bias or ()))
        end_tokens = set(self.checked_ids("stop_token_ids", params.stop_token_ids or ()))
        if not params.ignore_eos:
            end_tokens |= self._defaults.eos_token_ids
        grammar = grammar or self.grammar(params)
        if grammar and params.ignore_eos:
            raise OptionError(
                "ignore_eos cannot go with structured output, which ends with the end token", "ignore_eos"
            )
        prediction = self._prediction(params.prediction)
        special_texts = self._special_texts(params.stop or ())
        salt = hashlib.sha256(params.cache_salt.encode(errors="surrogatepass")).digest() if params.cache_salt else b""
        caller_id = next(self._caller_ids)

        requests = []
        for prompt in prompts:
            tokens = self.tokenizer.encode(prompt, limit=self.max_model_len) if isinstance(prompt, str) else prompt
            max_tokens = self._max_tokens(len(tokens), params, must_fit=must_fit)
            tokens = self.checked_ids("prompt", tokens)
            prompt_logprobs: list[TokenLogprob] | None = None if params.prompt_logprobs is None else []
            system_length = (
                prompt.count_system_tokens() if self._needs_checkpoints and isinstance(prompt, ChatPrompt) else 0
            )
            seed = secrets.randbits(64) if params.seed is None else params.seed
            for choice in range(params.n):
                # A later choice's seed is a hash, so that the second choice of one seed is not the first of the next.
                choice_seed = noise_key(seed, -choice) if choice else seed
                spec = RequestSpec(
                    request_id=next(self._request_ids),
                    prompt=tokens,
                    params=params,
                    max_tokens=max_tokens,
                    end_tokens=end_tokens,
                    starts_text=isinstance(prompt, ReplyPrompt),
                    thinking=thinking,
                    special_stop_texts=special_texts,
                )
                own_grammar = grammar and grammar.fresh()
                budget = self._thinking_budget(params.thinking_token_budget, tokens, thinking, own_grammar)
                request = Request(
                    spec=spec,
                    request_id=spec.request_id,
                    caller_id=caller_id,
                    tokens=tokens,
                    remaining=max_tokens,
                    sampler=RequestSampler(
                        params, choice_seed, tokens, end_tokens, self._vocab_size, own_grammar, budget
                    ),
                    view=self._new_view(params.verify),
                    salt=salt,
                    prediction=prediction,
                    prompt_logprobs=prompt_logprobs,
                )
                request.kv.system_length = system_length
                requests.append(request)
        return requests

    def checked_ids(self, field: str, token_ids: Sequence[int]) -> list[int]:
        """Returns the ids as a list of ints, or refuses the first that is not in the vocabulary."""
        # This path is for speed: checking the ids one by one takes long for a long prompt.
        if set(map(type, token_ids)) == {int} and min(token_ids) >= 0 and max(token_ids) < self._vocab_size:
            return list(token_ids)
        try:
            return [check_integer(f"a token id in {field}", token, 0, self._vocab_size - 1) for token in token_ids]
        except OptionError as error:
            raise OptionError(str(error), field) from None

    def _special_texts(self, stops: Sequence[str]) -> dict[int, str]:
        """The special tokens that the stop strings name."""
        encoded = (self.tokenizer.encode(stop, add_special_tokens=False, field="stop") for stop in stops)
        specials = self.tokenizer.special_token_ids.intersection(itertools.chain.from_iterable(encoded))
        texts = {token: self.tokenizer.decode([token], skip_special_tokens=False) for token in specials}
        return {token: text for token, text in texts.items() if text}

    def _thinking_budget(
        self, budget: int | None, prompt: Sequence[int], thinking: ThinkingState | None, grammar: Grammar | None
    ) -> ThinkingBudget | None:
        if budget is None or budget < 0:
            return None
        # Only a caller that separates the thinking has left room for it in its grammar.
        if thinking is None and grammar is None and (markers := self.tokenizer.thinking_format):
            thinking = self.tokenizer.thinking_after(prompt, markers)
        return ThinkingBudget(budget, thinking, self.tokenizer, self._vocab_size, grammar) if thinking else None

    def _prediction(self, text: str | None) -> list[int]:
        if not text:
            return []
        expected = self.tokenizer.encode(text, add_special_tokens=False, limit=self.max_model_len, field="prediction")
        return [token for token in expected if token < self._vocab_size]

    def _max_tokens(self, prompt_length: int, params: SamplingParams, *, must_fit: bool) -> int:
        """Cuts `max_tokens` to the context and the KV cache. With `must_fit`, too small a cache is an error instead."""
        if prompt_length == 0:
            raise OptionError("the prompt is empty; give at least one token", "prompt")
        if prompt_length + (params.max_tokens != 0) > self.max_model_len:
            raise ContextLengthError(
                f"the prompt's {prompt_length:,} tokens leave no room in the context of {self.max_model_len:,}; "
                "shorten it, or raise max_model_len if the model allows",
                "prompt",
            )
        max_tokens = self.max_model_len - prompt_length
        if params.max_tokens is not None:
            max_tokens = min(max_tokens, params.max_tokens)
        kv_tokens = self._max_kv_tokens(self._new_view(params.verify).footprint)
        needed = prompt_length + (max(max_tokens, 1) if must_fit else 1)
        if needed - 1 > kv_tokens:  # the last token needs no KV
            remedy = "lower kv_budget or max_num_batched_tokens" if self._offloads else "set kv_offload"
            raise ContextLengthError(
                f"the request needs {needed:,} tokens but the KV cache holds {kv_tokens:,}; "
                f"raise kv_cache_memory_bytes, {remedy}, or ask for fewer tokens",
                "prompt" if prompt_length > kv_tokens else "max_tokens",
            )
        return min(max_tokens, kv_tokens + 1 - prompt_length)
