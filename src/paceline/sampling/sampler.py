"""Turns a request's sampling parameters into the state that a back end samples from."""

import math
from collections.abc import Sequence, Set

from paceline.backends.sampling import SamplerSettings, SamplerState
from paceline.sampling.grammar import Grammar
from paceline.sampling.params import SamplingParams
from paceline.sampling.thinking_budget import ThinkingBudget

# The bias of end tokens before min_tokens under a grammar. It is finite, so that an output can still end when the
# grammar allows nothing else.
_GRAMMAR_END_TOKEN_BIAS = -1e6
_NEVER = 2**53  # a position that no text reaches, and that a float holds exactly


class RequestSampler(SamplerState):
    """A request's sampler state, with the parameters that it came from and the request's grammar."""

    def __init__(
        self,
        params: SamplingParams,
        seed: int,
        prompt: Sequence[int],
        end_tokens: Set[int],
        vocab_size: int,
        grammar: Grammar | None = None,
        budget: ThinkingBudget | None = None,
    ) -> None:
        """A `budget` wraps the `grammar`."""
        settings = SamplerSettings(
            temperature=1.0 if params.temperature is None else params.temperature,
            top_k=min(max(params.top_k or 0, 0), vocab_size),
            top_p=params.top_p or 1.0,
            min_p=params.min_p or 0.0,
            repetition_penalty=params.repetition_penalty or 1.0,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            min_end_position=min(len(prompt) + params.min_tokens, _NEVER) if end_tokens else 0,
            end_token_bias=_GRAMMAR_END_TOKEN_BIAS if grammar else -math.inf,
        )
        super().__init__(settings, seed, prompt, vocab_size, params.logit_bias, end_tokens)
        self.params = params
        self._own_grammar = grammar
        self._budget = budget
        self._choose_grammar()
        self.prompt_length = len(prompt)

    def commit(self, token_ids: Sequence[int]) -> None:
        super().commit(token_ids)
        if grammar := self._budget or self._own_grammar:
            for token in token_ids:
                grammar.commit(token)
            self._choose_grammar()

    def take_back(self, token_ids: Sequence[int]) -> None:
        super().take_back(token_ids)
        if grammar := self._budget or self._own_grammar:
            grammar.take_back(token_ids)
            self._choose_grammar()

    def _choose_grammar(self) -> None:
        """Sets what masks the next step."""
        self.grammar: Grammar | None = self._budget if self._budget and self._budget.is_near else self._own_grammar
