"""What the drafters that compute in this thread share: each tree grows at its likeliest leaves while a pass pays."""

import time
from abc import abstractmethod
from collections.abc import Mapping, Sequence

from paceline.spec_decode.draft_tree import DraftTree
from paceline.spec_decode.drafters.expansion import Held, Part
from paceline.spec_decode.policy.budget import Budget
from paceline.spec_decode.policy.forecast import Forecast
from paceline.spec_decode.policy.growth import leaves_that_pay, may_pay
from paceline.spec_decode.policy.latency_model import LatencyModel
from paceline.spec_decode.protocol import Drafter, DraftRequest
from paceline.spec_decode.tree import ROOT, Node, TokenTree

Orders = Mapping[int, DraftRequest]


class LocalDrafter(Drafter):
    def __init__(self, latency_model: LatencyModel) -> None:
        self._latency_model = latency_model
        self._forecast = Forecast()
        self._pending: tuple[Sequence[DraftRequest], Budget] | None = None

    def submit(self, orders: Sequence[DraftRequest], budget: Budget) -> None:
        self._pending = orders, budget

    def collect(self, deadline: float) -> dict[int, TokenTree]:
        pending, self._pending = self._pending, None
        if pending is None or time.monotonic() >= deadline:
            return {}
        orders, budget = {order.request_id: order for order in pending[0]}, pending[1]
        trees = [draft_tree for request_id in orders if (draft_tree := self._draft_tree(request_id))]
        self._forecast.begin_round()
        if not may_pay(trees, budget, self._latency_model, self._forecast):
            return {}
        for draft_tree in trees:
            draft_tree.max_depth = orders[draft_tree.request_id].max_depth
        trees = self._begin(trees, orders, budget)
        while time.monotonic() < deadline and (
            leaves := leaves_that_pay(trees, budget, self._latency_model, self._forecast)[0]
        ):
            nodes_of: dict[int, list[int]] = {}
            for leaf in leaves:
                nodes_of.setdefault(leaf.draft_tree.request_id, []).append(leaf.node)
            if not (families := self._expand(nodes_of, orders)):
                break
            for request_id, children in families:
                self._forecast.record(budget.acceptance, request_id, children)
        return {
            draft_tree.request_id: TokenTree(list(draft_tree.tree.nodes))
            for draft_tree in trees
            if ROOT in draft_tree.slots
        }

    @abstractmethod
    def _draft_tree(self, request_id: int) -> DraftTree | None:
        """None if the request cannot be drafted for now."""

    @abstractmethod
    def _begin(self, trees: list[DraftTree], orders: Orders, budget: Budget) -> list[DraftTree]:
        """Adds the hints, and returns the trees to grow in this round."""

    @abstractmethod
    def _expand(self, nodes_of: Mapping[int, list[int]], orders: Orders) -> list[tuple[int, list[Node]]]:
        """Runs one pass, and returns each node's request and children. Requests with no pages are left out."""


def reserved_parts(contexts: Mapping[int, Held], nodes_of: Mapping[int, list[int]], orders: Orders) -> list[Part[Held]]:
    return [
        Part(contexts[request_id], orders[request_id].sampler, nodes)
        for request_id, nodes in nodes_of.items()
        if contexts[request_id].reserve(len(nodes))
    ]
