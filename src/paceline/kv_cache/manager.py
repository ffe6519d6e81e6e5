"""Decides whether a request's KV lives in memory or in the offload store, and finds all the pages that it needs."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from paceline.backends.interfaces.kv_memory import KvStore
from paceline.backends.segments import PAGE_TOKENS, PageArray, pages_for
from paceline.config import MAX_DRAFT_TOKENS
from paceline.errors import FileError
from paceline.kv_cache.allocator import KvState, PageAllocator

_MAX_TOKENS_PER_STEP = MAX_DRAFT_TOKENS + 1
_SLACK_SLOTS = 4 * PAGE_TOKENS  # While pages are plentiful, a request takes this many at a time.
_MIN_PLENTY = 64  # pages


@dataclass(frozen=True)
class Footprint:
    """The memory that a request's `KvView` needs, beyond the pages of the request's tokens."""

    kept_blocks: int = 0  # the most blocks that a refresh keeps
    buffer_tokens: int = 0  # the tokens that may be added between two refreshes
    has_summaries: bool = False  # whether retrieval keeps a summary of each block's keys
    rewinds: bool = False  # whether a refresh computes again all the tokens whose KV is not exact

    @property
    def spare_slots(self) -> int:
        """The buffer and three drafts: that of the last refresh, the one that overflowed the buffer, and the next."""
        return self.buffer_tokens and self.buffer_tokens + 3 * _MAX_TOKENS_PER_STEP


@dataclass(eq=False)
class RequestKv(KvState):
    """A request's KV on the target. If it is offloaded, `pages` are the store's, and memory has its working pages."""

    footprint: Footprint = Footprint()
    # The working pages. A request that is not offloaded has only summaries.
    summaries: list[int] = field(default_factory=list)
    ring: list[int] = field(default_factory=list)  # holds the blocks from `num_stored` on
    kept: list[int] = field(default_factory=list)  # holds copies of the blocks that the last refresh kept
    staging: list[int] = field(default_factory=list)  # holds two layers of the stored blocks during a refresh
    num_stored: int = 0  # the number of blocks that have been written to the store
    table_leads_with: PageArray | None = None  # the kept or staged blocks that `table` begins with

    @property
    def is_offloaded(self) -> bool:
        return bool(self.ring)

    @property
    def working_pages(self) -> list[list[int]]:
        """In the order of the fields of `_WorkingPageCounts`."""
        return [self.summaries, self.ring, self.kept, self.staging]

    def advance(self, computed: int, pending: int = 0, *, is_partial: bool = False) -> None:
        """Notes that a pass gives KV to the tokens up to `computed`. It is exact only after exact KV."""
        if self.exact == self.computed and not is_partial:
            self.exact = computed
        self.computed, self.pending = computed, pending
        if pending and self.window:
            self.window.is_planned_ahead = False

    def page_in_memory(self, block: int) -> int:
        """The page of the KV cache that holds this block of the request's tokens."""
        return self.ring[block % len(self.ring)] if self.ring else self.pages[block]


class _WorkingPageCounts(NamedTuple):
    summaries: int
    ring: int = 0
    kept: int = 0
    staging: int = 0


