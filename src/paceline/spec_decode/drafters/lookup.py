"""Prompt lookup: guesses that the text goes on as it did the last time that it ended this way."""

import sys
from collections.abc import Sequence
from itertools import cycle, islice

from paceline.spec_decode.policy.budget import Budget
from paceline.spec_decode.protocol import Drafter, DraftRequest
from paceline.spec_decode.tree import ROOT, Node, Source, TokenTree

_MAX_MATCH = 24
_MATCHES_EACH = 6  # of one length, the latest
_BRANCHES = 2
_MIN_CHANCE = 0.04


class LookupDrafter(Drafter):
    """Holds each token as one character, since searching a string is many times quicker than searching an array."""

    def __init__(self) -> None:
        self._texts: dict[int, str] = {}
        self._predictions: dict[int, str] = {}
        self._drafts: dict[int, TokenTree] = {}

    def observe(self, request_id: int, token_ids: Sequence[int]) -> None:
        self._texts[request_id] = self._texts.get(request_id, "") + _as_text(token_ids)

    def submit(self, orders: Sequence[DraftRequest], budget: Budget) -> None:
        self._drafts = {}
        for order in orders:
            # The margin is for measured acceptance, which may be well above a first guess.
            least_chance = max(_MIN_CHANCE, budget.first_row_price / 2 / budget.weights.get(order.request_id, 1.0))
            depth = min(order.max_depth, budget.max_tokens_each)
            text = self._texts[order.request_id]
            tree = _continue(text, text, Source.LOOKUP, depth, least_chance)
            if order.prediction:
                if order.request_id not in self._predictions:
                    self._predictions[order.request_id] = _as_text(order.prediction)
                expected = self._predictions[order.request_id]
                tree = _continue(text, expected, Source.PREDICTION, depth, least_chance).merged(tree)
            if tree:
                self._drafts[order.request_id] = tree

    def collect(self, deadline: float) -> dict[int, TokenTree]:
        drafts, self._drafts = self._drafts, {}
        return drafts

    def release(self, request_id: int) -> None:
        self._texts.pop(request_id, None)
        self._predictions.pop(request_id, None)
        self._drafts.pop(request_id, None)


def _as_text(token_ids: Sequence[int]) -> str:
    return "".join([chr(token % sys.maxunicode) for token in token_ids])


def _continue(ending: str, text: str, source: Source, depth: int, least_chance: float) -> TokenTree:
    """How `text` goes on where it best matches the end of `ending`."""
    matches = _matches(ending, text)
    votes: dict[str, float] = {}
    best: dict[str, tuple[int, int]] = {}  # for each next token, the latest of its longest matches
    for start, length in matches.items():
        votes[text[start]] = votes.get(text[start], 0) + 2.0**length
        best[text[start]] = max(best.get(text[start], (0, 0)), (length, start))
    tree = TokenTree()
    for length, start in sorted(best.values(), reverse=True)[:_BRANCHES]:
        parent, accept_prob, share = ROOT, 1.0, votes[text[start]] / sum(votes.values())
        following = text[start : start + depth]
        # A continuation that reaches the end of the request's own text has a period, and repeats.
        for step, token in enumerate(islice(cycle(following), depth) if source is Source.LOOKUP else following):
            confidence = _confidence(length + step, source) * (share if step == 0 else 1)
            if (accept_prob := accept_prob * confidence) < least_chance:
                break
            parent = tree.add(Node(ord(token), parent, source, confidence))
    return tree


def _matches(ending: str, text: str) -> dict[int, int]:
    """Places in `text` just after a use of the end of `ending`, and how many tokens match there."""
    found: dict[int, int] = {}
    least, limit, longest = 1, len(text) - 1, min(_MAX_MATCH, len(ending))
    while least <= longest:
        for _ in range(_MATCHES_EACH):
            if (begin := text.rfind(ending[-least:], 0, limit)) < 0:
                return found
            start, length = begin + least, least
            while length < min(longest, start) and text[start - length - 1] == ending[-length - 1]:
                length += 1
            found[start], limit = length, start - 1
        least = max(least + 1, *found.values())
    return found


def _confidence(matched: int, source: Source) -> float:
    """A first guess, which measured acceptance corrects."""
    return matched / (matched + (2.5 if source is Source.LOOKUP else 1))
