"""The trees of a round of pre-drafts: the outcomes that are drafted for, and the KV that outlives the round."""

import numpy as np
import pytest

from paceline.backends.rounds.tree import Source
from paceline.backends.sampling import Rankings
from paceline.backends.segments import NO_TOKEN, ints, padded_rows
from paceline.runner.latency_model import LatencyModel
from paceline.spec_decode.policy.draft_trees import DraftTrees
from paceline.spec_decode.policy.policies import FixedPolicy, Load
from tests.spec_decode.trees import by_path, trees_of


def grown(verifying, fanout, min_prob, levels):
    """After token t, the model expects 10t + 1, and failing that 10t + 2."""
    seeds = trees_of(dict.fromkeys(verifying, (Source.MODEL, 0.7)))
    budget = FixedPolicy(LatencyModel(1, 1), 1, 8).plan(Load(1, 1, 99))
    trees = DraftTrees(ints([0]), seeds, budget, branches=2, max_slots=ints([99]), max_depths=ints([9]))
    expansion = trees.first_expansion
    for level in range(levels + 1):
        if level:
            expansion = trees.growth.select(16)
            trees.growth.assign_slots(expansion)
        last = trees.growth.tokens[expansion].clip(0)[:, None]
        trees.attach(expansion, Rankings(10 * last + [1, 2], np.tile(np.float32([0.7, 0.2]), (len(last), 1))))
        if not level:
            trees.focus_on_outcomes(fanout, min_prob)
    return trees


def expanded_paths(trees):
    paths = trees.growth.trees().path_tokens(0)
    return {paths[node] for node in np.flatnonzero(trees.growth.slots[0] >= 0)}


@pytest.mark.parametrize(
    ("fanout", "outcomes"), [(16, {(2,), (1, 11), (1, 12)}), (2, {(2,), (1, 11)}), (1, {(1, 11)})], ids=str
)
def test_the_likeliest_outcomes_get_predrafts(fanout, outcomes):
    assert expanded_paths(grown([(1,)], fanout, 0.9, levels=3)) == {(1,), *outcomes}


def test_a_fanout_of_one_assumes_that_the_likeliest_path_is_accepted_however_long_it_is():
    verifying = [(1,), (1, 11), (1, 11, 111), (1, 11, 111, 1111), (1, 11, 111, 1111, 11111)]
    assert expanded_paths(grown(verifying, 1, 0.9, levels=1)) - {*verifying} == {(*verifying[-1], 111111)}


def test_a_predraft_grows_as_far_as_it_would_be_verified_however_unlikely_its_outcome():
    subtrees = grown([(1,)], 16, 0.4, levels=9).growth.trees()
    for outcome in [1, 11], [1, 12]:
        assert max(map(len, by_path(subtrees.after(ints(outcome)[None])))) == 3  # 0.7 * 0.7 is the last above 0.4


def test_a_node_under_verification_is_in_the_tree_once():
    trees = grown([(1,), (2,), (1, 12)], 16, 0.5, levels=2).growth.trees()
    assert trees.sizes[0] == len(by_path(trees))


@pytest.mark.parametrize(("tokens", "slots"), [([1, 11], [0, 1]), ([2, 21], [2]), ([1, 99, 111], [0]), ([7], [])])
def test_the_kv_of_the_expanded_nodes_that_were_committed_is_kept(tokens, slots):
    (matched,) = grown([(1,)], 16, 0.9, levels=1).matched_slots(padded_rows([tokens], NO_TOKEN))
    assert matched.tolist() == slots + [-1] * (len(tokens) - len(slots))
