"""The trees and the depth of a block drafter."""

import math
from itertools import product

import numpy as np
import pytest

from paceline.backends.rounds.blocks import Block
from paceline.backends.sampling import Rankings
from paceline.runner.latency_model import LatencyModel
from paceline.spec_decode.policy.block_planner import BlockPlanner
from paceline.spec_decode.policy.policies import AdaptivePolicy, Load
from tests.spec_decode.trees import by_path


@pytest.mark.parametrize("max_nodes", [1, 5, 16])
def test_a_tree_has_the_likeliest_paths_that_a_full_search_finds(max_nodes):
    probs = -np.sort(-np.random.default_rng(max_nodes).dirichlet([0.5] * 4, (6, 5)), axis=2)[:, :, :3]
    block = Block(5, 3, max_nodes, 15, 0, np.tile(np.linspace(0, 1, 9), (6, 2, 1)), {})
    trees = block.best_trees(Rankings(np.tile(np.arange(15).reshape(5, 3), (6, 1)), probs.reshape(-1, 3)))
    assert trees.is_valid(15)
    for row in range(6):
        choices = np.arange(15).reshape(5, 3).tolist()
        paths = [path for depth in range(5) for path in product(*choices[: depth + 1])]
        best = sorted(paths, key=lambda path: -math.prod(probs[row].take(path)))[:max_nodes]
        assert {path: node[1] for path, node in by_path(trees, row).items()} == {
            path: probs[row].take(path[-1]) for path in best
        }


def test_a_block_is_as_deep_as_pays_and_a_useless_head_is_probed_again():
    def depths(first_choices, row_seconds, rounds=1):
        planner = BlockPlanner(LatencyModel(0.002, row_seconds / 10), len(first_choices), 2)
        for _ in range(16):
            planner.record(np.array([[[prob, 0.01] for prob in first_choices]]))
        budget = AdaptivePolicy(LatencyModel(0.05, row_seconds), 1).plan(Load(1, 1, 99))
        return [planner.plan(1, 0, budget) for _ in range(rounds)]

    assert depths([0.95] * 15, 0.0001) == [15]
    assert depths([0.95] * 4 + [0.001] * 11, 0.004) == [4]
    assert 3 <= depths([0.8] * 15, 0.01)[0] <= 7
    assert [bool(depth) for depth in depths([0.01] * 15, 0.01, 17)] == [False] * 16 + [True]
