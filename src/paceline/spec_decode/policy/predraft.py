"""Drafting ahead: while the target verifies a draft, guess how that will end, and draft for each likely outcome.

An outcome is a guess just outside the verified draft: the target accepts the path to it, and it is the bonus token.
So the draft for an outcome is the tree below it. Pure logic, so a simulator can drive it.
"""

from collections.abc import Sequence

import numpy as np

from paceline.spec_decode.draft_tree import OpenTree
from paceline.spec_decode.policy.acceptance import Acceptance
from paceline.spec_decode.policy.growth import LEAST_CHANCE, Leaf
from paceline.spec_decode.protocol import Budget
from paceline.spec_decode.tree import ROOT, TokenTree

# About what a waiting target pays for a draft pass, in tokens. Work that gains more would be done in any case, so
# doing it ahead saves just this. The cap finishes one outcome's draft before it starts an unlikelier one's.
_PASS_WORTH = 0.25
_LEAST_WORTH = 0.002

Branches = dict[tuple[int, ...], TokenTree]  # by the tokens that the step commits


def row_prices_each(budget: Budget, requests: int) -> list[float]:
    """[k]: the price of one more row for a request that has k, if the others have as many."""
    marginal = np.maximum.accumulate(np.diff(budget.row_prices))
    prices: list[float] = np.maximum(marginal[::requests], LEAST_CHANCE).tolist()
    return prices[: budget.max_tokens_each]


class Outlook:
    """One request, from one order to the next."""

    def __init__(self, guesses: OpenTree, verifying: Sequence[int], acceptance: Acceptance, fanout: int) -> None:
        self.guesses = guesses
        self._acceptance = acceptance
        self._fanout = fanout
        self._verifying = {ROOT, *verifying}
        self._chances = {ROOT: 1.0}
        self._depths = {ROOT: 0}
        self._outcome_of: dict[int, int] = {}
        self._below: dict[int, list[int]] = {}  # for each outcome, the nodes under it, likeliest first
        self._catch_up()
        # The paper's method goes on only from the end of the likeliest path.
        self._ends = self._verifying if fanout > 1 else {self._main_path()[-1]}

    def leaves(self, prices: Sequence[float]) -> list[Leaf]:
        """Each is worth the chance that it is needed, times what its children would gain."""
        self._catch_up()
        guesses, chances = self.guesses, self._chances
        stems = self._verifying if self._fanout > 1 else self._main_path()
        worths = {node: _PASS_WORTH * chances[node] for node in stems}
        for outcome in self._outcomes():
            for node, price in zip([outcome, *self._below[outcome]], prices, strict=False):
                chance = chances[node] / chances[outcome]
                if chance > price:  # the gain is that of a child whose confidence is anything from 0 to 1
                    worths[node] = chances[outcome] * min((chance - price) ** 2 / chance, _PASS_WORTH)
        wanted = sorted(
            (-worth, node)
            for node, worth in worths.items()
            if node not in guesses.slots and worth > _LEAST_WORTH and self._depths[node] < guesses.max_depth
        )
        return [Leaf(-worth, guesses, node) for worth, node in wanted[: guesses.room + (ROOT not in guesses.slots)]]

    @property
    def has_branches(self) -> bool:
        self._catch_up()
        return any(outcome in self.guesses.slots for outcome in self._outcomes())

    def branches(self, max_tokens: int) -> Branches:
        self._catch_up()
        tree = self.guesses.tree
        return {
            tuple(tree.path_tokens(outcome)): tree.select(self._below[outcome][:max_tokens], root=outcome)
            for outcome in self._outcomes()
            if outcome in self.guesses.slots
        }

    def _outcomes(self) -> list[int]:
        nodes = self.guesses.tree.nodes
        possible = [outcome for outcome in self._below if nodes[outcome].parent in self._ends]
        return sorted(possible, key=self._chances.__getitem__, reverse=True)[: self._fanout]

    def _main_path(self) -> list[int]:
        path = [ROOT]
        while children := [node for node in self.guesses.tree.children(path[-1]) if node in self._verifying]:
            path.append(max(children, key=self._chances.__getitem__))
        return path

    def _catch_up(self) -> None:
        """Places the nodes that were added since the last call."""
        nodes, chances = self.guesses.tree.nodes, self._chances
        grown = set()
        for index in range(len(chances) - 1, len(nodes)):
            parent = nodes[index].parent
            chances[index] = chances[parent] * self._acceptance.estimate(self.guesses.request_id, nodes[index])
            self._depths[index] = self._depths[parent] + 1
            if parent not in self._verifying:
                self._outcome_of[index] = outcome = self._outcome_of[parent]
                self._below[outcome].append(index)
                grown.add(outcome)
            elif index not in self._verifying:
                self._outcome_of[index], self._below[index] = index, []
        for outcome in grown:
            self._below[outcome].sort(key=chances.__getitem__, reverse=True)
