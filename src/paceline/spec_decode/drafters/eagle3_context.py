"""One request as an EAGLE-3 head holds it: the KV of the target's features, and this round's guesses."""

import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

from paceline.backends.protocol import PAGE_TOKENS, Activations, Segment, pages_for, shared_table
from paceline.kv_cache.allocator import PageAllocator
from paceline.kv_cache.prefix_cache import page_digest
from paceline.spec_decode.draft_tree import DraftTree
from paceline.spec_decode.protocol import HiddenStateSpan
from paceline.spec_decode.tree import ROOT


class State(NamedTuple):
    """One row of the head's input."""

    matrix: Activations
    row: int


class Eagle3Context:
    """What the target found in its prefix cache has no features, so it comes from the head's own cache or not at all.

    The head has one layer, so a page of its KV depends on no other. One that is missing is simply not attended to.
    """

    def __init__(self, allocator: PageAllocator, span: HiddenStateSpan, window: int, ratio: float | None) -> None:
        self.draft_tree = DraftTree(span.request_id, window=sys.maxsize, is_stepwise=True)
        self.outputs: dict[int, State] = {}  # of expanded nodes, for their children
        self._allocator = allocator
        self._tokens = list(span.tokens)
        self._digests = [b""]
        found = (allocator.share(self._digest(block)) for block in range(span.start // PAGE_TOKENS))
        self._pages = [page for page in found if page is not None]
        self._offered = pages_for(span.start)  # blocks before this one are never written again
        self._missing = self._offered - len(self._pages)
        self._read = self._offered * PAGE_TOKENS
        self._exact = 0
        self._uncomputed: list[State] = []
        self._window_pages = max(2, window // PAGE_TOKENS)
        prompt_pages = len(self._tokens) // PAGE_TOKENS - self._missing
        self._first_pages = 1 if ratio is None else min(math.ceil(ratio * prompt_pages / 2), self._window_pages // 2)
        self._cut_pages = 0 if ratio is None else prompt_pages - 2 * math.ceil(ratio * prompt_pages / 2)
        self._unseen = range(0)

    @property
    def is_current(self) -> bool:
        """It has the feature of every token but the last."""
        return self._end == len(self._tokens) - 1 and (bool(self._uncomputed) or ROOT in self.draft_tree.slots)

    @property
    def fills_a_page(self) -> bool:
        return min(self._end, self._exact) // PAGE_TOKENS > self._offered

    def add(self, span: HiddenStateSpan, states: Sequence[State]) -> None:
        """A span that begins among earlier ones replaces them."""
        self._tokens += span.tokens[len(self._tokens) :]
        start = max(span.start, self._offered * PAGE_TOKENS)
        self._read, self._exact = min(self._read, start), span.exact
        self._uncomputed[start - self._read :] = states[start - span.start :]
        self.outputs = {}
        self._begin_round()

    def reserve(self, nodes: int = 0) -> bool:
        """Finds pages for the text, the expanded guesses and `nodes` more. False if there are none."""
        count = pages_for(self._end + self.draft_tree.expanded_nodes + nodes) - self._missing
        if has_room := count - len(self._pages) <= self._allocator.pool.available:
            self._allocator.fit(self._pages, count)
        return has_room

    def read(self, rows: int) -> tuple[Segment, list[State]]:
        """Rows that only leave their KV, and so need to see nothing."""
        earlier_pages = range(self._read // PAGE_TOKENS - self._missing)
        return self._text_segment(rows, earlier_pages, logit_rows=0), self._uncomputed[:rows]

    def inputs(self, nodes: Sequence[int]) -> list[State]:
        """For the rows that `feed` gives."""
        return self._uncomputed or [self.outputs[self.draft_tree.tree.nodes[node].parent] for node in nodes]

    def feed(self, nodes: Sequence[int]) -> Segment:
        """The rows that expand the root alone, or nodes whose parents are expanded."""
        if self._uncomputed:
            return self._text_segment(len(self._uncomputed), self._unseen, logit_rows=1)
        tree, parents = self.draft_tree.tree, self.draft_tree.slot_parents(nodes)
        return self._segment(
            [tree.nodes[node].token for node in nodes],
            [self._end - 1 + len(tree.path_tokens(node)) for node in nodes],
            self._end + len(parents),
            self._unseen,
            parents,
            len(nodes),
        )

    def mark_read(self, rows: int | None = None) -> None:
        """Call after a pass, with the rows that `read` gave for it."""
        taken = len(self._uncomputed[:rows])
        self._read, self._uncomputed = self._read + taken, self._uncomputed[taken:]
        if rows is not None:
            self._begin_round()
        while self._offered < min(self._read, self._exact) // PAGE_TOKENS:
            self._allocator.offer(self._digest(self._offered), self._pages[self._offered - self._missing])
            self._offered += 1

    def release(self) -> None:
        self._allocator.fit(self._pages, 0)

    @property
    def _end(self) -> int:
        return self._read + len(self._uncomputed)

    def _begin_round(self) -> None:
        """The head sees the first pages and the latest, within the length that it was trained for."""
        cut = max(self._cut_pages, pages_for(self._end) - self._missing - self._window_pages)
        self._unseen = range(self._first_pages, min(self._first_pages + cut, self._read // PAGE_TOKENS - self._missing))
        self.draft_tree.restart(self._end - (self._missing + len(self._unseen)) * PAGE_TOKENS, len(self._uncomputed))

    def _text_segment(self, rows: int, unseen: range, logit_rows: int) -> Segment:
        start, end = self._read, self._read + rows
        return self._segment(self._tokens[start + 1 : end + 1], range(start, end), end, unseen, (), logit_rows)

    def _segment(
        self, tokens: list[int], positions: Sequence[int], end: int, unseen: range, parents: Sequence[int], logits: int
    ) -> Segment:
        table = shared_table(self._pages[: unseen.start] + self._pages[unseen.start + len(unseen) :])
        return Segment(tokens, positions, end - (self._missing + len(unseen)) * PAGE_TOKENS, table, parents, logits)

    def _digest(self, block: int) -> bytes:
        """A page depends on the first token of the next too."""
        while (start := (len(self._digests) - 1) * PAGE_TOKENS) <= block * PAGE_TOKENS:
            self._digests.append(page_digest(self._digests[-1], self._tokens[start : start + PAGE_TOKENS + 1]))
        return self._digests[block + 1]
