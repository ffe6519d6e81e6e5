"""Which guesses a draft model expands next while a target waits. Pure logic, so a simulator can drive it."""

from collections.abc import Sequence
from typing import NamedTuple

from paceline.spec_decode.draft_tree import DraftTree
from paceline.spec_decode.policy.budget import Budget
from paceline.spec_decode.policy.forecast import Forecast
from paceline.spec_decode.policy.latency_model import LatencyModel
from paceline.spec_decode.tree import ROOT

MIN_CHANCE = 0.03
_MIN_GAIN = 0.01


class Leaf(NamedTuple):
    expected_gain: float  # never above its parent's
    draft_tree: DraftTree
    node: int


def may_pay(trees: Sequence[DraftTree], budget: Budget, latency_model: LatencyModel, forecast: Forecast) -> bool:
    """A quick bound, so that a full batch does not pay for planning drafts that it will not buy."""
    price = latency_model.seconds(len(trees), sum(draft_tree.length for draft_tree in trees)) * budget.tokens_per_second
    return len(trees) * forecast.gain_each(budget) > price


def leaves_that_pay(
    trees: Sequence[DraftTree], budget: Budget, latency_model: LatencyModel, forecast: Forecast
) -> tuple[list[Leaf], float]:
    """The nodes to expand in the next pass, likeliest first and so each after its parent, and the net gain."""
    drafted: list[float] = []
    leaves: list[Leaf] = []
    for draft_tree in trees:
        accept_probs = budget.expected_gain(draft_tree.request_id, draft_tree.tree)
        drafted += sorted(accept_probs)[-budget.max_tokens_each :]
        leaves += _open_leaves(draft_tree, accept_probs, budget)
    if not leaves:
        return [], 0.0
    leaves.sort(key=lambda leaf: -leaf.expected_gain)
    gain = forecast.gains(drafted, [leaf.expected_gain for leaf in leaves], budget)
    roots = [leaf for leaf in leaves if leaf.node == ROOT]
    backlog = sum(min(leaf.draft_tree.num_uncomputed, 2) - 1 for leaf in roots)

    best: tuple[list[Leaf], float] = [], 0.0
    count = max(1, len(roots))
    while True:
        tried = leaves[:count]
        slots = sum(draft_tree.length for draft_tree in {leaf.draft_tree for leaf in tried})
        price = latency_model.seconds(backlog + len(tried), slots) * budget.tokens_per_second
        net = gain(len(tried)) - price
        if net > best[1] + _MIN_GAIN:
            best = tried, net
        if count >= len(leaves):
            return best
        count += max(1, count // 2)


def _open_leaves(draft_tree: DraftTree, accept_probs: Sequence[float], budget: Budget) -> list[Leaf]:
    """Nodes that the model has not seen, and whose children could be verified."""
    depth_limit = min(draft_tree.max_depth, budget.max_tokens_each)
    leaves = [
        Leaf(accept_prob, draft_tree, node)
        for node, (accept_prob, depth) in enumerate(zip(accept_probs, draft_tree.tree.depths(), strict=True))
        if accept_prob > MIN_CHANCE and depth < depth_limit and draft_tree.is_open(node)
    ]
    leaves = sorted(leaves, key=lambda leaf: -leaf.expected_gain)[: min(budget.max_tokens_each, draft_tree.room)]
    return (
        leaves
        if ROOT in draft_tree.slots
        else [Leaf(budget.weights.get(draft_tree.request_id, 1.0), draft_tree, ROOT), *leaves]
    )
