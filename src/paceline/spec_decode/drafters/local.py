"""What the drafters that compute in this thread share: each tree grows at its likeliest leaves while a pass pays."""

import time
from abc import abstractmethod
from collections.abc import Mapping, Sequence

from paceline.spec_decode.draft_tree import OpenTree
from paceline.spec_decode.drafters.expansion import Held, Part
from paceline.spec_decode.policy.forecast import Forecast
from paceline.spec_decode.policy.growth import leaves_that_pay, may_pay
from paceline.spec_decode.policy.latency_model import PassCost
from paceline.spec_decode.protocol import Budget, Drafter, DraftOrder
from paceline.spec_decode.tree import ROOT, Node, TokenTree

Orders = Mapping[int, DraftOrder]


class LocalDrafter(Drafter):
    def __init__(self, cost: PassCost) -> None:
        self._cost = cost
        self._forecast = Forecast()
        self._pending: tuple[Sequence[DraftOrder], Budget] | None = None

    def submit(self, orders: Sequence[DraftOrder], budget: Budget) -> None:
        self._pending = orders, budget

    def collect(self, deadline: float) -> dict[int, TokenTree]:
        pending, self._pending = self._pending, None
        if pending is None or time.monotonic() >= deadline:
            return {}
        orders, budget = {order.request_id: order for order in pending[0]}, pending[1]
        trees = [guesses for request_id in orders if (guesses := self._guesses(request_id))]
        self._forecast.begin_round()
        if not may_pay(trees, budget, self._cost, self._forecast):
            return {}
        for guesses in trees:
            guesses.max_depth = orders[guesses.request_id].max_depth
        trees = self._begin(trees, orders, budget)
        while time.monotonic() < deadline and (leaves := leaves_that_pay(trees, budget, self._cost, self._forecast)[0]):
            nodes_of: dict[int, list[int]] = {}
            for leaf in leaves:
                nodes_of.setdefault(leaf.guesses.request_id, []).append(leaf.node)
            if not (families := self._expand(nodes_of, orders)):
                break
            for request_id, children in families:
                self._forecast.record(budget.acceptance, request_id, children)
        return {guesses.request_id: TokenTree(list(guesses.tree.nodes)) for guesses in trees if ROOT in guesses.slots}

    @abstractmethod
    def _guesses(self, request_id: int) -> OpenTree | None:
        """None if the request cannot be drafted for now."""

    @abstractmethod
    def _begin(self, trees: list[OpenTree], orders: Orders, budget: Budget) -> list[OpenTree]:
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
