"""Defines the trees of a drafter that gives each position of a block its own distribution, whatever comes before it.

A path's probability is then the product of its tokens'. The best tree has the likeliest paths, as in DDTree (arXiv
2604.12989).
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from paceline.backends.growth import calibrated
from paceline.backends.rounds.tree import Source, TreeBatch, keep_best
from paceline.backends.sampling import Rankings, SampleBatch, SamplerState
from paceline.backends.segments import NO_TOKEN, ROOT, Floats, Ints

MAX_NODES_PER_DEPTH = 16


class Block(NamedTuple):
    """Describes logits that have `depth` rows for each request."""

    depth: int
    branches: int
    max_nodes: int  # of each tree
    vocab_size: int
    mask_token: int
    calibration: Floats  # as in `Growth`
    masks: Mapping[int, bytes]  # by request: a grammar's mask for the first position

    def sample_batch(self, samplers: Sequence[SamplerState]) -> SampleBatch:
        """Each position has the target's noise. In the penalties, masks stand in for the tokens before it."""
        requests, depths = np.divmod(np.arange(len(samplers) * self.depth), self.depth)
        return SampleBatch(
            states=samplers,
            tokens=np.full((len(samplers), self.depth), self.mask_token),
            parents=(depths + ROOT).reshape(-1, self.depth),
            rows=np.arange(len(depths)),
            requests=requests,
            nodes=depths + ROOT,
            depths=depths,
            masks={request * self.depth: mask for request, mask in self.masks.items()},
        )

    def accept_probs(self, rankings: Rankings) -> Floats:
        """Returns the probability of each choice if its parent is accepted, as [requests, depth, branches]."""
        confidences = rankings.probs.astype(np.float64).reshape(-1, self.depth, self.branches)
        requests, is_runner_up = np.arange(len(confidences))[:, None, None], np.arange(self.branches) > 0
        probs = calibrated(self.calibration, requests, is_runner_up, confidences)
        return np.where(rankings.tokens.reshape(probs.shape) >= 0, probs, 0)

    def best_trees(self, rankings: Rankings) -> TreeBatch:
        accept_probs = self.accept_probs(rankings)
        probs, choices = likeliest_paths(accept_probs, self.max_nodes)
        parents, ranks = np.divmod(choices, self.branches)
        parents += probs.shape[2] * np.arange(-1, self.depth - 1)[:, None]
        is_node = keep_best(probs.reshape(len(probs), -1), self.max_nodes) > 0
        tokens, confidences = (
            np.take_along_axis(values.reshape(accept_probs.shape), ranks, 2).reshape(is_node.shape)
            for values in rankings
        )
        return TreeBatch(
            tokens=np.where(is_node, tokens, NO_TOKEN),
            parents=np.maximum(parents, ROOT).reshape(is_node.shape),
            sources=np.where(ranks, Source.RUNNER_UP.value, Source.MODEL.value).reshape(is_node.shape),
            confidences=confidences.astype(np.float64),
        ).pruned(is_node)


def likeliest_paths(accept_probs: Floats, max_nodes: int) -> tuple[Floats, Ints]:
    """A beam search. Returns each node's probability and parent * branches + rank, as [requests, depth, width]."""
    num_requests, depth, _ = accept_probs.shape
    width = min(max_nodes, MAX_NODES_PER_DEPTH)
    probs, choices = np.zeros((num_requests, depth, width)), np.zeros((num_requests, depth, width), np.int64)
    beam = np.zeros((num_requests, width))
    beam[:, 0] = 1
    requests = np.arange(num_requests)[:, None]
    for level in range(depth):
        children = (beam[:, :, None] * accept_probs[:, None, level]).reshape(num_requests, -1)
        choices[:, level] = (-children).argsort(1)[:, :width]
        beam = probs[:, level] = children[requests, choices[:, level]]
    return probs, choices
