"""Two drafters in one tree."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from paceline.backends.protocol import Activations
from paceline.spec_decode.hints import UNWEIGHED_SOURCES, add_hints
from paceline.spec_decode.policy.budget import Budget
from paceline.spec_decode.protocol import Drafter, DraftRequest, HiddenStateSpan
from paceline.spec_decode.tree import TokenTree


class MergedDrafter(Drafter):
    """The quick drafter's guesses go to the careful one as hints, which it can score and extend in one pass."""

    def __init__(self, quick: Drafter, careful: Drafter) -> None:
        self.aux_layers = careful.aux_layers
        self._quick = quick
        self._careful = careful
        self._hints: dict[int, TokenTree] = {}

    def observe(self, request_id: int, token_ids: Sequence[int]) -> None:
        self._quick.observe(request_id, token_ids)
        self._careful.observe(request_id, token_ids)

    def observe_hidden_states(self, features: Sequence[Activations], spans: Sequence[HiddenStateSpan]) -> None:
        self._careful.observe_hidden_states(features, spans)

    def submit(self, orders: Sequence[DraftRequest], budget: Budget) -> None:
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

    def predraft(self, orders: Sequence[DraftRequest], verifying: Mapping[int, TokenTree], budget: Budget) -> None:
        self._careful.predraft(orders, verifying, budget)

    def release(self, request_id: int) -> None:
        self._quick.release(request_id)
        self._careful.release(request_id)
        self._hints.pop(request_id, None)
