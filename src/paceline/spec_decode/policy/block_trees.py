"""Trees for a drafter that gives each position its own distribution, whatever the tokens before it.

A path's probability is then the product of its tokens'. The best tree has the likeliest paths, as in DDTree (arXiv
2604.12989).
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from paceline.backends.growth import Floats
from paceline.backends.sampling import Rankings
from paceline.backends.segments import NO_TOKEN, ROOT, Ints
from paceline.runner.latency_model import LatencyModel
from paceline.spec_decode.policy.acceptance import AcceptanceEstimator
from paceline.spec_decode.policy.budget import Budget
from paceline.spec_decode.tree import Source, TreeBatch, keep_best

_MAX_NODES_PER_DEPTH = 16
_NUM_SAMPLES = 16
_ROUNDS_PER_FORECAST = 8
_PROBE_INTERVAL = 16
_PRIOR_FIRST_CHOICE = 0.75  # the acceptance probability; each further choice has a third of the last one's


class Positions(NamedTuple):
    """The drafter's choices for each position, best first. The arrays are [requests, depth, branches]."""

    tokens: Ints
    confidences: Floats
    accept_probs: Floats

    @classmethod
    def of(cls, rankings: Rankings, request_ids: Sequence[int], acceptance: AcceptanceEstimator) -> Self:
        branches = rankings.tokens.shape[1]
        tokens = rankings.tokens.reshape(len(request_ids), -1)
        confidences = rankings.probs.astype(np.float64).reshape(tokens.shape)
        sources = np.broadcast_to(_sources(np.arange(tokens.shape[1]) % branches), tokens.shape)
        probs = acceptance.accept_probs(
            request_ids, TreeBatch(tokens, np.full_like(tokens, ROOT), sources, confidences)
        )
        shape = len(request_ids), -1, branches
        return cls(tokens.reshape(shape), confidences.reshape(shape), probs.reshape(shape))

    def best_trees(self, max_nodes: int, max_depths: Ints) -> TreeBatch:
        num_requests, depth, branches = self.tokens.shape
        is_in_reach = np.arange(depth) < max_depths[:, None]
        probs, choices = _likeliest_paths(self.accept_probs * is_in_reach[:, :, None], max_nodes)
        parents, ranks = np.divmod(choices, branches)
        parents += probs.shape[2] * np.arange(-1, depth - 1)[:, None]
        is_node = keep_best(probs.reshape(num_requests, -1), max_nodes) > 0
        trees = TreeBatch(
            tokens=np.where(is_node, np.take_along_axis(self.tokens, ranks, 2).reshape(is_node.shape), NO_TOKEN),
            parents=np.maximum(parents, ROOT).reshape(is_node.shape),
            sources=_sources(ranks).reshape(is_node.shape),
            confidences=np.take_along_axis(self.confidences, ranks, 2).reshape(is_node.shape),
        )
        return trees.pruned(is_node)


class BlockPlanner:
    """Chooses how many positions a block drafts. It assumes that they will be like those of recent blocks."""

    def __init__(self, latency_model: LatencyModel, max_depth: int, branches: int) -> None:
        self._latency_model = latency_model
        choices = _PRIOR_FIRST_CHOICE * np.append(1, (1 - _PRIOR_FIRST_CHOICE) / 3 ** np.arange(1, branches))
        self._samples = np.tile(choices, (_NUM_SAMPLES, max_depth, 1))
        self._prior_paths = self._paths = _likeliest_paths(self._samples, _MAX_NODES_PER_DEPTH)[0]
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

    def record(self, positions: Positions) -> None:
        """Takes a round's blocks as samples. The last position stands in for those that were not drafted."""
        recent = np.roll(positions.accept_probs, self._num_rounds, axis=0)[:_NUM_SAMPLES]
        places = (self._num_recorded + np.arange(len(recent))) % _NUM_SAMPLES
        self._samples[places] = recent.take(range(self._samples.shape[1]), axis=1, mode="clip")
        self._num_recorded += len(recent)
        self._num_rounds += 1
        self._num_idle_rounds = 0
        if self._num_rounds % _ROUNDS_PER_FORECAST == 0:
            self._paths, self._gains = _likeliest_paths(self._samples, _MAX_NODES_PER_DEPTH)[0], {}


def _likeliest_paths(accept_probs: Floats, max_nodes: int) -> tuple[Floats, Ints]:
    """A beam search. Returns each node's probability and parent * branches + rank, as [requests, depth, width]."""
    num_requests, depth, _ = accept_probs.shape
    width = min(max_nodes, _MAX_NODES_PER_DEPTH)
    probs, choices = np.zeros((num_requests, depth, width)), np.zeros((num_requests, depth, width), np.int64)
    beam = np.zeros((num_requests, width))
    beam[:, 0] = 1
    requests = np.arange(num_requests)[:, None]
    for level in range(depth):
        children = (beam[:, :, None] * accept_probs[:, None, level]).reshape(num_requests, -1)
        choices[:, level] = (-children).argsort(1)[:, :width]
        beam = probs[:, level] = children[requests, choices[:, level]]
    return probs, choices


def _gains_by_depth(path_probs: Floats, max_nodes: int) -> Floats:
    """Entry [d, n] is the mean gain of the samples, if they are cut to depth d + 1 and have n + 1 nodes in all."""
    num_samples, depth, _ = path_probs.shape
    gains = np.zeros((depth, num_samples * max_nodes))
    for level in range(depth):
        kept = keep_best(path_probs[:, : level + 1].reshape(num_samples, -1), max_nodes)
        best = -np.sort(-kept, axis=None)[: gains.shape[1]]
        gains[level, : len(best)] = best
    return np.cumsum(gains / num_samples, 1)


def _sources(ranks: Ints) -> Ints:
    return np.where(ranks, Source.RUNNER_UP.value, Source.MODEL.value)
