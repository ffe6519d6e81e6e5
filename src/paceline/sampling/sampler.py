"""Turns a request's sampling settings and history into the SampleSpec that a back end samples one row with."""

import math
from collections import Counter
from collections.abc import Collection, Sequence

from paceline.backends.noise import noise_key
from paceline.backends.protocol import SampleSpec
from paceline.sampling.grammar import Grammar
from paceline.sampling.params import SamplingParams

# The bias of end tokens before min_tokens under a grammar. It is finite, so that an output can still end when the
# grammar allows nothing else.
_GRAMMAR_END_TOKEN_BIAS = -1e6


class RequestSampler:
    """Holds what sampling depends on for one request: its seed, its output so far, and its grammar.

    The drafter and the target both sample through it, so at each node of a draft tree they use the same noise,
    penalties and mask.
    """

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
        self._num_output_tokens = 0
        self._output_counts: Counter[int] = Counter()
        # None unless there is a repetition penalty, the only setting that looks at the prompt.
        self._prompt_tokens = frozenset(prompt) if params.repetition_penalty not in (None, 1) else None

    def commit(self, token: int) -> None:
        """Records a token that has become part of the output."""
        self._num_output_tokens += 1
        self._output_counts[token] += 1
        if self.grammar:
            self.grammar.commit(token)

    def sample_spec(self, row: int, path: Sequence[int], vocab_size: int) -> SampleSpec:
        """Says how to sample the token that follows the committed tokens and the draft tokens in `path`.

        The spec is the one that decoding without speculation would use at that position. It applies to `row` of logits
        that have `vocab_size` columns.
        """
        params = self.params
        num_output_tokens = self._num_output_tokens + len(path)
        bias = dict(params.logit_bias or {})
        if num_output_tokens < params.min_tokens:
            bias.update(dict.fromkeys(self.end_tokens, _GRAMMAR_END_TOKEN_BIAS if self.grammar else -math.inf))
        repeated = () if self._prompt_tokens is None else self._prompt_tokens.union(self._output_counts, path)
        counts = self._output_counts + Counter(path) if params.presence_penalty or params.frequency_penalty else {}
        return SampleSpec(
            row=row,
            noise_key=noise_key(self.seed, self.prompt_length + num_output_tokens),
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
