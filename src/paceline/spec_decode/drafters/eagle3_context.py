"""An EAGLE-3 head's state for one request.

Row t pairs the target's hidden state for token t with token t + 1. So a text of n tokens has n - 1 rows.
"""

import math
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from paceline.backends.protocol import Activations
from paceline.backends.segments import PAGE_TOKENS, Segment, pages_for, shared_table
from paceline.kv_cache.allocator import PageAllocator
from paceline.kv_cache.prefix_cache import page_digest
from paceline.spec_decode.draft_tree import DraftTree
from paceline.spec_decode.protocol import HiddenStateSpan


class HiddenStateRef(NamedTuple):
    """Points to the input of one row of the EAGLE-3 head, without copying it."""

    matrix: Activations
    row: int


class Eagle3Context:
    """Holds the KV of a request's rows, the inputs of the rows that are not yet computed, and this round's draft tree.

    The target computes no hidden states for the blocks that it finds in its prefix cache. Their KV comes from the
    EAGLE-3 head's prefix cache, or else is *missing*. The EAGLE-3 head has one layer, so no page of its KV depends on
    another, and a missing page is simply not attended to.

    Attention also *skips* pages in the middle of a long text, to keep within the length that the EAGLE-3 head was
    trained for, and within the `context_ratio` of the prompt.
    """

    def __init__(
        self, allocator: PageAllocator, span: HiddenStateSpan, max_model_len: int, context_ratio: float | None
    ) -> None:
        self.draft_tree = DraftTree(span.request_id, max_slots=sys.maxsize, needs_parent_output=True)
        self.outputs: dict[int, HiddenStateRef] = {}  # Each expanded node's output, which is its children's input.
        self._allocator = allocator
        self._tokens = list(span.tokens)
        self._digests = [b""]  # Entry b + 1 is the digest of block b.
        hits = (allocator.share(self._digest(block)) for block in range(span.start // PAGE_TOKENS))
        self._pages = [page for page in hits if page is not None]
        # The blocks before this one are in the prefix cache or missing, and must never be written.
        self._first_writable_block = pages_for(span.start)
        self._num_missing_pages = self._first_writable_block - len(self._pages)
        self._first_row = self._first_writable_block * PAGE_TOKENS  # The first row that this context computes.
        self._num_computed = self._first_row
        self._num_exact = 0  # Rows from here on come from partial verification, and stay out of the prefix cache.
        self._uncomputed: list[HiddenStateRef] = []  # The inputs of the rows from `_num_computed` on.

        self._max_attended_pages = max(2, max_model_len // PAGE_TOKENS)
        self._num_sink_pages = 1  # The first pages, which are never skipped.
        self._min_skipped_pages = 0
        if context_ratio is not None:
            num_prompt_pages = len(self._tokens) // PAGE_TOKENS - self._num_missing_pages
            pages_per_end = math.ceil(context_ratio * num_prompt_pages / 2)
            self._num_sink_pages = min(pages_per_end, self._max_attended_pages // 2)
            self._min_skipped_pages = num_prompt_pages - 2 * pages_per_end
        self._skipped = range(0)  # Indices into `_pages`.

    @property
    def can_draft(self) -> bool:
        """Whether every row of the text has arrived, and the last one has given its logits or still can."""
        return self._num_rows == len(self._tokens) - 1 and (bool(self._uncomputed) or self.draft_tree.is_root_expanded)

    @property
    def has_unpublished_page(self) -> bool:
        """Whether computing the waiting rows would complete a page for the prefix cache."""
        return min(self._num_rows, self._num_exact) // PAGE_TOKENS > self._first_writable_block

    def add(self, span: HiddenStateSpan, inputs: Sequence[HiddenStateRef]) -> None:
        """Queues a span's rows and starts a new draft tree. A span that begins among earlier rows replaces them."""
        self._tokens += span.tokens[len(self._tokens) :]
        start = max(span.start, self._first_writable_block * PAGE_TOKENS)
        self._num_computed = min(self._num_computed, start)
        self._num_exact = span.exact
        self._uncomputed[start - self._num_computed :] = inputs[start - span.start :]
        self.outputs = {}
        self._reset_tree()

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
        del self._digests[num_rows // PAGE_TOKENS + 1 :]
        self._num_computed = min(self._num_computed, num_rows)
        del self._uncomputed[num_rows - self._num_computed :]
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
        self.outputs = {}
        self._reset_tree()
        return True

    def reserve(self, num_nodes: int = 0) -> bool:
        """Allocates pages for the text, the expanded nodes and `num_nodes` more. Returns False if there are too few."""
        num_pages = pages_for(self._num_rows + self.draft_tree.num_expanded + num_nodes) - self._num_missing_pages
        if num_pages - len(self._pages) > self._allocator.pool.available:
            return False
        self._allocator.fit(self._pages, num_pages)
        return True

    def prefill_segment(self, num_rows: int) -> Segment:
        """Returns the next uncomputed rows. Their KV does not depend on attention, so all earlier pages are skipped."""
        earlier_pages = range(self._num_computed // PAGE_TOKENS - self._num_missing_pages)
        return self._text_segment(num_rows, earlier_pages, logit_rows=0)

    def prefill_inputs(self, num_rows: int) -> list[HiddenStateRef]:
        return self._uncomputed[:num_rows]

    def finish_prefill(self, num_rows: int) -> None:
        """Call after the forward pass over a segment from `prefill_segment`."""
        self._mark_computed(num_rows)
        self._reset_tree()

    def expansion_segment(self, nodes: Sequence[int]) -> Segment:
        """Returns the rows that expand `nodes`, which are either the root alone or nodes with expanded parents."""
        if self._uncomputed:
            return self._text_segment(len(self._uncomputed), self._skipped, logit_rows=1)
        tree = self.draft_tree.token_tree
        parents = self.draft_tree.slot_parents(nodes)
        return Segment(
            token_ids=[tree.nodes[node].token for node in nodes],
            positions=[self._num_rows - 1 + len(tree.path_tokens(node)) for node in nodes],
            seq_len=self._num_attended(self._num_rows + len(parents), self._skipped),
            pages=shared_table(self._attended_pages(self._skipped)),
            parents=parents,
            logit_rows=len(nodes),
        )

    def expansion_inputs(self, nodes: Sequence[int]) -> list[HiddenStateRef]:
        """Returns the input of each row of `expansion_segment`."""
        return self._uncomputed or [self.outputs[self.draft_tree.token_tree.nodes[node].parent] for node in nodes]

    def finish_expansion(self) -> None:
        self._mark_computed(len(self._uncomputed))

    def release(self) -> None:
        self._allocator.fit(self._pages, 0)

    @property
    def _num_rows(self) -> int:
        return self._num_computed + len(self._uncomputed)

    def _mark_computed(self, num_rows: int) -> None:
        """Counts the next rows as computed, and offers the full, exact pages to the prefix cache."""
        self._num_computed += num_rows
        self._uncomputed = self._uncomputed[num_rows:]
        while (block := self._first_writable_block) < min(self._num_computed, self._num_exact) // PAGE_TOKENS:
            self._allocator.offer(self._digest(block), self._pages[block - self._num_missing_pages])
            self._first_writable_block += 1

    def _reset_tree(self) -> None:
        """Empties the draft tree, and chooses the pages that the next draft skips. Only computed pages are skipped."""
        num_pages = pages_for(self._num_rows) - self._num_missing_pages
        num_computed_pages = self._num_computed // PAGE_TOKENS - self._num_missing_pages
        num_skipped = max(self._min_skipped_pages, num_pages - self._max_attended_pages)
        self._skipped = range(self._num_sink_pages, min(self._num_sink_pages + num_skipped, num_computed_pages))
        self.draft_tree.reset(self._num_attended(self._num_rows, self._skipped), len(self._uncomputed))

    def _text_segment(self, num_rows: int, skipped: range, logit_rows: int) -> Segment:
        start = self._num_computed
        end = start + num_rows
        return Segment(
            token_ids=self._tokens[start + 1 : end + 1],
            positions=range(start, end),
            seq_len=self._num_attended(end, skipped),
            pages=shared_table(self._attended_pages(skipped)),
            logit_rows=logit_rows,
        )

    def _num_attended(self, num_slots: int, skipped: range) -> int:
        return num_slots - (self._num_missing_pages + len(skipped)) * PAGE_TOKENS

    def _attended_pages(self, skipped: range) -> list[int]:
        return self._pages[: skipped.start] + self._pages[skipped.start + len(skipped) :]

    def _digest(self, block: int) -> bytes:
        """Returns a block's prefix-cache key. It covers the next block's first token, which the last row uses."""
        while (start := (len(self._digests) - 1) * PAGE_TOKENS) <= block * PAGE_TOKENS:
            self._digests.append(page_digest(self._digests[-1], self._tokens[start : start + PAGE_TOKENS + 1]))
        return self._digests[block + 1]


def _first_slots(page: int, num_slots: int) -> range:
    return range(page * PAGE_TOKENS, page * PAGE_TOKENS + num_slots)
