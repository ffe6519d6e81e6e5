"""What a back end samples from, and what it returns.

Sampling is by Gumbel-max. A token's score is its logit + temperature * noise(seed, position, token id), and the best
score wins. The logits are first edited by the bias, the repetition penalty, the presence and frequency penalties and
the mask, in that order. They are then filtered by min-p, top-k and top-p, in that order.
"""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence, Set
from copy import copy
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.backends.noise import seed_key
from paceline.backends.resident import ResidentArray
from paceline.backends.segments import ROOT, Ints, ints

# A token's mark holds two flags, and above them the number of times that the output has the token.
IN_PROMPT = 1
IS_END_TOKEN = 2
ONE_OCCURRENCE = 4


class SamplerSettings(NamedTuple):
    """One request's settings. The kernels read them in this order, from `settings_table`."""

    temperature: float = 0.0
    top_k: int = 0  # zero keeps all tokens
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    min_end_position: int = 0  # before this position, an end token has `end_token_bias` in place of its own bias
    end_token_bias: float = -np.inf

    @property
    def has_penalties(self) -> bool:
        return self.repetition_penalty != 1 or bool(self.presence_penalty or self.frequency_penalty)

    @property
    def has_filters(self) -> bool:
        return self.temperature > 0 and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0)


class TokenEdits(NamedTuple):
    """Two values for each token of the vocabulary."""

    bias: ResidentArray  # float32; minus infinity bans a token
    marks: ResidentArray  # int32


class SamplerState:
    """All that one request's samples depend on, except for a grammar. It is updated in place as tokens are committed.

    The drafter and the target both sample from it, so at each node of a tree they use the same noise and penalties.
    """

    def __init__(
        self,
        settings: SamplerSettings,
        seed: int,
        prompt: Sequence[int],
        vocab_size: int,
        bias: Mapping[int, float] | None = None,
        end_tokens: Set[int] = frozenset(),
    ) -> None:
        self.settings = settings
        self.seed = seed
        self.position = len(prompt)  # of the next token
        self.record = array("d", [*reversed(divmod(seed_key(seed), 2**32)), *settings]).tobytes()
        self.has_filters = settings.has_filters
        self.has_edits = settings.has_penalties or bool(bias) or settings.min_end_position > self.position
        # int32. A draft model with another tokenizer gives each token the noise of this id of the target's.
        self.noise_ids: ResidentArray | None = None
        self._vocab_size = vocab_size
        self._bias = bias or {}
        self.end_tokens = end_tokens
        self._prompt = prompt if settings.repetition_penalty != 1 else ()
        self._output: list[int] = []  # kept only if there are edits
        self._edits: TokenEdits | None = None

    @property
    def edits(self) -> TokenEdits:
        """The arrays are made on first use, so a request that is waiting takes no memory for them."""
        if self._edits is None:
            bias = np.zeros(self._vocab_size, np.float32)
            biased = self._in_vocabulary(list(self._bias))
            bias[biased] = [self._bias[token] for token in biased.tolist()]
            marks = ONE_OCCURRENCE * np.bincount(self._in_vocabulary(self._output), minlength=self._vocab_size)
            marks[self._in_vocabulary(self._prompt)] |= IN_PROMPT
            marks[self._in_vocabulary(list(self.end_tokens))] |= IS_END_TOKEN
            self._edits = TokenEdits(ResidentArray(bias), ResidentArray(marks.astype(np.int32)))
        return self._edits

    def commit(self, token_ids: Sequence[int]) -> None:
        """Records tokens that have become part of the output."""
        self.position += len(token_ids)
        if self.has_edits:
            self._output += token_ids
            self._count(token_ids, 1)

    def take_back(self, token_ids: Sequence[int]) -> None:
        """Undoes the `commit` of the last tokens, which these are."""
        self.position -= len(token_ids)
        if self.has_edits:
            del self._output[len(self._output) - len(token_ids) :]
            self._count(token_ids, -1)

    def rewound(self, position: int) -> SamplerState:
        """Returns a copy of the state as it was when the token at `position` was sampled."""
        earlier = copy(self)
        earlier._output = self._output[: len(self._output) - (self.position - position)]
        earlier._edits = None
        earlier.position = position
        return earlier

    def advanced(self, token_ids: Sequence[int]) -> SamplerState:
        """Returns a copy of the state that has also committed these tokens."""
        later = self.rewound(self.position)
        SamplerState.commit(later, token_ids)  # A subclass's grammar is shared with the copy, and must not move.
        return later

    def release(self) -> None:
        """Frees the arrays, on the host and on the device. They are made again if the state is used again."""
        self._edits = None

    def _count(self, token_ids: Sequence[int], change: int) -> None:
        if self._edits:
            known = [token for token in token_ids if token < self._vocab_size]
            for token in known:
                self._edits.marks.values[token] += change * ONE_OCCURRENCE
            self._edits.marks.mark_changed(known)

    def _in_vocabulary(self, token_ids: Sequence[int]) -> Ints:
        tokens = ints(token_ids)
        return tokens[tokens < self._vocab_size]


class SampleBatch(NamedTuple):
    """The rows of logits to sample from. Each predicts the token after a node of some request's tree.

    A row is sampled as decoding without speculation would sample it, had the path to the node been committed.
    """

    states: Sequence[SamplerState]  # one for each request
    tokens: Ints  # [requests, nodes]
    parents: Ints  # [requests, nodes]
    # These have an entry for each row.
    rows: Ints  # of the logits
    requests: Ints
    nodes: Ints  # a node's index, or ROOT
    depths: Ints  # the node's depth; that of ROOT is zero
    # The tokens that a grammar allows, as a bit for each, lowest first. The key is an index into the arrays above.
    masks: Mapping[int, bytes]

    def path(self, index: int) -> list[int]:
        """Returns the tokens from ROOT down to the node of one row."""
        request, node = self.requests[index], self.nodes[index]
        tokens = []
        while node != ROOT:
            tokens.append(int(self.tokens[request, node]))
            node = self.parents[request, node]
        return tokens[::-1]


def settings_table(states: Sequence[SamplerState]) -> NDArray[np.float64]:
    """Returns a row for each state: the low and high halves of its seed's key, and then its settings."""
    table = np.frombuffer(b"".join([state.record for state in states]))
    return table.reshape(len(states), 2 + len(SamplerSettings._fields))


class Rankings(NamedTuple):
    """The best tokens for each row, best first. A row in which no logit is finite has none."""

    tokens: Ints  # [rows, count], with NO_TOKEN where no token is left
    probs: NDArray[np.float32]  # [rows, count]


class Verified(NamedTuple):
    """The result of a walk down some trees. Both arrays are as wide as the deepest tree can make them."""

    # [requests, depth + 1]: the accepted tokens, the bonus token and then NO_TOKEN. The bonus token is missing if no
    # token had a finite logit.
    tokens: Ints
    paths: Ints  # [requests, depth]: the accepted nodes, and then ROOT


class Logprobs(NamedTuple):
    """The result of `Backend.logprobs`, with an entry for each row."""

    logprobs: NDArray[np.float64]
    ranks: Ints  # 1 for the most likely token
    top_tokens: Ints  # [rows, num_top], in no particular order
    top_logprobs: NDArray[np.float64]
