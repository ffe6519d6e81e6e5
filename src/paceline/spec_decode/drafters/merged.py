"""Two drafters in one tree."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from paceline.backends.protocol import Activations
from paceline.spec_decode.hints import UNWEIGHED_SOURCES, add_hints
from paceline.spec_decode.protocol import Budget, Drafter, DraftOrder, FeatureSpan
from paceline.spec_decode.tree import TokenTree


class MergedDrafter(Drafter):
    """The quick drafter's guesses go to the careful one as hints, which it can score and extend in one pass."""

    def __init__(self, quick: Drafter, careful: Drafter) -> None:
        self.taps = careful.taps
        self._quick = quick
        self._careful = careful
        self._hints: dict[int, TokenTree] = {}

    def observe(self, request_id: int, token_ids: Sequence[int]) -> None:
        self._quick.observe(request_id, token_ids)
        self._careful.observe(request_id, token_ids)

    def observe_features(self, features: Sequence[Activations], spans: Sequence[FeatureSpan]) -> None:
        self._careful.observe_features(features, spans)

    def submit(self, orders: Sequence[DraftOrder], budget: Budget) -> None:
        self._quick.submit(orders, budget)
        self._hints = self._quick.collect(time.monotonic())
        self._careful.submit(
            [replace(order, hint=self._hints.get(order.request_id, order.hint)) for order in orders], budget
        )

    def collect(self, deadline: float) -> dict[int, TokenTree]:
        drafts, self._hints = self._hints, {}
        for request_id, tree in self._careful.collect(deadline).items():
            if hints := drafts.get(request_id):  # a tree that was drafted ahead has not seen them
                add_hints(tree, hints, {node.parent for node in tree.nodes if node.source not in UNWEIGHED_SOURCES})
            drafts[request_id] = tree
        return drafts

    def work_ahead(self, orders: Sequence[DraftOrder], verifying: Mapping[int, TokenTree], budget: Budget) -> None:
        self._careful.work_ahead(orders, verifying, budget)

    def release(self, request_id: int) -> None:
        self._quick.release(request_id)
        self._careful.release(request_id)
        self._hints.pop(request_id, None)
