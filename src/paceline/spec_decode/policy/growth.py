"""Which guesses a draft model expands next while a target waits. Pure logic, so a simulator can drive it."""

from collections.abc import Sequence
from typing import NamedTuple

from paceline.spec_decode.draft_tree import OpenTree
from paceline.spec_decode.policy.forecast import Forecast
from paceline.spec_decode.policy.latency_model import PassCost
from paceline.spec_decode.protocol import Budget
from paceline.spec_decode.tree import ROOT

LEAST_CHANCE = 0.03
_LEAST_GAIN = 0.01


class Leaf(NamedTuple):
    worth: float  # never above its parent's
    guesses: OpenTree
    node: int


def may_pay(trees: Sequence[OpenTree], budget: Budget, cost: PassCost, forecast: Forecast) -> bool:
    """A quick bound, so that a full batch does not pay for planning drafts that it will not buy."""
    price = cost.seconds(len(trees), sum(guesses.length for guesses in trees)) * budget.tokens_per_second
    return len(trees) * forecast.gain_each(budget) > price


def leaves_that_pay(
    trees: Sequence[OpenTree], budget: Budget, cost: PassCost, forecast: Forecast
) -> tuple[list[Leaf], float]:
    """The nodes to expand in the next pass, likeliest first and so each after its parent, and the net gain."""
    drafted: list[float] = []
    leaves: list[Leaf] = []
    for guesses in trees:
        chances = budget.worth(guesses.request_id, guesses.tree)
        drafted += sorted(chances)[-budget.max_tokens_each :]
        leaves += _open_leaves(guesses, chances, budget)
    if not leaves:
        return [], 0.0
    leaves.sort(key=lambda leaf: -leaf.worth)
    gain = forecast.gains(drafted, [leaf.worth for leaf in leaves], budget)
    roots = [leaf for leaf in leaves if leaf.node == ROOT]
    backlog = sum(min(leaf.guesses.unread, 2) - 1 for leaf in roots)

    best: tuple[list[Leaf], float] = [], 0.0
    count = max(1, len(roots))
    while True:
        tried = leaves[:count]
        slots = sum(guesses.length for guesses in {leaf.guesses for leaf in tried})
        price = cost.seconds(backlog + len(tried), slots) * budget.tokens_per_second
        net = gain(len(tried)) - price
        if net > best[1] + _LEAST_GAIN:
            best = tried, net
        if count >= len(leaves):
            return best
        count += max(1, count // 2)


def _open_leaves(guesses: OpenTree, chances: Sequence[float], budget: Budget) -> list[Leaf]:
    """Nodes that the model has not seen, and whose children could be verified."""
    depth_limit = min(guesses.max_depth, budget.max_tokens_each)
    leaves = [
        Leaf(chance, guesses, node)
        for node, (chance, depth) in enumerate(zip(chances, guesses.tree.depths(), strict=True))
        if chance > LEAST_CHANCE and depth < depth_limit and guesses.is_open(node)
    ]
    leaves = sorted(leaves, key=lambda leaf: -leaf.worth)[: min(budget.max_tokens_each, guesses.room)]
    return (
        leaves if ROOT in guesses.slots else [Leaf(budget.weights.get(guesses.request_id, 1.0), guesses, ROOT), *leaves]
    )
