"""Prompt lookup (n-gram drafting): finds the text's last tokens earlier in it, and drafts what followed them there."""

import sys
from collections.abc import Sequence
from itertools import cycle, islice

from paceline.backends.segments import ROOT
from paceline.spec_decode.policy.budget import Budget
from paceline.spec_decode.protocol import Drafter, DraftRequest
from paceline.spec_decode.tree import Node, Source, TokenTree

_MAX_MATCH_LENGTH = 24
_MAX_MATCHES_PER_LENGTH = 6  # The latest ones are used.
_MAX_BRANCHES = 2
_MIN_ACCEPT_PROB = 0.04


class LookupDrafter(Drafter):
    """Stores each token as one character, since searching a string is many times faster than searching an array."""

    def __init__(self) -> None:
        self._texts: dict[int, str] = {}
        self._predictions: dict[int, str] = {}
        self._drafts: dict[int, TokenTree] = {}

    def observe(self, request_id: int, token_ids: Sequence[int]) -> None:
        self._texts[request_id] = self._texts.get(request_id, "") + _as_text(token_ids)

    def truncate(self, request_id: int, num_tokens: int) -> None:
        if request_id in self._texts:
            self._texts[request_id] = self._texts[request_id][:num_tokens]

    def submit(self, requests: Sequence[DraftRequest], budget: Budget) -> None:
        self._drafts = {}
        for request in requests:
            request_id = request.request_id
            # The cost is halved because the measured acceptance may be well above lookup's confidence.
            min_prob = max(_MIN_ACCEPT_PROB, budget.first_row_cost / 2 / budget.weights.get(request_id, 1.0))
            max_depth = min(request.max_depth, budget.max_tokens_per_request)
            text = self._texts[request_id]
            tree = _draft(text, text, Source.LOOKUP, max_depth, min_prob)
            if request.prediction:
                if request_id not in self._predictions:
                    self._predictions[request_id] = _as_text(request.prediction)
                tree = _draft(text, self._predictions[request_id], Source.PREDICTION, max_depth, min_prob).merged(tree)
            if tree:
                self._drafts[request_id] = tree

    def collect(self, deadline: float) -> dict[int, TokenTree]:
        drafts = self._drafts
        self._drafts = {}
        return drafts

    def release(self, request_id: int) -> None:
        self._texts.pop(request_id, None)
        self._predictions.pop(request_id, None)
        self._drafts.pop(request_id, None)


def _as_text(token_ids: Sequence[int]) -> str:
    return "".join([chr(token % sys.maxunicode) for token in token_ids])


def _draft(text: str, corpus: str, source: Source, max_depth: int, min_prob: float) -> TokenTree:
    """Drafts what follows in `corpus` where it best matches the end of `text`. Each branch is a chain."""
    votes: dict[str, float] = {}  # By next token. Each matched token doubles the vote of a match.
    best_matches: dict[str, tuple[int, int]] = {}  # By next token: the length and end of its longest, latest match.
    for end, length in _find_matches(text, corpus).items():
        next_token = corpus[end]
        votes[next_token] = votes.get(next_token, 0) + 2.0**length
        best_matches[next_token] = max(best_matches.get(next_token, (0, 0)), (length, end))
    tree = TokenTree()
    for length, end in sorted(best_matches.values(), reverse=True)[:_MAX_BRANCHES]:
        vote_share = votes[corpus[end]] / sum(votes.values())
        following = corpus[end : end + max_depth]
        # A continuation that runs into the end of the request's text is periodic, so it is repeated.
        continuation = islice(cycle(following), max_depth) if source is Source.LOOKUP else following
        parent = ROOT
        accept_prob = 1.0
        for offset, token in enumerate(continuation):
            confidence = _confidence(length + offset, source) * (vote_share if offset == 0 else 1)
            accept_prob *= confidence
            if accept_prob < min_prob:
                break
            parent = tree.add(Node(ord(token), parent, source, confidence))
    return tree


def _find_matches(text: str, corpus: str) -> dict[int, int]:
    """Finds suffixes of `text` in `corpus`, and maps the index just after each match to the match's length.

    The search goes backwards, and after each few matches it looks only for longer ones.
    """
    matches: dict[int, int] = {}
    min_length = 1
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


def _confidence(match_length: int, source: Source) -> float:
    """Returns a rough prior, which the acceptance estimator corrects."""
    return match_length / (match_length + (2.5 if source is Source.LOOKUP else 1))
