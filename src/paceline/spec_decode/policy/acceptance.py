"""Turns a drafter's confidence into an acceptance probability, by measuring what the target accepts."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from paceline.backends.segments import ROOT
from paceline.spec_decode.tree import Node, Source, TokenTree

_NUM_BUCKETS = 8
_PRIOR_TRIALS = 8  # The drafter's confidence counts as much as this many observed outcomes.
_BUCKET_DECAY = 0.995
_REQUEST_LEARNING_RATE = 0.12
_REQUEST_DECAY = 0.98
_MIN_ACCEPT_PROB = 0.001
_MAX_ACCEPT_PROB = 0.99


@dataclass
class _Bucket:
    """Decaying sums over the nodes of one source that had about the same confidence."""

    excess_accepted: float = 0.0  # How many more were accepted than their confidences predicted.
    num_trials: float = 0.0


class AcceptanceEstimator:
    """Calibrates confidences in two stages.

    A slow correction, for each source and range of confidence, is shared by all requests. A fast one, for each request
    and source, follows how predictable that request's text is at present.
    """

    def __init__(self) -> None:
        self._buckets: defaultdict[tuple[Source, int], _Bucket] = defaultdict(_Bucket)
        self._log_odds_offsets: dict[int, dict[Source, float]] = {}  # By request id.

    def estimate(self, request_id: int, node: Node) -> float:
        """Returns the probability that the node is accepted if its parent is."""
        bucket = self._bucket(node)
        calibrated = node.confidence + bucket.excess_accepted / (bucket.num_trials + _PRIOR_TRIALS)
        accept_prob = min(max(calibrated, _MIN_ACCEPT_PROB), _MAX_ACCEPT_PROB)
        offset = self._log_odds_offsets.get(request_id, {}).get(node.source, 0.0)
        odds = accept_prob / (1 - accept_prob) * math.exp(offset)
        return min(odds / (1 + odds), _MAX_ACCEPT_PROB)

    def accept_probs(self, request_id: int, tree: TokenTree) -> list[float]:
        """Returns each node's probability of being accepted, which is always below its parent's."""
        accept_probs: list[float] = []
        for node in tree.nodes:
            parent_prob = 1 if node.parent == ROOT else accept_probs[node.parent]
            accept_probs.append(self.estimate(request_id, node) * parent_prob)
        return accept_probs

    def observe(self, request_id: int, proposed: TokenTree, committed: Sequence[int]) -> None:
        """Learns from a proposed draft and the tokens that the step then committed.

        Every node whose parent matched counts, whether or not it was verified. So the estimates stay current for the
        kinds of node that the policy leaves out.
        """
        offsets = self._log_odds_offsets.setdefault(request_id, {})
        for parent, token in zip([ROOT, *proposed.follow(committed)], committed, strict=False):
            for index in proposed.children(parent):
                node = proposed.nodes[index]
                accepted = node.token == token
                error = accepted - self.estimate(request_id, node)
                offsets[node.source] = offsets.get(node.source, 0.0) * _REQUEST_DECAY + _REQUEST_LEARNING_RATE * error
                bucket = self._bucket(node)
                bucket.excess_accepted = bucket.excess_accepted * _BUCKET_DECAY + accepted - node.confidence
                bucket.num_trials = bucket.num_trials * _BUCKET_DECAY + 1

    def release(self, request_id: int) -> None:
        self._log_odds_offsets.pop(request_id, None)

    def _bucket(self, node: Node) -> _Bucket:
        return self._buckets[node.source, int(node.confidence * _NUM_BUCKETS)]
