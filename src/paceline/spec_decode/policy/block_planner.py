"""Chooses how many positions a block drafts. backends/rounds/blocks.py defines a block's trees."""

import numpy as np

from paceline.backends.rounds.blocks import MAX_NODES_PER_DEPTH, likeliest_paths
from paceline.backends.rounds.tree import keep_best
from paceline.backends.segments import Floats
from paceline.runner.latency_model import LatencyModel
from paceline.spec_decode.policy.budget import Budget

_NUM_SAMPLES = 16
_ROUNDS_PER_FORECAST = 8
_PROBE_INTERVAL = 16
_PRIOR_FIRST_CHOICE = 0.75  # the acceptance probability; each further choice has a third of the last one's


class BlockPlanner:
    """Assumes that a block's positions will be like those of recent blocks."""

    def __init__(self, latency_model: LatencyModel, max_depth: int, branches: int) -> None:
        self._latency_model = latency_model
        choices = _PRIOR_FIRST_CHOICE * np.append(1, (1 - _PRIOR_FIRST_CHOICE) / 3 ** np.arange(1, branches))
        self._samples = np.tile(choices, (_NUM_SAMPLES, max_depth, 1))
        self._prior_paths = self._paths = likeliest_paths(self._samples, MAX_NODES_PER_DEPTH)[0]
        self._gains: dict[int, Floats] = {}  # `_gains_by_depth` of `_paths`, by its second argument
        self._num_rounds = 0
        self._num_recorded = 0
        self._num_idle_rounds = 0

    def plan(self, num_requests: int, num_slots: int, budget: Budget) -> int:
        """Returns the depth with the highest net gain, which is 0 if none pays."""
        max_nodes = budget.max_tokens_per_request
        if not budget.tokens_per_second:  # Time is free, so the block is as long as those of the head's training.
            return int(self._samples.shape[1])
        self._num_idle_rounds += 1
        if self._num_idle_rounds > _PROBE_INTERVAL:  # Poor samples stop all drafting, so nothing else replaces them.
            gains = _gains_by_depth(self._prior_paths, max_nodes)
        elif (gains := self._gains.get(max_nodes, np.empty(0))).size == 0:
            gains = self._gains[max_nodes] = _gains_by_depth(self._paths, max_nodes)
        num_rows = np.arange(1, gains.shape[1] + 1) * num_requests / _NUM_SAMPLES
        row_costs = np.interp(num_rows, np.arange(len(budget.row_costs)), budget.row_costs, right=np.inf)
        depths = np.arange(1, len(gains) + 1)
        pass_costs = self._latency_model.curve(num_requests * (depths + 1), num_slots, num_requests)
        net_gains = (num_requests * gains - row_costs).max(1) - pass_costs * budget.tokens_per_second
        return int(np.append(0, net_gains).argmax())

    def record(self, accept_probs: Floats) -> None:
        """Takes a round's blocks as samples. The last position stands in for those that were not drafted."""
        recent = np.roll(accept_probs, self._num_rounds, axis=0)[:_NUM_SAMPLES]
        places = (self._num_recorded + np.arange(len(recent))) % _NUM_SAMPLES
        self._samples[places] = recent.take(range(self._samples.shape[1]), axis=1, mode="clip")
        self._num_recorded += len(recent)
        self._num_rounds += 1
        self._num_idle_rounds = 0
        if self._num_rounds % _ROUNDS_PER_FORECAST == 0:
            self._paths, self._gains = likeliest_paths(self._samples, MAX_NODES_PER_DEPTH)[0], {}


def _gains_by_depth(path_probs: Floats, max_nodes: int) -> Floats:
    """Entry [d, n] is the mean gain of the samples, if they are cut to depth d + 1 and have n + 1 nodes in all."""
    num_samples, depth, _ = path_probs.shape
    gains = np.zeros((depth, num_samples * max_nodes))
    for level in range(depth):
        kept = keep_best(path_probs[:, : level + 1].reshape(num_samples, -1), max_nodes)
        best = -np.sort(-kept, axis=None)[: gains.shape[1]]
        gains[level, : len(best)] = best
    return np.cumsum(gains / num_samples, 1)
