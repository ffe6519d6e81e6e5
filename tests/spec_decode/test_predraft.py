"""Guesses that outlive a round, and the outcomes that are drafted for."""

from paceline.spec_decode.draft_tree import OpenTree
from paceline.spec_decode.policy.acceptance import Acceptance
from paceline.spec_decode.policy.predraft import Outlook
from paceline.spec_decode.tree import ROOT


def grown(*paths):
    """After token t, the model expects 10t + 1, and failing that 10t + 2."""
    guesses = OpenTree(0, window=100, length=5, unread=1, max_depth=9)
    for path in paths:
        last = path[-1] if path else 0
        guesses.expand(guesses.tree.follow(path)[-1] if path else ROOT, [(10 * last + 1, 0.7), (10 * last + 2, 0.2)])
    return guesses


def paths_of(tree):
    return {tuple(tree.path_tokens(node)) for node in range(len(tree))}


def test_guesses_below_the_committed_tokens_stay_with_their_slots():
    guesses = grown([], [2], [1], [2, 21], [1, 12])
    assert guesses.advance([1]) == [1, 3]
    assert paths_of(guesses.tree) == {(11,), (12,), (12, 121), (12, 122)}
    assert (guesses.length, guesses.unread, guesses.expanded_nodes) == (6, 0, 1)


def test_the_first_difference_cuts_all_that_follows():
    guesses = grown([], [1], [1, 11])
    assert guesses.advance([1, 99, 111]) == [0]
    assert (len(guesses.tree), guesses.length, guesses.unread) == (0, 8, 2)


def test_branches_are_keyed_by_what_the_step_would_commit():
    guesses = grown([], [1], [2], [1, 11], [1, 12])
    verifying = guesses.tree.follow([1])
    branches = Outlook(guesses, verifying, Acceptance(), 16).branches(8)
    assert {key: paths_of(tree) for key, tree in branches.items()} == {
        (2,): {(21,), (22,)},
        (1, 11): {(111,), (112,)},
        (1, 12): {(121,), (122,)},
    }
    assert list(Outlook(guesses, verifying, Acceptance(), 1).branches(8)) == [(1, 11)]
