"""Draft nodes that outlive a round, and the outcomes that are drafted for."""

from paceline.backends.segments import ROOT
from paceline.spec_decode.draft_tree import DraftTree
from paceline.spec_decode.policy.acceptance import AcceptanceEstimator
from paceline.spec_decode.policy.predraft import PredraftPlanner


def grown(*paths):
    """After token t, the model expects 10t + 1, and failing that 10t + 2."""
    draft_tree = DraftTree(0, max_slots=100, num_tokens=5, num_uncomputed=1, max_depth=9)
    for path in paths:
        last = path[-1] if path else 0
        draft_tree.expand(
            draft_tree.token_tree.follow(path)[-1] if path else ROOT, [(10 * last + 1, 0.7), (10 * last + 2, 0.2)]
        )
    return draft_tree


def paths_of(tree):
    return {tuple(tree.path_tokens(node)) for node in range(len(tree))}


def test_nodes_below_the_committed_tokens_stay_with_their_slots():
    draft_tree = grown([], [2], [1], [2, 21], [1, 12])
    assert draft_tree.advance([1]) == [1, 3]
    assert paths_of(draft_tree.token_tree) == {(11,), (12,), (12, 121), (12, 122)}
    assert (draft_tree.num_tokens, draft_tree.num_uncomputed, draft_tree.num_expanded) == (6, 0, 1)


def test_the_first_difference_cuts_all_that_follows():
    draft_tree = grown([], [1], [1, 11])
    assert draft_tree.advance([1, 99, 111]) == [0]
    assert (len(draft_tree.token_tree), draft_tree.num_tokens, draft_tree.num_uncomputed) == (0, 8, 2)


def test_predrafts_are_keyed_by_what_the_step_would_commit():
    draft_tree = grown([], [1], [2], [1, 11], [1, 12])
    verifying = draft_tree.token_tree.follow([1])
    branches = PredraftPlanner(draft_tree, verifying, AcceptanceEstimator(), 16).predrafts(8)
    assert {key: paths_of(tree) for key, tree in branches.items()} == {
        (2,): {(21,), (22,)},
        (1, 11): {(111,), (112,)},
        (1, 12): {(121,), (122,)},
    }
    assert list(PredraftPlanner(draft_tree, verifying, AcceptanceEstimator(), 1).predrafts(8)) == [(1, 11)]
