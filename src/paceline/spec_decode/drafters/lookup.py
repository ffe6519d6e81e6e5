"""Prompt lookup (n-gram drafting): finds the text's last tokens earlier in it, and drafts what followed them there."""

import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from paceline.backends.growth import Floats
from paceline.backends.segments import ROOT, Ints
from paceline.spec_decode.drafters.history import History, token_codes
from paceline.spec_decode.hints import with_hints
from paceline.spec_decode.policy.budget import Budget
from paceline.spec_decode.protocol import DraftBatch, Drafter
from paceline.spec_decode.tree import Source, TreeBatch

_MAX_MATCH_LENGTH = 24
_MAX_MATCHES_PER_LENGTH = 6  # The latest ones are used.
_MAX_BRANCHES = 2
_MIN_ACCEPT_PROB = 0.04
# A match of n tokens has a confidence of n / (n + this). The acceptance estimator corrects that rough prior.
_HALF_CONFIDENCE_LENGTHS = {Source.LOOKUP: 2.5, Source.PREDICTION: 1.0}
# Above each of these batch sizes, a match must be a token longer. A large batch has no rows for the many short ones.
_BATCH_SIZES_FOR_LONGER_MATCHES = (16, 64)
# A match in another request says less than one in the request's own text, so it counts as this many tokens shorter.
_HISTORY_DISCOUNT = 3
# A prediction is prefixed with this many of the prompt's last tokens, so that a match finds its start.
_PREDICTION_LEAD = 4


class _Match(NamedTuple):
    length: int
    end: int  # of two matches that are as long, the later one is preferred
    continuation: str


class _Branch(NamedTuple):
    row: int
    rank: int
    match_length: int
    vote_share: float
    continuation: str


