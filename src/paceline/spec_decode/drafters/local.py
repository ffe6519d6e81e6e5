"""The drafting loop that the draft model and the EAGLE-3 head share. Both compute in the engine's thread."""

import time
from abc import abstractmethod
from collections.abc import Mapping, Sequence

from paceline.spec_decode.draft_tree import DraftTree
from paceline.spec_decode.drafters.expansion import ContextT, ExpandedNode, NodesToExpand
from paceline.spec_decode.policy.budget import Budget
from paceline.spec_decode.policy.forecast import Forecast
from paceline.spec_decode.policy.growth import drafting_may_help, select_leaves
from paceline.spec_decode.policy.latency_model import LatencyModel
from paceline.spec_decode.protocol import Drafter, DraftRequest
from paceline.spec_decode.tree import TokenTree

RequestsById = Mapping[int, DraftRequest]


class LocalDrafter(Drafter):
    """Expands the batch's likeliest leaves, pass after pass, until another pass would cost more than it gains."""

    def __init__(self, latency_model: LatencyModel) -> None:
        self._latency_model = latency_model
        self._forecast = Forecast()
        self._pending: tuple[Sequence[DraftRequest], Budget] | None = None

    def submit(self, requests: Sequence[DraftRequest], budget: Budget) -> None:
        self._pending = requests, budget

    def collect(self, deadline: float) -> dict[int, TokenTree]:
        pending = self._pending
        self._pending = None
        if pending is None or time.monotonic() >= deadline:
            return {}
        submitted, budget = pending
        requests = {request.request_id: request for request in submitted}
        trees = [draft_tree for request_id in requests if (draft_tree := self._draft_tree(request_id))]
        self._forecast.begin_round()
        if not drafting_may_help(trees, budget, self._latency_model, self._forecast):
            return {}
        for draft_tree in trees:
            draft_tree.max_depth = requests[draft_tree.request_id].max_depth
        trees = self._begin_round(trees, requests, budget)
        while time.monotonic() < deadline:
            nodes_by_request: dict[int, list[int]] = {}
            for leaf in select_leaves(trees, budget, self._latency_model, self._forecast).leaves:
                nodes_by_request.setdefault(leaf.draft_tree.request_id, []).append(leaf.node)
            if not nodes_by_request or not (expanded := self._expand(nodes_by_request, requests)):
                break
            for request_id, children in expanded:
                self._forecast.record(budget.acceptance, request_id, children)
        return {
            draft_tree.request_id: TokenTree(list(draft_tree.token_tree.nodes))
            for draft_tree in trees
            if draft_tree.is_root_expanded
        }

    @abstractmethod
    def _draft_tree(self, request_id: int) -> DraftTree | None:
        """Returns the request's tree, or None if the request cannot get a draft in this round."""

    @abstractmethod
    def _begin_round(self, trees: list[DraftTree], requests: RequestsById, budget: Budget) -> list[DraftTree]:
        """Adds each request's hints to its tree, and returns the trees to grow in this round."""

    @abstractmethod
    def _expand(self, nodes_by_request: Mapping[int, list[int]], requests: RequestsById) -> list[ExpandedNode]:
        """Expands the nodes in one forward pass. A request for which there are no pages is left out."""


def reserve_nodes(
    contexts: Mapping[int, ContextT], nodes_by_request: Mapping[int, list[int]], requests: RequestsById
) -> list[NodesToExpand[ContextT]]:
    """Reserves pages for each request's nodes, and returns the requests that got them."""
    return [
        NodesToExpand(contexts[request_id], requests[request_id].sampler, nodes)
        for request_id, nodes in nodes_by_request.items()
        if contexts[request_id].reserve(len(nodes))
    ]
