"""Pre-drafting: while the target verifies a draft, a remote drafter drafts for the likely outcomes of that step.

An *outcome* is a node that is not being verified, but whose parent is, or is the root. It comes true if the target
accepts the path to its parent and then samples it as the bonus token. The pre-draft for an outcome is its subtree.
"""

from collections.abc import Sequence

import numpy as np

from paceline.backends.segments import ROOT
from paceline.spec_decode.draft_tree import DraftTree
from paceline.spec_decode.policy.acceptance import AcceptanceEstimator
from paceline.spec_decode.policy.budget import Budget
from paceline.spec_decode.policy.growth import MIN_NODE_GAIN, Leaf
from paceline.spec_decode.tree import TokenTree

# Roughly what a draft pass costs a waiting target, in tokens. A node that gains more would be expanded in any case, so
# expanding it early saves only this much. The cap also makes the drafter finish the pre-draft for one outcome before
# it starts on a less likely one.
_DRAFT_PASS_COST = 0.25
_MIN_GAIN = 0.002

DraftsByOutcome = dict[tuple[int, ...], TokenTree]  # Each draft is keyed by the tokens that must be committed first.


def marginal_row_costs(budget: Budget, num_requests: int) -> list[float]:
    """Returns as entry k the cost of one more draft row for a request, when every request already has k."""
    marginal = np.maximum.accumulate(np.diff(budget.row_costs))
    costs: list[float] = np.maximum(marginal[::num_requests], MIN_NODE_GAIN).tolist()
    return costs[: budget.max_tokens_per_request]


class PredraftPlanner:
    """Ranks the outcomes of one request's verification, and says which nodes to expand for them. Lasts one round.

    `verifying` holds the nodes of the draft tree that the target is verifying. `fanout` is the most outcomes that get
    a pre-draft.
    """

    def __init__(
        self, draft_tree: DraftTree, verifying: Sequence[int], acceptance: AcceptanceEstimator, fanout: int
    ) -> None:
        self.draft_tree = draft_tree
        self._acceptance = acceptance
        self._fanout = fanout
        self._verifying = {ROOT, *verifying}
        self._accept_probs = {ROOT: 1.0}
        self._depths = {ROOT: 0}
        self._outcome_of: dict[int, int] = {}  # The outcome that each node is, or descends from.
        self._descendants: dict[int, list[int]] = {}  # The nodes under each outcome, likeliest first.
        self._index_new_nodes()
        # A fan-out of 1 is the SPECTRE paper's method, which assumes that the whole likeliest path is accepted.
        self._outcome_parents = self._verifying if fanout > 1 else {self._likeliest_path()[-1]}

    def leaves(self, row_costs: Sequence[float]) -> list[Leaf]:
        """Returns the nodes to expand, best first. `row_costs` comes from `marginal_row_costs`.

        A node's expected gain is the probability that it will be needed, times what its children would then gain.
        """
        self._index_new_nodes()
        draft_tree = self.draft_tree
        accept_probs = self._accept_probs
        # The nodes under verification are expanded to find out what the outcomes are.
        verified_nodes = self._verifying if self._fanout > 1 else self._likeliest_path()
        gains = {node: _DRAFT_PASS_COST * accept_probs[node] for node in verified_nodes}
        for outcome in self._likeliest_outcomes():
            for node, cost in zip([outcome, *self._descendants[outcome]], row_costs, strict=False):
                prob_given_outcome = accept_probs[node] / accept_probs[outcome]
                if prob_given_outcome > cost:
                    # This models the gain of a child whose confidence may be anything from 0 to 1.
                    child_gain = (prob_given_outcome - cost) ** 2 / prob_given_outcome
                    gains[node] = accept_probs[outcome] * min(child_gain, _DRAFT_PASS_COST)
        ranked = sorted(
            (-gain, node)
            for node, gain in gains.items()
            if node not in draft_tree.slots and gain > _MIN_GAIN and self._depths[node] < draft_tree.max_depth
        )
        max_leaves = draft_tree.max_new_expansions + (not draft_tree.is_root_expanded)
        return [Leaf(-negated_gain, draft_tree, node) for negated_gain, node in ranked[:max_leaves]]

    @property
    def has_predrafts(self) -> bool:
        self._index_new_nodes()
        return any(outcome in self.draft_tree.slots for outcome in self._likeliest_outcomes())

    def predrafts(self, max_tokens: int) -> DraftsByOutcome:
        """Returns the likeliest `max_tokens` nodes under each outcome that has been expanded."""
        self._index_new_nodes()
        tree = self.draft_tree.token_tree
        return {
            tuple(tree.path_tokens(outcome)): tree.select(self._descendants[outcome][:max_tokens], root=outcome)
            for outcome in self._likeliest_outcomes()
            if outcome in self.draft_tree.slots
        }

    def _likeliest_outcomes(self) -> list[int]:
        nodes = self.draft_tree.token_tree.nodes
        outcomes = [outcome for outcome in self._descendants if nodes[outcome].parent in self._outcome_parents]
        return sorted(outcomes, key=self._accept_probs.__getitem__, reverse=True)[: self._fanout]

    def _likeliest_path(self) -> list[int]:
        """Returns the path from ROOT that takes the likeliest verified child at each node."""
        path = [ROOT]
        while children := [node for node in self.draft_tree.token_tree.children(path[-1]) if node in self._verifying]:
            path.append(max(children, key=self._accept_probs.__getitem__))
        return path

    def _index_new_nodes(self) -> None:
        """Finds the probability, depth and outcome of each node that was added since the last call."""
        nodes = self.draft_tree.token_tree.nodes
        request_id = self.draft_tree.request_id
        accept_probs = self._accept_probs
        grown_outcomes = set()
        for index in range(len(accept_probs) - 1, len(nodes)):
            parent = nodes[index].parent
            accept_probs[index] = accept_probs[parent] * self._acceptance.estimate(request_id, nodes[index])
            self._depths[index] = self._depths[parent] + 1
            if parent not in self._verifying:
                self._outcome_of[index] = outcome = self._outcome_of[parent]
                self._descendants[outcome].append(index)
                grown_outcomes.add(outcome)
            elif index not in self._verifying:
                self._outcome_of[index] = index
                self._descendants[index] = []
        for outcome in grown_outcomes:
            self._descendants[outcome].sort(key=accept_probs.__getitem__, reverse=True)
