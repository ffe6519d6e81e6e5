"""Corrects drafters' confidence by what the target has really accepted."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from paceline.spec_decode.tree import ROOT, Node, Source, TokenTree

_BUCKETS = 8
_PRIOR_TRIALS = 8  # how many outcomes a drafter's own confidence is worth
_MEMORY = 0.995
_REQUEST_RATE = 0.12
_REQUEST_MEMORY = 0.98
_LEAST, _MOST = 0.001, 0.99


@dataclass
class _Record:
    surprise: float = 0.0  # acceptances beyond what confidence promised
    trials: float = 0.0


class AcceptanceEstimator:
    """A record for each source and level of confidence, and a quicker one for how easy each request is."""

    def __init__(self) -> None:
        self._records: defaultdict[tuple[Source, int], _Record] = defaultdict(_Record)
        self._log_odds: dict[int, dict[Source, float]] = {}

    def estimate(self, request_id: int, node: Node) -> float:
        """The chance that the node is accepted if its parent is."""
        record = self._record(node)
        accept_prob = min(max(node.confidence + record.surprise / (record.trials + _PRIOR_TRIALS), _LEAST), _MOST)
        odds = accept_prob / (1 - accept_prob) * math.exp(self._log_odds.get(request_id, {}).get(node.source, 0.0))
        return min(odds / (1 + odds), _MOST)

    def accept_probs(self, request_id: int, tree: TokenTree) -> list[float]:
        """Each node's chance of being accepted, always below its parent's."""
        accept_probs: list[float] = []
        for node in tree.nodes:
            accept_probs.append(
                self.estimate(request_id, node) * (1 if node.parent == ROOT else accept_probs[node.parent])
            )
        return accept_probs

    def observe(self, request_id: int, proposed: TokenTree, committed: Sequence[int]) -> None:
        """Learns from every node whose parent was accepted, verified or not: so what is left out is still probed."""
        log_odds = self._log_odds.setdefault(request_id, {})
        for parent, token in zip([ROOT, *proposed.follow(committed)], committed, strict=False):
            for index in proposed.children(parent):
                node = proposed.nodes[index]
                accepted = node.token == token
                error = accepted - self.estimate(request_id, node)
                log_odds[node.source] = log_odds.get(node.source, 0.0) * _REQUEST_MEMORY + _REQUEST_RATE * error
                record = self._record(node)
                record.surprise = record.surprise * _MEMORY + accepted - node.confidence
                record.trials = record.trials * _MEMORY + 1

    def release(self, request_id: int) -> None:
        self._log_odds.pop(request_id, None)

    def _record(self, node: Node) -> _Record:
        return self._records[node.source, int(node.confidence * _BUCKETS)]
