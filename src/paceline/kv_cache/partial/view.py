"""Partial verification, after SpecPV: between refreshes, rows see a sink, retrieved blocks, a window and a buffer."""

from paceline.backends.protocol import PAGE_TOKENS, Retrieval, pages_for
from paceline.config import EngineOptions
from paceline.kv_cache.manager import Footprint, RequestKv
from paceline.kv_cache.partial.protocol import Blocks, KvSelection

_JUDGING_ROWS = 32  # of the text's last rows in a refresh, beside the draft's


class PartialView:
    last_rows = _JUDGING_ROWS  # so that the choice of blocks depends on neither the prefix cache nor chunking
    is_exact = False

    def __init__(self, options: EngineOptions) -> None:
        self._options = options
        self._sink, self._budget = pages_for(options.kv_sink), pages_for(options.kv_budget)
        kept_blocks = self._sink + self._budget + pages_for(options.kv_window)
        self.footprint = Footprint(kept_blocks, options.refresh_interval, options.kv_score == "summary")
        self.rectifies = options.refresh == "rectify"
        self.restart()

    def restart(self) -> None:
        self._partial: KvSelection | None = None
        self._refreshed_at = self._summarized = 0

    def select(self, state: RequestKv, end: int, *, samples: bool) -> KvSelection:
        if self._partial:
            return self._partial
        blocks = range(self._sink, (end - self._options.kv_window) // PAGE_TOKENS)
        if not samples or len(blocks) <= self._budget:
            return KvSelection()
        rows, options = min(end - state.computed, _JUDGING_ROWS), self._options
        retrieval = Retrieval(
            blocks, self._budget, rows, options.kv_reduction, state.summaries, self._summarized, options.kv_lookahead
        )
        return KvSelection(end // PAGE_TOKENS, retrieval=retrieval)

    def advance(self, state: RequestKv, selection: KvSelection, computed: int, chosen: Blocks | None) -> None:
        if selection.kind != "partial" and state.exact == state.computed:
            state.exact = computed
        state.computed = computed
        if selection.retrieval and chosen is not None:
            self._partial = KvSelection(selection.tail, selection.around(chosen))
            self._refreshed_at, self._summarized = computed, selection.retrieval.blocks.stop
        elif self._partial and computed - self._refreshed_at >= self._options.refresh_interval:
            self._partial = None
            if self.rectifies:
                state.computed = state.exact
