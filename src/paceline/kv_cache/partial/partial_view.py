"""The partial view: between refreshes, rows attend to a sink, retrieved blocks, a window and a buffer."""

from collections.abc import Sequence

from paceline.backends.segments import PAGE_TOKENS, Retrieval, pages_for
from paceline.config import EngineOptions
from paceline.kv_cache.manager import Footprint, RequestKv
from paceline.kv_cache.partial.drift import DriftTracker, PartialMetrics
from paceline.kv_cache.partial.protocol import Blocks, KvSelection

# A refresh scores the blocks with the queries of the draft and of up to this many rows before it. Those rows are
# always computed, and always in one pass, so the retrieved blocks depend on neither the prefix cache nor the batch.
_SCORING_ROWS = 32


class PartialView:
    """The `KvView` of a request under partial verification.

    Steps are full while the context fits the budget. Then a refresh retrieves blocks, and partial steps use them
    until the buffer of new tokens reaches `refresh_interval`. Under `rectify` the next refresh computes the buffer
    again with full attention, which makes its KV exact and measures drift.
    """

    is_trivial = False
    holds_tokens = False

    def __init__(self, options: EngineOptions) -> None:
        self._options = options
        self._rectifies = options.refresh == "rectify"
        self._sink_blocks = pages_for(options.kv_sink)
        self._budget_blocks = pages_for(options.kv_budget)
        self._interval = options.buffer_tokens
        self._drift = DriftTracker()
        self.footprint = Footprint(
            kept_blocks=self._sink_blocks + self._budget_blocks + pages_for(options.kv_window),
            buffer_tokens=options.buffer_tokens,
            has_summaries=options.kv_score == "summary",
            rewinds=self._rectifies,
        )
        self.restart()

    @property
    def metrics(self) -> PartialMetrics:
        return self._drift.metrics

    def restart(self) -> None:
        self._partial: KvSelection | None = None  # the selection of the partial steps, until a refresh is due
        self._refreshed_at = 0
        self._num_summarized = 0

    def first_uncached(self, num_tokens: int) -> int:
        first_scoring_row = max(num_tokens - _SCORING_ROWS, 0)
        return min(first_scoring_row, self._drift.first_unchecked(default=num_tokens))

    def chunk_end(self, kv: RequestKv, num_tokens: int, max_rows: int) -> int:
        """Never splits the scoring rows of a refresh, even if that takes the step past `max_rows`."""
        end = min(kv.computed + max_rows, num_tokens)
        first_scoring_row = num_tokens - _SCORING_ROWS
        if first_scoring_row < end < num_tokens and self._exceeds_budget(num_tokens):
            return first_scoring_row if kv.computed < first_scoring_row else num_tokens
        return end

    def select(self, kv: RequestKv, end: int, num_tokens: int) -> KvSelection:
        if self._partial:
            return self._partial
        rechecks = self._drift.unchecked_before(end)
        if end < num_tokens or not self._exceeds_budget(end):
            return KvSelection(rechecks=rechecks)
        retrieval = Retrieval(
            blocks=self._candidate_blocks(end),
            count=self._budget_blocks,
            chain_rows=min(end - kv.computed, _SCORING_ROWS),
            reduction=self._options.kv_reduction,
            summary_pages=kv.summaries,
            summarized=self._num_summarized,
            lookahead=self._options.kv_lookahead,
        )
        return KvSelection(
            tail=end // PAGE_TOKENS,
            retrieval=retrieval,
            rechecks=rechecks,
            num_refresh_only_slots=end - self.footprint.kept_blocks * PAGE_TOKENS,
        )

    def record_samples(
        self, selection: KvSelection, tokens: Sequence[int], rechecked: Sequence[int], masks: Sequence[bytes]
    ) -> None:
        self._drift.check(selection.rechecks, rechecked, tokens)
        self._count_step(selection)
        if selection.kind == "partial" and self._rectifies:
            self._drift.remember(len(tokens) - len(masks) - 1, masks)

    def advance(self, kv: RequestKv, selection: KvSelection, computed: int, retrieved: Blocks | None) -> None:
        if selection.kind != "partial" and kv.exact == kv.computed:
            kv.exact = computed
        kv.computed = computed
        if selection.retrieval and retrieved is not None:
            self._partial = KvSelection(tail=selection.tail, kept=selection.blocks_to_keep(retrieved))
            self._refreshed_at = computed
            self._num_summarized = selection.retrieval.blocks.stop
        elif self._partial and computed - self._refreshed_at >= self._interval:
            self.end_partial_steps(kv)

    def end_partial_steps(self, kv: RequestKv) -> None:
        self._partial = None
        if self._rectifies:
            kv.computed = kv.exact

    def _count_step(self, selection: KvSelection) -> None:
        kind = selection.kind
        self._drift.metrics += PartialMetrics(num_partial_steps=kind == "partial", num_refreshes=kind == "refresh")

    def _candidate_blocks(self, num_tokens: int) -> range:
        """The blocks between the sink and the window."""
        return range(self._sink_blocks, (num_tokens - self._options.kv_window) // PAGE_TOKENS)

    def _exceeds_budget(self, num_tokens: int) -> bool:
        return len(self._candidate_blocks(num_tokens)) > self._budget_blocks
