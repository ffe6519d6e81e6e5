"""Drafting ahead: while the target verifies a draft, guess how that will end, and draft for each likely outcome.

An outcome is a guess just outside the verified draft: the target accepts the path to it, and it is the bonus token.
So the draft for an outcome is the tree below it. Pure logic, so a simulator can drive it.
"""

from collections.abc import Sequence

import numpy as np

from paceline.spec_decode.draft_tree import DraftTree
from paceline.spec_decode.policy.acceptance import AcceptanceEstimator
from paceline.spec_decode.policy.budget import Budget
from paceline.spec_decode.policy.growth import MIN_CHANCE, Leaf
from paceline.spec_decode.tree import ROOT, TokenTree

# About what a waiting target pays for a draft pass, in tokens. Work that gains more would be done in any case, so
# doing it ahead saves just this. The cap finishes one outcome's draft before it starts an unlikelier one's.
_PASS_WORTH = 0.25
_MIN_WORTH = 0.002

Branches = dict[tuple[int, ...], TokenTree]  # by the tokens that the step commits


def row_prices_each(budget: Budget, requests: int) -> list[float]:
    """[k]: the price of one more row for a request that has k, if the others have as many."""
    marginal = np.maximum.accumulate(np.diff(budget.row_prices))
    prices: list[float] = np.maximum(marginal[::requests], MIN_CHANCE).tolist()
    return prices[: budget.max_tokens_each]


class Outlook:
    """One request, from one order to the next."""

    def __init__(
        self, draft_tree: DraftTree, verifying: Sequence[int], acceptance: AcceptanceEstimator, fanout: int
    ) -> None:
        self.draft_tree = draft_tree
        self._acceptance = acceptance
        self._fanout = fanout
        self._verifying = {ROOT, *verifying}
        self._accept_probs = {ROOT: 1.0}
        self._depths = {ROOT: 0}
        self._outcome_of: dict[int, int] = {}
        self._below: dict[int, list[int]] = {}  # for each outcome, the nodes under it, likeliest first
        self._catch_up()
        # The paper's method goes on only from the end of the likeliest path.
        self._ends = self._verifying if fanout > 1 else {self._main_path()[-1]}

    def leaves(self, prices: Sequence[float]) -> list[Leaf]:
        """Each is worth the chance that it is needed, times what its children would gain."""
        self._catch_up()
        draft_tree, accept_probs = self.draft_tree, self._accept_probs
        stems = self._verifying if self._fanout > 1 else self._main_path()
        expected_gains = {node: _PASS_WORTH * accept_probs[node] for node in stems}
        for outcome in self._outcomes():
            for node, price in zip([outcome, *self._below[outcome]], prices, strict=False):
                accept_prob = accept_probs[node] / accept_probs[outcome]
                if accept_prob > price:  # the gain is that of a child whose confidence is anything from 0 to 1
                    expected_gains[node] = accept_probs[outcome] * min(
                        (accept_prob - price) ** 2 / accept_prob, _PASS_WORTH
                    )
        wanted = sorted(
            (-expected_gain, node)
            for node, expected_gain in expected_gains.items()
            if node not in draft_tree.slots and expected_gain > _MIN_WORTH and self._depths[node] < draft_tree.max_depth
        )
        return [
            Leaf(-expected_gain, draft_tree, node)
            for expected_gain, node in wanted[: draft_tree.room + (ROOT not in draft_tree.slots)]
        ]

    @property
    def has_branches(self) -> bool:
        self._catch_up()
        return any(outcome in self.draft_tree.slots for outcome in self._outcomes())

    def branches(self, max_tokens: int) -> Branches:
        self._catch_up()
        tree = self.draft_tree.tree
        return {
            tuple(tree.path_tokens(outcome)): tree.select(self._below[outcome][:max_tokens], root=outcome)
            for outcome in self._outcomes()
            if outcome in self.draft_tree.slots
        }

    def _outcomes(self) -> list[int]:
        nodes = self.draft_tree.tree.nodes
        possible = [outcome for outcome in self._below if nodes[outcome].parent in self._ends]
        return sorted(possible, key=self._accept_probs.__getitem__, reverse=True)[: self._fanout]

    def _main_path(self) -> list[int]:
        path = [ROOT]
        while children := [node for node in self.draft_tree.tree.children(path[-1]) if node in self._verifying]:
            path.append(max(children, key=self._accept_probs.__getitem__))
        return path

    def _catch_up(self) -> None:
        """Places the nodes that were added since the last call."""
        nodes, accept_probs = self.draft_tree.tree.nodes, self._accept_probs
        grown = set()
        for index in range(len(accept_probs) - 1, len(nodes)):
            parent = nodes[index].parent
            accept_probs[index] = accept_probs[parent] * self._acceptance.estimate(
                self.draft_tree.request_id, nodes[index]
            )
            self._depths[index] = self._depths[parent] + 1
            if parent not in self._verifying:
                self._outcome_of[index] = outcome = self._outcome_of[parent]
                self._below[outcome].append(index)
                grown.add(outcome)
            elif index not in self._verifying:
                self._outcome_of[index], self._below[index] = index, []
        for outcome in grown:
            self._below[outcome].sort(key=accept_probs.__getitem__, reverse=True)