class LookupDrafter(Drafter):
    """Stores each token as one character, since searching a string is many times faster than searching an array."""

    def __init__(self, history: History | None = None) -> None:
        """With a `history`, it also drafts from the requests that it has released."""
        self._history = history
        self._owners: dict[int, int] = {}
        self._texts: dict[int, str] = {}
        self._predictions: dict[int, str] = {}

    def observe(self, new_tokens: Mapping[int, Sequence[int]]) -> None:
        for request_id, token_ids in new_tokens.items():
            self._texts[request_id] = self._texts.get(request_id, "") + _as_text(token_ids)

    def propose(self, batch: DraftBatch, budget: Budget, deadline: float) -> TreeBatch:
        if self._history:
            new_ids = [id_ for id_ in batch.request_ids if id_ not in self._owners]
            self._owners |= {id_: int.from_bytes(batch.salts[id_][:8]) for id_ in new_ids}
        if not budget.allows_drafts:
            return TreeBatch.empty(len(batch))
        depth = budget.max_tokens_per_request
        min_length = 1 + sum(len(batch) > size for size in _BATCH_SIZES_FOR_LONGER_MATCHES)
        earlier = self._earlier_matches(batch.request_ids, depth)
        found, predicted = [], []
        for row, request_id in enumerate(batch.request_ids):
            text = self._texts[request_id]
            matches = earlier.get(row, [])
            for end, length in _find_matches(text, text, min_length).items():
                # A continuation that runs into the end of the request's text is periodic, so it is repeated.
                period = text[end : end + depth]
                matches.append(_Match(length, end, period * -(-depth // len(period))))
            if matches:
                found += _branches(row, matches)
            if request_id in batch.predictions:
                if request_id not in self._predictions:
                    lead = text[: batch.samplers[row].prompt_length][-_PREDICTION_LEAD:]
                    self._predictions[request_id] = lead + _as_text(batch.predictions[request_id])
                corpus = self._predictions[request_id]
                ends = _find_matches(text, corpus, 1).items()
                predicted += _branches(row, [_Match(length, end, corpus[end : end + depth]) for end, length in ends])
        # The cost is halved because the measured acceptance may be well above lookup's confidence.
        min_probs = np.maximum(budget.min_row_cost / 2 / budget.weights_of(batch.request_ids), _MIN_ACCEPT_PROB)
        trees = _trees(found, Source.LOOKUP, depth, batch.max_depths, min_probs)
        if predicted:
            trees = with_hints(_trees(predicted, Source.PREDICTION, depth, batch.max_depths, min_probs), trees)
        return trees

    def truncate(self, request_id: int, num_tokens: int) -> None:
        if request_id in self._texts:
            self._texts[request_id] = self._texts[request_id][:num_tokens]

    def release(self, request_id: int) -> None:
        text, owner = self._texts.pop(request_id, ""), self._owners.pop(request_id, None)
        if self._history and owner is not None:
            self._history.add(owner, text)
        self._predictions.pop(request_id, None)

    def _earlier_matches(self, request_ids: Sequence[int], depth: int) -> dict[int, list[_Match]]:
        """Returns the matches in the history, by row."""
        matches: dict[int, list[_Match]] = {}
        if self._history:
            owners, texts = [self._owners[id_] for id_ in request_ids], [self._texts[id_] for id_ in request_ids]
            for row, length, continuation in self._history.find(owners, texts, _MAX_MATCH_LENGTH, depth):
                matches.setdefault(row, []).append(_Match(length - _HISTORY_DISCOUNT, 0, continuation))
        return matches


def _as_text(token_ids: Sequence[int]) -> str:
    return "".join([chr(token % sys.maxunicode) for token in token_ids])


def _branches(row: int, matches: Sequence[_Match]) -> list[_Branch]:
    """Returns what follows the best matches. No two branches begin with the same token."""
    votes: dict[str, float] = {}  # By next token. Each matched token doubles the vote of a match.
    best_matches: dict[str, _Match] = {}  # By next token.
    for match in matches:
        next_token = match.continuation[0]
        votes[next_token] = votes.get(next_token, 0) + 2.0**match.length
        best_matches[next_token] = max(best_matches.get(next_token, match), match)
    best = sorted(best_matches.values(), reverse=True)[:_MAX_BRANCHES]
    total = sum(votes.values())
    return [
        _Branch(row, rank, length, votes[continuation[0]] / total, continuation)
        for rank, (length, _, continuation) in enumerate(best)
    ]


def _trees(branches: Sequence[_Branch], source: Source, depth: int, max_depths: Ints, min_probs: Floats) -> TreeBatch:
    """Makes a chain of each branch, which ends where its probability falls below its request's minimum."""
    if not branches:
        return TreeBatch.empty(len(max_depths))
    *columns, continuations = zip(*branches, strict=True)
    rows, ranks, match_lengths, vote_shares = map(np.array, columns)
    offsets = np.arange(depth)
    limits = np.minimum(max_depths[rows], list(map(len, continuations)))
    padded = "".join([text[:depth].ljust(depth) for text in continuations])
    tokens = token_codes(padded).reshape(-1, depth)
    lengths = match_lengths[:, None] + offsets
    confidences = lengths / (lengths + _HALF_CONFIDENCE_LENGTHS[source])
    confidences[:, 0] *= vote_shares
    is_kept = (confidences.cumprod(1) >= min_probs[rows, None]) & (offsets < limits[:, None])

    sizes = np.zeros((len(max_depths), _MAX_BRANCHES), np.int64)
    sizes[rows, ranks] = is_kept.sum(1)
    ends = sizes.cumsum(1)
    trees = TreeBatch.empty(len(max_depths), ends.max())
    chains, kept_offsets = is_kept.nonzero()
    places = (ends - sizes)[rows, ranks][chains] + kept_offsets
    index = rows[chains], places
    trees.tokens[index] = tokens[is_kept]
    trees.parents[index] = np.where(kept_offsets, places - 1, ROOT)
    trees.sources[index] = source.value
    trees.confidences[index] = confidences[is_kept]
    return trees


def _find_matches(text: str, corpus: str, min_length: int) -> dict[int, int]:
    """Finds suffixes of `text` in `corpus`, and maps the index just after each match to the match's length.

    The search goes backwards, and after each few matches it looks only for longer ones.
    """
    matches: dict[int, int] = {}
    max_length = min(_MAX_MATCH_LENGTH, len(text))
    search_end = len(corpus) - 1  # A match needs a token after it.
    while min_length <= max_length:
        for _ in range(_MAX_MATCHES_PER_LENGTH):
            if (start := corpus.rfind(text[-min_length:], 0, search_end)) < 0:
                return matches
            end = start + min_length
            length = min_length
            while length < min(max_length, end) and corpus[end - length - 1] == text[-length - 1]:
                length += 1
            matches[end] = length
            search_end = end - 1
        min_length = max(min_length + 1, *matches.values())
    return matches
