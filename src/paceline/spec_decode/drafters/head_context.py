"""A draft head's state for one request.

Row t has the target's hidden state for token t, which EAGLE-3 pairs with token t + 1. The target has not yet run a
text's last token, so a text of n tokens has n - 1 rows.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from paceline.backends.handles import SHORTLIST_TILE, Activations
from paceline.backends.segments import PAGE_TOKENS, Ints, PageTable, Segment, ints, pages_for, shared_table
from paceline.kv_cache.allocator import PageAllocator
from paceline.kv_cache.prefix_cache import page_digest
from paceline.spec_decode.drafters.tree_runner import Text
from paceline.spec_decode.protocol import HiddenStateSpan


class HiddenStateRows(NamedTuple):
    """Points to the inputs of some rows of the head, without copying them."""

    matrix: Activations
    rows: Sequence[int]


class HeadContext:
    """Holds the KV of a request's rows, and the inputs of the rows that are not yet computed.

    The target computes no hidden states for the blocks that it finds in its prefix cache. Their KV comes from the
    head's prefix cache, or else is *missing*. No page of a head's KV depends on another, so a missing page is simply
    not attended to.

    Attention also *skips* pages in the middle of a long text, to keep within the length that the head was trained for,
    and within the `context_ratio` of the prompt.
    """

    def __init__(
        self, allocator: PageAllocator, span: HiddenStateSpan, max_model_len: int, context_ratio: float | None
    ) -> None:
        self.inputs: list[HiddenStateRows] = []  # Those of the rows from `_num_computed` on.
        self.num_uncomputed = 0
        # The hidden states that the head has drafted ahead from. A span of them has its KV already.
        self.computed_ahead: Activations | None = None
        self._table = PageTable()
        self._allocator = allocator
        self._tokens = list(span.tokens)
        self._tile_counts = ints([])
        self._num_counted = 0  # the tokens that those count
        self._digests = [span.salt]  # Entry b + 1 is the digest of block b.
        self._pages = allocator.share_all([self._digest(block) for block in range(span.start // PAGE_TOKENS)])
        # The blocks before this one are in the prefix cache or missing, and must never be written.
        self._first_writable_block = pages_for(span.start)
        self._num_missing_pages = self._first_writable_block - len(self._pages)
        self._first_row = self._first_writable_block * PAGE_TOKENS  # The first row that this context computes.
        self._num_computed = self._first_row
        self._num_exact = 0  # Rows from here on come from partial verification, and stay out of the prefix cache.

        self._max_attended_pages = max(2, max_model_len // PAGE_TOKENS)
        self._num_sink_pages = 1  # The first pages, which are never skipped.
        self._min_skipped_pages = 0
        if context_ratio is not None:
            num_prompt_pages = len(self._tokens) // PAGE_TOKENS - self._num_missing_pages
            pages_per_end = math.ceil(context_ratio * num_prompt_pages / 2)
            self._num_sink_pages = min(pages_per_end, self._max_attended_pages // 2)
            self._min_skipped_pages = num_prompt_pages - 2 * pages_per_end

    @property
    def has_all_rows(self) -> bool:
        return self._num_rows == len(self._tokens) - 1

    @property
    def last_token(self) -> int:
        return self._tokens[-1]

    @property
    def num_slots(self) -> int:
        """About how many slots a draft attends to."""
        return min(len(self._pages) - self._min_skipped_pages, self._max_attended_pages) * PAGE_TOKENS

    @property
    def has_unpublished_page(self) -> bool:
        """Whether computing the waiting rows would complete a page for the prefix cache."""
        return min(self._num_rows, self._num_exact) // PAGE_TOKENS > self._first_writable_block

    def tile_counts(self, vocab_size: int) -> Ints:
        """Returns how many of the text's tokens lie in each SHORTLIST_TILE."""
        tiles = ints(self._tokens[self._num_counted :]) // SHORTLIST_TILE
        counts = np.bincount(tiles, minlength=-(-vocab_size // SHORTLIST_TILE))
        self._tile_counts = counts + self._tile_counts if self._num_counted else counts
        self._num_counted = len(self._tokens)
        return self._tile_counts

    def add(self, span: HiddenStateSpan, hidden_states: Activations) -> bool:
        """Queues a span's rows, and reserves their pages. A span that begins among earlier rows replaces them.

        Returns False if there are too few pages. The caller must then release the context.
        """
        is_computed = hidden_states is self.computed_ahead and span.start == self._num_computed
        self.computed_ahead = None
        self._tokens += span.tokens[len(self._tokens) :]
        start = max(span.start, self._first_writable_block * PAGE_TOKENS)
        if start < self._num_computed + self.num_uncomputed:
            self._drop_rows_from(start)
        self._num_exact = span.exact
        if rows := span.rows[start - span.start :]:
            self.inputs.append(HiddenStateRows(hidden_states, rows))
            self.num_uncomputed += len(rows)
        num_pages = pages_for(self._num_computed + self.num_uncomputed) - self._num_missing_pages
        if num_pages > len(self._pages):
            if num_pages - len(self._pages) > self._allocator.pool.available:
                return False
            self._allocator.fit(self._pages, num_pages)
        if is_computed:
            self.mark_computed(self.num_uncomputed)
        return True

    def truncate(self, num_tokens: int, copy_slots: Callable[[Sequence[int], Sequence[int]], None]) -> bool:
        """Drops the tokens from `num_tokens` on, and every row that depends on them.

        Returns False if the cut falls before this context's first row, or needs a page when none is free. The caller
        must then release the context.
        """
        if num_tokens >= len(self._tokens):
            return True
        num_rows = min(self._num_rows, num_tokens - 1)
        if num_rows < self._first_row:
            return False
        del self._tokens[num_tokens:]
        self.computed_ahead = None
        self._num_counted = 0
        del self._digests[num_rows // PAGE_TOKENS + 1 :]
        self._drop_rows_from(num_rows)
        self._allocator.fit(self._pages, pages_for(num_rows) - self._num_missing_pages)
        block, offset = divmod(num_rows, PAGE_TOKENS)
        if offset and block < self._first_writable_block:
            # The last page is in the prefix cache, and its inputs are gone. The rows that stay move to a new page.
            if not self._allocator.pool.available:
                return False
            published = self._pages.pop()
            self._allocator.fit(self._pages, len(self._pages) + 1)
            copy_slots(_first_slots(published, offset), _first_slots(self._pages[-1], offset))
            self._allocator.fit([published], 0)
        self._first_writable_block = min(self._first_writable_block, block)
        return True

    def text(self, num_tree_slots: int, max_new_pages: int) -> Text:
        """Reserves slots for a tree as far as it can, which stay for later rounds. Only computed pages are skipped."""
        start, pages = self._num_computed, self._pages
        end = start + self.num_uncomputed
        num_slots = end - self._num_missing_pages * PAGE_TOKENS
        num_tree_slots = min(num_tree_slots, (len(pages) + max_new_pages) * PAGE_TOKENS - num_slots)
        if num_slots + num_tree_slots > len(pages) * PAGE_TOKENS:
            self._allocator.fit(pages, pages_for(num_slots + num_tree_slots))
        num_skippable = start // PAGE_TOKENS - self._num_missing_pages - self._num_sink_pages
        num_skipped = min(max(self._min_skipped_pages, pages_for(num_slots) - self._max_attended_pages), num_skippable)
        if num_skipped > 0:
            pages = pages[: self._num_sink_pages] + pages[self._num_sink_pages + num_skipped :]
            num_slots -= num_skipped * PAGE_TOKENS
        return Text(self._tokens[start + 1 :], end, num_slots, self._table.follow(pages), num_tree_slots)

    def prefill_segment(self, num_rows: int) -> Segment:
        """Returns the next uncomputed rows. Their KV does not depend on attention, so all earlier pages are skipped."""
        start, end = self._num_computed, self._num_computed + num_rows
        table = shared_table(self._pages[start // PAGE_TOKENS - self._num_missing_pages :])
        seq_len = start % PAGE_TOKENS + num_rows
        return Segment(self._tokens[start + 1 : end + 1], range(start, end), seq_len, table, logit_rows=0)

    def first_inputs(self, num_rows: int) -> list[HiddenStateRows]:
        return _sliced(self.inputs, 0, num_rows)

    def mark_computed(self, num_rows: int) -> None:
        """Call after a pass over the next uncomputed rows. Offers the full, exact pages to the prefix cache."""
        self.inputs = _sliced(self.inputs, num_rows, self.num_uncomputed) if num_rows < self.num_uncomputed else []
        self._num_computed += num_rows
        self.num_uncomputed -= num_rows
        while (block := self._first_writable_block) < min(self._num_computed, self._num_exact) // PAGE_TOKENS:
            self._allocator.offer(self._digest(block), self._pages[block - self._num_missing_pages])
            self._first_writable_block += 1

    def release(self) -> None:
        self._allocator.fit(self._pages, 0)

    @property
    def _num_rows(self) -> int:
        return self._num_computed + self.num_uncomputed

    def _drop_rows_from(self, row: int) -> None:
        self._num_computed = min(self._num_computed, row)
        self.num_uncomputed = row - self._num_computed
        self.inputs = self.first_inputs(self.num_uncomputed)

    def _digest(self, block: int) -> bytes:
        """Returns a block's prefix-cache key. It covers the next block's first token, which the last row uses."""
        while (start := (len(self._digests) - 1) * PAGE_TOKENS) <= block * PAGE_TOKENS:
            self._digests.append(page_digest(self._digests[-1], self._tokens[start : start + PAGE_TOKENS + 1]))
        return self._digests[block + 1]


def _sliced(parts: Sequence[HiddenStateRows], start: int, stop: int) -> list[HiddenStateRows]:
    """Slices the parts as if they were one sequence of rows."""
    result = []
    for matrix, rows in parts:
        if kept := rows[max(start, 0) : max(stop, 0)]:
            result.append(HiddenStateRows(matrix, kept))
        start, stop = start - len(rows), stop - len(rows)
    return result


def _first_slots(page: int, num_slots: int) -> range:
    return range(page * PAGE_TOKENS, page * PAGE_TOKENS + num_slots)