@dataclass(frozen=True)
class OffloadPool:
    """The offload store as a second pool of pages, with a prefix cache of its own. A page's layers lie together."""

    store: KvStore
    allocator: PageAllocator
    num_layers: int
    page_bytes: int

    def offset(self, page: int, layer: int) -> int:
        """Where one layer of a page begins in the store, in bytes."""
        return page * self.page_bytes + layer * (self.page_bytes // self.num_layers)

    def read_page(self, page: int) -> memoryview:
        data = memoryview(bytearray(self.page_bytes))
        self.store.read(self.offset(page, 0), data)
        return data

    def write_page(self, page: int, data: memoryview) -> None:
        self.store.grow(self.offset(page + 1, 0))
        self.store.write(self.offset(page, 0), data)

    def claim_space(self, kv: KvState, num_slots: int) -> None:
        """Grows the store to cover the request's pages. If the store is full, the cached prefixes give way."""
        try:
            self.store.grow((max(kv.pages) + 1) * self.page_bytes)
        except FileError:
            self.allocator.resize(kv, kv.computed)
            self.allocator.drop_cache()
            self.trim()
            self.allocator.resize(kv, num_slots)
            self.store.grow((max(kv.pages) + 1) * self.page_bytes)

    def trim(self) -> None:
        """Gives back the space after the last page in use."""
        self.allocator.pool.prefer_low_pages()
        self.store.shrink(self.allocator.pool.used_end * self.page_bytes)


class KvCacheManager:
    """Allocates the target's pages for the scheduler. Only a request that cannot fit in memory alone is offloaded.

    `admit` and `reserve` raise FileError if the offload store has no space for the request.
    """

    def __init__(self, memory: PageAllocator, offload_pool: OffloadPool | None, max_num_batched_tokens: int) -> None:
        self.memory = memory
        self.offload_pool = offload_pool
        self._max_num_batched_tokens = max_num_batched_tokens

    def max_tokens(self, footprint: Footprint) -> int:
        """The most tokens that a request could have KV for, if it ran alone."""

        def longest(capacity: int, *, offloaded: bool) -> int:
            return bisect_right(
                range(1, capacity + 1),
                self.memory.pool.size,
                key=lambda num_tokens: self._memory_pages(footprint, num_tokens, offloaded=offloaded),
            )

        in_store = longest(self.offload_pool.allocator.capacity, offloaded=True) if self.offload_pool else 0
        return max(longest(self.memory.capacity, offloaded=False), in_store)

    def missing_pages(self, kv: RequestKv, num_tokens: int, expected_growth: int = 0) -> int:
        """The pages of memory that the request needs for `num_tokens`, beyond those that it holds.

        `expected_growth` decides whether a request that is not admitted yet would be offloaded.
        """
        offloaded = kv.is_offloaded if kv.pages else self._must_offload(kv.footprint, num_tokens, expected_growth)
        num_held = sum(map(len, kv.working_pages)) + (0 if offloaded else len(kv.pages))
        num_missing = self._memory_pages(kv.footprint, num_tokens, offloaded=offloaded) - num_held
        if self.memory.can_claim_window(kv, num_tokens):
            return num_missing
        return max(num_missing, self.memory.pool.available + 1)  # Only another request's end can make room.

    def admit(self, kv: RequestKv, tokens: Sequence[int], first_uncached: int | None, expected_growth: int) -> bool:
        """Gives a waiting request all its pages, as `PageAllocator.admit` does, or returns False and gives it none."""
        offload_pool = self.offload_pool if self._must_offload(kv.footprint, len(tokens), expected_growth) else None
        counts = self._working_page_counts(kv.footprint, len(tokens), offloaded=offload_pool is not None)
        if offload_pool:
            if sum(counts) > self.memory.pool.available or not offload_pool.allocator.admit(kv, tokens, first_uncached):
                return False
            kv.num_stored = kv.computed // PAGE_TOKENS
        elif not self.memory.admit(kv, tokens, first_uncached, spare_pages=sum(counts)):
            return False
        if not self._take_working_pages(kv, counts, len(tokens)):
            self.release(kv)
            return False
        return True

    def reserve(self, kv: RequestKv, num_tokens: int) -> bool:
        """Finds pages for a running request's `num_tokens`. Returns False if there are too few."""
        if self.missing_pages(kv, num_tokens) > self.memory.pool.available:
            return False
        if not (self._grow(kv, num_tokens) and self.memory.claim_window(kv, num_tokens)):
            return False
        counts = self._working_page_counts(kv.footprint, num_tokens, offloaded=kv.is_offloaded)
        return self._take_working_pages(kv, counts, num_tokens)

    def has_plenty(self, num_requests: int) -> bool:
        """Whether so many requests can hold pages that they do not need yet, and keep no other request waiting."""
        return self.memory.pool.available >= _MIN_PLENTY + num_requests * pages_for(_SLACK_SLOTS)

    def reserve_draft(self, kv: RequestKv, num_tokens: int, num_nodes: int, *, has_slack: bool = False) -> int:
        """Finds slots for as many nodes after `num_tokens` as it can, and returns that number.

        No request is preempted for a draft.
        """
        allocator = self._allocator_of(kv)
        max_slots = allocator.max_slots(kv)
        num_slots = allocator.extend_window(kv, min(num_tokens + num_nodes, max_slots))
        self._grow(kv, min(num_slots + has_slack * _SLACK_SLOTS, max_slots))
        return num_slots - num_tokens

    def settle(self, kv: RequestKv, tokens: Sequence[int], *, keeps_slack: bool) -> None:
        """Adds the pages that have filled to the prefix cache, and returns those that hold no token."""
        num_slots = max(kv.computed, len(tokens)) + kv.pending
        if not keeps_slack and len(kv.pages) > pages_for(num_slots):
            self._allocator_of(kv).resize(kv, num_slots)
        if kv.exact // PAGE_TOKENS > len(kv.digests) and self.memory.prefix_caching:
            self._allocator_of(kv).publish(kv, tokens, kv.num_stored if kv.is_offloaded else None)
        if kv.window:
            self.memory.slide_window(kv, kv.exact if kv.footprint.rewinds else kv.computed)

    def release(self, kv: RequestKv) -> None:
        self._allocator_of(kv).release(kv)
        if self.offload_pool and kv.is_offloaded:
            self.offload_pool.trim()
        for pages in kv.working_pages:
            self.memory.fit(pages, 0)
        kv.num_stored = 0
        kv.table_leads_with = None

    def _grow(self, kv: RequestKv, num_slots: int) -> bool:
        return num_slots <= len(kv.pages) * PAGE_TOKENS or self._allocator_of(kv).resize(kv, num_slots)

    def _allocator_of(self, kv: RequestKv) -> PageAllocator:
        return self.offload_pool.allocator if self.offload_pool and kv.is_offloaded else self.memory

    def _take_working_pages(self, kv: RequestKv, counts: _WorkingPageCounts, num_tokens: int) -> bool:
        for pages, count in zip(kv.working_pages, counts, strict=True):
            self.memory.fit(pages, count)
        if self.offload_pool and kv.is_offloaded:
            try:
                self.offload_pool.claim_space(kv, num_tokens)
            except FileError:
                # The request can wait if other requests hold space, since they will give it back.
                if self.offload_pool.allocator.pool.held > len(kv.pages):
                    return False
                raise
        return True

    def _must_offload(self, footprint: Footprint, num_tokens: int, expected_growth: int) -> bool:
        if not self.offload_pool:
            return False
        in_memory = self._memory_pages(footprint, num_tokens + expected_growth, offloaded=False)
        return in_memory > self.memory.pool.size >= self._memory_pages(footprint, num_tokens, offloaded=True)

    def _memory_pages(self, footprint: Footprint, num_tokens: int, *, offloaded: bool) -> int:
        working = sum(self._working_page_counts(footprint, num_tokens, offloaded=offloaded))
        return working if offloaded else working + pages_for(num_tokens)

    def _working_page_counts(self, footprint: Footprint, num_tokens: int, *, offloaded: bool) -> _WorkingPageCounts:
        num_blocks = pages_for(num_tokens)
        summaries = pages_for(num_blocks) if footprint.has_summaries else 0
        if not (self.offload_pool and offloaded):
            return _WorkingPageCounts(summaries)
        num_unstored = max(self._max_num_batched_tokens, footprint.spare_slots, 3 * _MAX_TOKENS_PER_STEP)
        return _WorkingPageCounts(
            summaries=summaries,
            ring=pages_for(num_unstored + PAGE_TOKENS),
            kept=min(footprint.kept_blocks, num_blocks),
            staging=2 * -(-num_blocks // self.offload_pool.num_layers),
        )
