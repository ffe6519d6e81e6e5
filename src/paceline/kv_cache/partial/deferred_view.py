"""Deferred verification: partial steps run ahead, and a refresh confirms their tokens before anyone sees them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from paceline.backends.segments import PAGE_TOKENS
from paceline.config import MAX_HELD_TOKENS, EngineOptions
from paceline.kv_cache.manager import RequestKv
from paceline.kv_cache.partial.drift import PartialMetrics
from paceline.kv_cache.partial.partial_view import PartialView
from paceline.kv_cache.partial.protocol import KvSelection

_TOKENS_BETWEEN_QUESTIONS = 32  # while none are held. Asking in every step would show beside a GPU's short passes.


class HoldQuestion(NamedTuple):
    """What the number of tokens to hold back depends on, for one request."""

    num_slots: int  # that a full step attends to
    num_partial_slots: int
    is_offloaded: bool
    checks: PartialMetrics  # the request's own, so far


class DeferredView(PartialView):
    """The `KvView` of a request whose partial steps only *hold* their tokens.

    Once the buffer is full, the engine takes those tokens back and verifies them as the refresh's draft. So every
    token that is emitted comes from exact logits, and the text is that of full verification.
    """

    holds_tokens = True

    def __init__(self, options: EngineOptions, choose_hold: Callable[[HoldQuestion], int]) -> None:
        super().__init__(replace(options, refresh="rectify"))
        self._choose_hold = choose_hold
        self._held: list[int] = []
        self._next_question = 0  # the length of the text before which every step is full
        # The tokens that a refresh confirms stay in the buffer until the next one.
        self.footprint = replace(self.footprint, buffer_tokens=2 * MAX_HELD_TOKENS)

    def select(self, kv: RequestKv, end: int, num_tokens: int) -> KvSelection:
        if end < self._next_question:
            return KvSelection()
        selection = super().select(kv, end, num_tokens)
        if selection.kind == "refresh":
            question = HoldQuestion(end, self.footprint.kept_blocks * PAGE_TOKENS, kv.is_offloaded, self.metrics)
            self._interval = min(self._options.refresh_interval or self._choose_hold(question), MAX_HELD_TOKENS)
            self._next_question = 0 if self._interval else end + _TOKENS_BETWEEN_QUESTIONS
        return selection if self._interval else KvSelection()

    def record_samples(
        self, selection: KvSelection, tokens: Sequence[int], rechecked: Sequence[int], masks: Sequence[bytes]
    ) -> None:
        added = tokens[len(tokens) - len(masks) :]
        self._count_step(selection)
        if selection.kind == "partial":
            self._held += added
        elif added:
            drifts = [one != other for one, other in zip(added, self._held, strict=False)]
            self._drift.metrics += PartialMetrics(num_checked_tokens=len(drifts), num_drifted_tokens=sum(drifts))
            self._held = []
