"""What a drafter holds for one target."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from paceline.sampling.sampler import RequestSampler
from paceline.spec_decode.drafters.draft_context import DraftContext
from paceline.spec_decode.policy.acceptance import AcceptanceEstimator
from paceline.spec_decode.policy.budget import Budget
from paceline.spec_decode.policy.forecast import Forecast
from paceline.spec_decode.policy.predraft import Outlook
from paceline.spec_decode.remote import wire
from paceline.spec_decode.remote.server.scheduler import Job
from paceline.spec_decode.tree import ROOT, Source, TokenTree


@dataclass
class ServiceCounts:
    orders: Counter[str] = field(default_factory=lambda: Counter(repair=0, ahead=0))
    steps: Counter[str] = field(default_factory=lambda: Counter(drafts=0, shared=0, own=0))
    ended: Counter[str] = field(default_factory=lambda: Counter(closed=0, expired=0, overloaded=0, unknown=0))
    first_choices: Counter[str] = field(default_factory=lambda: Counter(right=0, wrong=0))  # first choices
    rollbacks: int = 0
    refusals: int = 0
    rows: int = 0
    busy_seconds: float = 0.0


@dataclass(eq=False)
class DraftSession:
    context: DraftContext
    sampler: RequestSampler
    length: int  # of the target's text, of which the context may hold less
    used_at: float


@dataclass(eq=False)
class Target:
    vocab_size: int
    counts: ServiceCounts
    requests: dict[int, DraftSession] = field(default_factory=dict)
    acceptance: AcceptanceEstimator = field(default_factory=AcceptanceEstimator)
    forecast: Forecast = field(default_factory=Forecast)

    def check(self, order: wire.Order) -> None:
        if len({item.request for item in order.items}) < len(order.items):
            raise wire.WireError("an order names a request twice")
        for item in order.items:
            wire.check_tokens(item.tokens, self.vocab_size)
            wire.checked_tree(item.nodes, self.vocab_size)

    def take(self, order: wire.Order, now: float) -> Job:
        """Brings the requests that it knows up to date, which rolls back the guesses that the text did not follow."""
        items = [item for item in order.items if item.request in self.requests]
        trees, outlooks = [], []
        for item in items:
            request = self.requests[item.request]
            self._extend(request, item.tokens)
            request.used_at, draft_tree = now, request.context.draft_tree
            draft_tree.max_depth = item.max_depth
            places = request.context.add_hints(TokenTree(item.nodes))
            trees.append(draft_tree)
            if order.is_ahead and order.fanout:
                outlooks.append(Outlook(draft_tree, places, self.acceptance, order.fanout))
        self.counts.orders["ahead" if order.is_ahead else "repair"] += 1
        prices, weights = np.array(order.row_prices), {item.request: item.weight for item in items}
        budget = Budget(prices, order.max_tokens_each, order.tokens_per_second, order.seconds, self.acceptance, weights)
        return Job(order.round, trees, budget, self.forecast, now, order.seconds, outlooks if order.is_ahead else None)

    def _extend(self, request: DraftSession, tokens: list[int]) -> None:
        if not tokens:
            return
        draft_tree = request.context.draft_tree
        tree = draft_tree.tree
        self.acceptance.observe(draft_tree.request_id, tree, tokens)
        for parent, token in zip([ROOT, *tree.follow(tokens)], tokens, strict=False):
            for node in (tree.nodes[index] for index in tree.children(parent)):
                if node.source in (Source.MODEL, Source.AGREED):
                    self.counts.first_choices["right" if node.token == token else "wrong"] += 1
        for token in tokens:
            request.sampler.commit(token)
        request.length += len(tokens)
        request.context.extend(tokens)
        self.counts.rollbacks += bool(tree) and draft_tree.num_uncomputed > 0
