"""Deferred verification: partial steps run ahead, and a refresh confirms their tokens before anyone sees them."""

from dataclasses import replace

from paceline.config import MAX_DRAFT_TOKENS, MAX_HELD_TOKENS, EngineOptions
from paceline.kv_cache.manager import RequestKv
from paceline.kv_cache.partial.drift import PartialMetrics
from paceline.kv_cache.partial.partial_view import PartialView
from paceline.kv_cache.partial.protocol import ChooseInterval, KvSelection, Sampled


class DeferredView(PartialView):
    """The `KvView` of a request whose partial steps only *hold* their tokens.

    Once the buffer is full, the engine takes those tokens back and verifies them as the refresh's draft. So every
    token that is emitted comes from exact logits, and the text is that of full verification.
    """

    _holds_tokens = True

    def __init__(self, options: EngineOptions, choose_interval: ChooseInterval | None) -> None:
        super().__init__(replace(options, refresh="rectify"), choose_interval)
        self._interval = min(self._interval, MAX_HELD_TOKENS)
        self._held: list[tuple[int, int]] = []  # each token, with why it was drafted
        self._unconfirmed: list[tuple[int, int]] | None = None  # those that need a row, once they are taken back
        # The tokens that a refresh confirms stay in the buffer until the next one.
        self.footprint = replace(self.footprint, buffer_tokens=2 * MAX_HELD_TOKENS)

    def select(self, kv: RequestKv, end: int, num_tokens: int) -> KvSelection | None:
        selection = super().select(kv, end, num_tokens)
        if self._unconfirmed is None or end < num_tokens:
            return selection
        return replace(selection or KvSelection(), unconfirmed=self._unconfirmed)

    def advance(self, kv: RequestKv, selection: KvSelection, sampled: Sampled) -> int:
        self._move_on(kv, selection, sampled)
        added = sampled.tokens[len(sampled.tokens) - len(sampled.sources) :]
        if selection.holds_tokens:
            self._held += zip(added, sampled.sources, strict=True)
            if not self._partial or sampled.has_ended or sampled.lacks_bonus_token:
                return self._take_back(kv, has_ended=sampled.has_ended)
        elif selection.unconfirmed is not None:
            drifts = [token != held for token, (held, _) in zip(added, self._held, strict=False)]
            self._drift.metrics += PartialMetrics(num_checked_tokens=len(drifts), num_drifted_tokens=sum(drifts))
            self._held, self._unconfirmed = [], None
        return 0

    def interrupt(self, kv: RequestKv) -> int:
        """Prefilling the held tokens would make their KV exact, but would not confirm them."""
        return self._take_back(kv, has_ended=False) if self._held and self._unconfirmed is None else 0

    def _take_back(self, kv: RequestKv, *, has_ended: bool) -> int:
        self._end_partial_steps(kv)
        # An answer's last token needs no row, since it comes as the bonus token.
        self._unconfirmed = self._held[: min(len(self._held) - has_ended, MAX_DRAFT_TOKENS)]
        return len(self._held)
