"""Defines prompt lookup (n-gram drafting): find a text's last tokens in a corpus, and draft what followed them there.

The corpus is the text itself, or the output that the caller predicts.
"""

from typing import NamedTuple

import numpy as np

from paceline.backends.rounds.tree import Node, Source
from paceline.backends.segments import ROOT, Ints

MAX_MATCH_LENGTH = 24
MAX_BRANCHES = 2
MIN_PROB = 0.04  # A branch ends where the product of its confidences falls below this.
VOTE_FACTOR = 4.0  # Each matched token multiplies the vote of a match by this.
# A match of n tokens has a confidence of n / (n + this). The acceptance estimator corrects that rough prior.
HALF_CONFIDENCE_LENGTHS = {Source.LOOKUP: 2.5, Source.PREDICTION: 1.0}


class Matches(NamedTuple):
    """Places where a text's last tokens occur. Of two that are as long, the later one is preferred."""

    lengths: Ints
    continuations: Ints  # [matches, depth], with NO_TOKEN past the end of each but never first


def find_matches(text: Ints, corpus: Ints, depth: int, *, is_periodic: bool) -> Matches:
    """A continuation that runs into the end of a text that `is_periodic` begins again."""
    ends = np.flatnonzero(corpus[:-1] == text[-1])[:, None] + 1
    back = np.arange(1, min(MAX_MATCH_LENGTH, len(text)) + 1)
    lengths = ((corpus.take(ends - back, mode="clip") == text[-back]) & (ends >= back)).cumprod(1).sum(1)
    offsets, num_left = np.arange(depth), len(corpus) - ends
    continuations = np.where(is_periodic | (offsets < num_left), corpus[ends + offsets % num_left], -1)
    return Matches(lengths, continuations)


def branches(matches: Matches, source: Source) -> list[Node]:
    """Returns a chain for each of the best matches. No two begin with the same token.

    The matches vote on the first token, whose confidence is scaled by its share of the votes.
    """
    nodes: list[Node] = []
    votes, lengths = VOTE_FACTOR**matches.lengths, matches.lengths.copy()
    for _ in range(MAX_BRANCHES):
        if not lengths.any():
            break
        best = len(lengths) - 1 - lengths[::-1].argmax()
        agrees = matches.continuations[:, 0] == matches.continuations[best, 0]
        share, prob, parent = votes[agrees].sum() / votes.sum(), 1.0, ROOT
        for length, token in enumerate(matches.continuations[best].tolist(), int(lengths[best])):
            confidence = length / (length + HALF_CONFIDENCE_LENGTHS[source]) * (share if parent == ROOT else 1)
            if token < 0 or (prob := prob * confidence) < MIN_PROB:
                break
            nodes.append(Node(token, parent, source, confidence))
            parent = len(nodes) - 1
        lengths[agrees] = 0
    return nodes
