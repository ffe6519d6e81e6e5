"""One request's sampling: it says how to draw the token after any continuation of the committed text."""

import math
from collections import Counter
from collections.abc import Collection, Sequence

from paceline.backends.noise import noise_key
from paceline.backends.protocol import SampleSpec
from paceline.sampling.grammar import Grammar
from paceline.sampling.params import SamplingParams

# Finite under a grammar, so that an answer with nothing left to say may end before min_tokens.
_LAST_RESORT = -1e6


class RequestSampler:
    def __init__(
        self,
        params: SamplingParams,
        seed: int,
        prompt: Sequence[int],
        end_tokens: Collection[int],
        grammar: Grammar | None = None,
    ) -> None:
        self.params = params
        self.seed = seed
        self.end_tokens = end_tokens
        self.grammar = grammar
        self.prompt_length = len(prompt)
        self._generated = 0
        self._counts: Counter[int] = Counter()
        self._prompt_tokens = frozenset(prompt) if params.repetition_penalty not in (None, 1) else None

    def commit(self, token: int) -> None:
        self._generated += 1
        self._counts[token] += 1
        if self.grammar:
            self.grammar.commit(token)

    def sample_spec(self, row: int, path: Sequence[int], vocab_size: int) -> SampleSpec:
        """The draw that plain decoding would make had it committed `path`, on logits for `vocab_size` tokens."""
        params = self.params
        generated = self._generated + len(path)
        bias = dict(params.logit_bias or {})
        if generated < params.min_tokens:
            bias.update(dict.fromkeys(self.end_tokens, _LAST_RESORT if self.grammar else -math.inf))
        repeated = () if self._prompt_tokens is None else self._prompt_tokens.union(self._counts, path)
        counts = self._counts + Counter(path) if params.presence_penalty or params.frequency_penalty else {}
        return SampleSpec(
            row=row,
            noise_key=noise_key(self.seed, self.prompt_length + generated),
            temperature=1.0 if params.temperature is None else params.temperature,
            top_k=min(max(params.top_k or 0, 0), vocab_size),
            top_p=params.top_p or 1.0,
            min_p=params.min_p or 0.0,
            bias={token: value for token, value in bias.items() if token < vocab_size},
            repeated=[token for token in repeated if token < vocab_size],
            repetition_penalty=params.repetition_penalty or 1.0,
            penalties={
                token: params.presence_penalty + params.frequency_penalty * count
                for token, count in counts.items()
                if token < vocab_size
            },
            allowed=self.grammar.mask(path) if self.grammar else b"",
        )
