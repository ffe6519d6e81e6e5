"""Turns a drafter's confidence into an acceptance probability, by measuring what the target accepts."""

from collections.abc import Sequence

import numpy as np

from paceline.backends.growth import CALIBRATION_POINTS, Floats
from paceline.backends.segments import Ints, ints
from paceline.spec_decode.tree import Source, TreeBatch

_NUM_SOURCES = max(Source) + 1
_NUM_BUCKETS = 8  # for each source, and one more for a confidence of exactly 1
_PRIOR_TRIALS = 8  # The drafter's confidence counts as much as this many observed outcomes.
_BUCKET_DECAY = 0.995
_REQUEST_LEARNING_RATE = 0.12
_REQUEST_DECAY = 0.98
_MIN_ACCEPT_PROB = 0.001
_MAX_ACCEPT_PROB = 0.99

_CALIBRATED_SOURCES = ints([Source.MODEL, Source.RUNNER_UP])[:, None]
_CALIBRATED_CONFIDENCES = np.linspace(0, 0.999, CALIBRATION_POINTS)


class AcceptanceEstimator:
    """Calibrates confidences in two stages.

    A slow correction, for each source and range of confidence, is shared by all requests. A fast one, for each request
    and source, follows how predictable that request's text is at present.
    """

    def __init__(self) -> None:
        # Decaying sums for each bucket: its nodes, and how many more were accepted than their confidences predicted.
        self._num_trials, self._excess_accepted, self._corrections = np.zeros((3, _NUM_SOURCES * (_NUM_BUCKETS + 1)))
        self._log_odds_offsets = np.zeros((1, _NUM_SOURCES))  # Row 0 stays zero, for the requests that have no row.
        self._rows: dict[int, int] = {}  # by request id
        self._free_rows: list[int] = []

    def accept_probs(self, request_ids: Sequence[int], trees: TreeBatch) -> Floats:
        """Returns each node's probability of being accepted, which is always below its parent's."""
        estimates = self._estimates(self._rows_of(request_ids)[:, None], trees.sources, trees.confidences)
        return trees.along_paths(estimates * trees.is_node, np.multiply)

    def calibration(self, request_ids: Sequence[int]) -> Floats:
        """Returns `Growth.calibration` for these requests."""
        return self._estimates(self._rows_of(request_ids)[:, None, None], _CALIBRATED_SOURCES, _CALIBRATED_CONFIDENCES)

    def observe(self, request_ids: Sequence[int], proposed: TreeBatch, committed: Ints) -> tuple[Ints, Ints]:
        """Learns from drafts and the tokens that were then committed, which are laid out as for `TreeBatch.matches`.

        Every node whose parent matched is a trial, whether or not it was verified. So the estimates stay current for
        the kinds of node that the policy leaves out. Returns the source of each trial, and 1 if it was accepted.
        """
        matches = proposed.matches(committed)
        is_trial = proposed.of_parents(matches, True) & proposed.is_node
        is_trial &= proposed.depths <= (committed >= 0).sum(1)[:, None]
        sources, confidences = proposed.sources[is_trial], proposed.confidences[is_trial]
        accepted = matches[is_trial].astype(np.int64)
        rows = ints([self._rows.get(id_) or self._new_row(id_) for id_ in request_ids]).repeat(is_trial.sum(1))

        offsets = self._log_odds_offsets.ravel()
        errors = accepted - self._estimates(rows, sources, confidences)
        entries = rows * _NUM_SOURCES + sources
        np.multiply.at(offsets, entries, _REQUEST_DECAY)
        np.add.at(offsets, entries, _REQUEST_LEARNING_RATE * errors)

        buckets = _buckets(sources, confidences)
        counts = np.bincount(buckets, minlength=len(self._num_trials))
        decays = _BUCKET_DECAY**counts
        self._num_trials = self._num_trials * decays + counts
        self._excess_accepted = self._excess_accepted * decays + np.bincount(
            buckets, accepted - confidences, len(counts)
        )
        self._corrections = self._excess_accepted / (self._num_trials + _PRIOR_TRIALS)
        return sources, accepted

    def release(self, request_id: int) -> None:
        if row := self._rows.pop(request_id, 0):
            self._log_odds_offsets[row] = 0
            self._free_rows.append(row)

    def _estimates(self, rows: Ints, sources: Ints, confidences: Floats) -> Floats:
        """Returns the probability that each node is accepted if its parent is. The arguments are broadcast."""
        calibrated = confidences + self._corrections[_buckets(sources, confidences)]
        probs = np.minimum(np.maximum(calibrated, _MIN_ACCEPT_PROB), _MAX_ACCEPT_PROB)
        scaled = probs * np.exp(self._log_odds_offsets.take(rows * _NUM_SOURCES + sources))
        estimates: Floats = np.minimum(scaled / (scaled + (1 - probs)), _MAX_ACCEPT_PROB)
        return estimates

    def _rows_of(self, request_ids: Sequence[int]) -> Ints:
        return ints([self._rows.get(request_id, 0) for request_id in request_ids])

    def _new_row(self, request_id: int) -> int:
        if not self._free_rows:
            size = len(self._log_odds_offsets)
            self._log_odds_offsets = np.concatenate([self._log_odds_offsets, np.zeros_like(self._log_odds_offsets)])
            self._free_rows = list(range(size, 2 * size))
        row = self._rows[request_id] = self._free_rows.pop()
        return row


def _buckets(sources: Ints, confidences: Floats) -> Ints:
    return sources * (_NUM_BUCKETS + 1) + (confidences * _NUM_BUCKETS).astype(np.int64)
