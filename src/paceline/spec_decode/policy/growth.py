"""Chooses the nodes that a draft model expands next while the target is waiting for its drafts."""

from collections.abc import Sequence
from typing import NamedTuple

from paceline.backends.segments import ROOT
from paceline.spec_decode.draft_tree import DraftTree
from paceline.spec_decode.policy.budget import Budget
from paceline.spec_decode.policy.forecast import Forecast
from paceline.spec_decode.policy.latency_model import LatencyModel

MIN_NODE_GAIN = 0.03  # A node whose expected gain is no higher is never expanded.
_MIN_IMPROVEMENT = 0.01  # A wider pass must gain this many more tokens to be preferred.


class Leaf(NamedTuple):
    """A node that has not been expanded. It may be ROOT, and it may already have hints as children."""

    expected_gain: float  # Never above its parent's.
    draft_tree: DraftTree
    node: int


class LeafSelection(NamedTuple):
    leaves: list[Leaf]  # Sorted by falling gain, which puts each after its parent.
    net_gain: float  # The tokens that expanding them is expected to gain, less the cost of the pass.


def drafting_may_help(
    trees: Sequence[DraftTree], budget: Budget, latency_model: LatencyModel, forecast: Forecast
) -> bool:
    """Checks a cheap upper bound on the gain, so that a large batch spends no time on planning unprofitable drafts."""
    seconds = latency_model.seconds(len(trees), sum(draft_tree.num_tokens for draft_tree in trees))
    return len(trees) * forecast.max_gain_per_expansion(budget) > seconds * budget.tokens_per_second


def select_leaves(
    trees: Sequence[DraftTree], budget: Budget, latency_model: LatencyModel, forecast: Forecast
) -> LeafSelection:
    """Chooses the leaves for the next draft pass. It chooses none if no pass would gain more than its time costs."""
    drafted_gains: list[float] = []
    leaves: list[Leaf] = []
    for draft_tree in trees:
        gains = budget.expected_gains(draft_tree.request_id, draft_tree.token_tree)
        drafted_gains += sorted(gains)[-budget.max_tokens_per_request :]
        leaves += _expandable_leaves(draft_tree, gains, budget)
    best = LeafSelection([], 0.0)
    if not leaves:
        return best
    leaves.sort(key=lambda leaf: -leaf.expected_gain)
    extra_gain = forecast.gain_function(drafted_gains, [leaf.expected_gain for leaf in leaves], budget)
    roots = [leaf for leaf in leaves if leaf.node == ROOT]
    # A root takes a row for each uncomputed token. Any beyond two are prefill, which is not this round's cost.
    num_extra_rows = sum(min(leaf.draft_tree.num_uncomputed, 2) - 1 for leaf in roots)

    num_leaves = max(1, len(roots))
    while True:
        candidates = leaves[:num_leaves]
        num_slots = sum(draft_tree.num_tokens for draft_tree in {leaf.draft_tree for leaf in candidates})
        cost = latency_model.seconds(num_extra_rows + len(candidates), num_slots) * budget.tokens_per_second
        net_gain = extra_gain(len(candidates)) - cost
        if net_gain > best.net_gain + _MIN_IMPROVEMENT:
            best = LeafSelection(candidates, net_gain)
        if num_leaves >= len(leaves):
            return best
        num_leaves += max(1, num_leaves // 2)


def _expandable_leaves(draft_tree: DraftTree, gains: Sequence[float], budget: Budget) -> list[Leaf]:
    """Returns the nodes that the next pass could expand and whose children could be verified."""
    max_depth = min(draft_tree.max_depth, budget.max_tokens_per_request)
    leaves = [
        Leaf(gain, draft_tree, node)
        for node, (gain, depth) in enumerate(zip(gains, draft_tree.token_tree.depths(), strict=True))
        if gain > MIN_NODE_GAIN and depth < max_depth and draft_tree.can_expand(node)
    ]
    leaves.sort(key=lambda leaf: -leaf.expected_gain)
    del leaves[min(budget.max_tokens_per_request, draft_tree.max_new_expansions) :]
    if draft_tree.is_root_expanded:
        return leaves
    return [Leaf(budget.weights.get(draft_tree.request_id, 1.0), draft_tree, ROOT), *leaves]
