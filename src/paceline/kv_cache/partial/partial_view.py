"""The partial view: between refreshes, rows attend to a sink, retrieved blocks, the recent tokens and a buffer."""

from paceline.backends.segments import PAGE_TOKENS, Retrieval, pages_for
from paceline.config import MAX_DRAFT_TOKENS, EngineOptions
from paceline.kv_cache.manager import Footprint, RequestKv
from paceline.kv_cache.partial.drift import DriftTracker, PartialMetrics
from paceline.kv_cache.partial.protocol import ChooseInterval, KvSelection, Sampled, ViewQuestion

# A refresh scores the blocks with the queries of the draft and of up to this many rows before it. Those rows are
# always computed, and always in one pass, so the retrieved blocks depend on neither the prefix cache nor the batch.
_SCORING_ROWS = 32
_TOKENS_BETWEEN_QUESTIONS = MAX_DRAFT_TOKENS + 16  # while steps are full. The scheduler counts a draft's slots too.
_SLOTS_PER_QUESTION = 256  # A question stays the same for so long, so that its answer can be kept.


class PartialView:
    """The `KvView` of a request under partial verification.

    Steps are full while the context fits the budget. Then a refresh retrieves blocks, and partial steps use them
    until the buffer of new tokens reaches `refresh_interval`. Under `rectify` the next refresh computes the buffer
    again with full attention, which makes its KV exact and measures drift.
    """

    _holds_tokens = False

    def __init__(self, options: EngineOptions, choose_interval: ChooseInterval | None = None) -> None:
        """Without `choose_interval`, every refresh is followed by partial steps."""
        self._options = options
        self._choose_interval = choose_interval
        self._recent_tokens = options.kv_window
        self._rectifies = options.refresh == "rectify"
        self._sink_blocks = pages_for(options.kv_sink)
        self._budget_blocks = pages_for(options.kv_budget)
        self._interval = options.buffer_tokens
        self._drift = DriftTracker()
        self.footprint = Footprint(
            kept_blocks=self._sink_blocks + self._budget_blocks + pages_for(self._recent_tokens),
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
        self._declined: tuple[ViewQuestion, int] | None = None  # if steps are full by choice, with the text's length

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

    def steady_until(self) -> int:
        if self._partial:
            return self._refreshed_at + self._interval
        if self._declined and self._choose_interval and not self._choose_interval(self._declined[0]):
            return self._declined[1] + _TOKENS_BETWEEN_QUESTIONS
        return (self._sink_blocks + self._budget_blocks + 1) * PAGE_TOKENS + self._recent_tokens - 1

    def select(self, kv: RequestKv, end: int, num_tokens: int) -> KvSelection | None:
        if self._partial:
            return self._partial
        rechecks = self._drift.unchecked_before(end)
        if end < num_tokens or not self._exceeds_budget(end) or self._declines(kv, end):
            return KvSelection(rechecks=rechecks) if rechecks else None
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

    def advance(self, kv: RequestKv, selection: KvSelection, sampled: Sampled) -> int:
        self._drift.check(selection.rechecks, sampled.rechecked, sampled.tokens)
        if selection.kind == "partial" and self._rectifies:
            self._drift.remember(len(sampled.tokens) - len(sampled.masks) - 1, sampled.masks)
        self._move_on(kv, selection, sampled)
        return 0

    def interrupt(self, kv: RequestKv) -> int:
        return 0

    def _declines(self, kv: RequestKv, end: int) -> bool:
        """Asks whether to refresh. While tokens are pending, the answer that `steady_until` got stands."""
        if not self._choose_interval:
            return False
        num_slots, num_kept = end - end % -_SLOTS_PER_QUESTION, self.footprint.kept_blocks * PAGE_TOKENS
        interval = 0 if self._holds_tokens else self._options.buffer_tokens
        question = ViewQuestion(num_slots, num_kept, kv.is_offloaded, self.metrics, interval)
        self._interval = 0 if kv.pending else self._choose_interval(question)
        self._declined = None if self._interval else (question, end)
        return not self._interval

    def _move_on(self, kv: RequestKv, selection: KvSelection, sampled: Sampled) -> None:
        """Begins the partial steps after a refresh, and ends them once the buffer is full."""
        kind = selection.kind
        self._drift.metrics += PartialMetrics(num_partial_steps=kind == "partial", num_refreshes=kind == "refresh")
        if selection.retrieval and sampled.retrieved is not None:
            kept = selection.blocks_to_keep(sampled.retrieved)
            self._partial = KvSelection(tail=selection.tail, kept=kept, holds_tokens=self._holds_tokens)
            self._refreshed_at = kv.computed
            self._num_summarized = selection.retrieval.blocks.stop
        elif self._partial and kv.computed - self._refreshed_at >= self._interval:
            self._end_partial_steps(kv)

    def _end_partial_steps(self, kv: RequestKv) -> None:
        self._partial = None
        if self._rectifies:
            kv.computed = kv.exact

    def _candidate_blocks(self, num_tokens: int) -> range:
        """The blocks between the sink and the recent tokens."""
        return range(self._sink_blocks, (num_tokens - self._recent_tokens) // PAGE_TOKENS)

    def _exceeds_budget(self, num_tokens: int) -> bool:
        return len(self._candidate_blocks(num_tokens)) > self._budget_blocks
