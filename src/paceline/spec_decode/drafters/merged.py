"""Combines prompt lookup with a model-based drafter, so that one tree holds the drafts of both."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from paceline.backends.protocol import Activations
from paceline.spec_decode.hints import LOOKUP_SOURCES, add_hints
from paceline.spec_decode.policy.budget import Budget
from paceline.spec_decode.protocol import Drafter, DraftRequest, HiddenStateSpan
from paceline.spec_decode.tree import TokenTree


class MergedDrafter(Drafter):
    """Passes the drafts of `hint_drafter` to `main_drafter` as hints, which it can score and extend in one pass.

    The hint drafter is never waited for, so its drafts must be ready when `submit` returns.
    """

    def __init__(self, hint_drafter: Drafter, main_drafter: Drafter) -> None:
        self.aux_layers = main_drafter.aux_layers
        self._hint_drafter = hint_drafter
        self._main_drafter = main_drafter
        self._hints: dict[int, TokenTree] = {}

    def observe(self, request_id: int, token_ids: Sequence[int]) -> None:
        self._hint_drafter.observe(request_id, token_ids)
        self._main_drafter.observe(request_id, token_ids)

    def observe_hidden_states(self, hidden_states: Sequence[Activations], spans: Sequence[HiddenStateSpan]) -> None:
        self._main_drafter.observe_hidden_states(hidden_states, spans)

    def truncate(self, request_id: int, num_tokens: int) -> None:
        self._hint_drafter.truncate(request_id, num_tokens)
        self._main_drafter.truncate(request_id, num_tokens)

    def submit(self, requests: Sequence[DraftRequest], budget: Budget) -> None:
        self._hint_drafter.submit(requests, budget)
        self._hints = self._hint_drafter.collect(time.monotonic())
        hinted = [replace(request, hint=self._hints.get(request.request_id, request.hint)) for request in requests]
        self._main_drafter.submit(hinted, budget)

    def collect(self, deadline: float) -> dict[int, TokenTree]:
        drafts = self._hints  # A request that gets no draft from the main drafter keeps its hints as its draft.
        self._hints = {}
        for request_id, tree in self._main_drafter.collect(deadline).items():
            if hints := drafts.get(request_id):  # A pre-draft was made before the hints existed.
                expanded = {node.parent for node in tree.nodes if node.source not in LOOKUP_SOURCES}
                add_hints(tree, hints, expanded)
            drafts[request_id] = tree
        return drafts

    def predraft(self, requests: Sequence[DraftRequest], verifying: Mapping[int, TokenTree], budget: Budget) -> None:
        self._main_drafter.predraft(requests, verifying, budget)

    def release(self, request_id: int) -> None:
        self._hint_drafter.release(request_id)
        self._main_drafter.release(request_id)
        self._hints.pop(request_id, None)
