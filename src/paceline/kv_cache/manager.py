"""Where a request's KV lives, in the cache or in the offload store, and the pages that it needs beside its tokens'."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field

from paceline.backends.protocol import PAGE_TOKENS, KvStore, pages_for
from paceline.config import MAX_DRAFT_TOKENS
from paceline.errors import FileError
from paceline.kv_cache.allocator import KvState, PageAllocator

_STEP_TOKENS = MAX_DRAFT_TOKENS + 1


@dataclass(frozen=True)
class Footprint:
    """What a request's view asks of memory."""

    kept_blocks: int = 0  # the most that it keeps of the earlier text
    buffer_tokens: int = 0  # between refreshes
    has_summaries: bool = False


@dataclass(eq=False)
class RequestKv(KvState):
    """If it is offloaded, `pages` are the store's, and the lists below are all that it has in memory."""

    footprint: Footprint = Footprint()
    summaries: list[int] = field(default_factory=list)
    ring: list[int] = field(default_factory=list)  # the blocks from `stored` on
    view: list[int] = field(default_factory=list)  # copies of the kept blocks
    staging: list[int] = field(default_factory=list)  # room for two layers of the stored blocks
    stored: int = 0  # blocks that are in the store
    failure: str | None = None  # of the store, in the middle of a step

    @property
    def is_offloaded(self) -> bool:
        return bool(self.ring)

    @property
    def extras(self) -> list[list[int]]:
        return [self.summaries, self.ring, self.view, self.staging]

    def page_in_memory(self, block: int) -> int:
        return self.ring[block % len(self.ring)] if self.ring else self.pages[block]


@dataclass(frozen=True)
class OffloadPool:
    """The store as a second pool, with a prefix cache of its own. A page's layers lie together."""

    store: KvStore
    allocator: PageAllocator
    layers: int
    page_bytes: int

    def offset(self, page: int, layer: int) -> int:
        return page * self.page_bytes + layer * (self.page_bytes // self.layers)

    def back(self, state: KvState, slots: int) -> None:
        """Finds space for the state's pages, at the cost of the cached prefixes if need be."""
        try:
            self.store.grow((max(state.pages) + 1) * self.page_bytes)
        except FileError:
            self.allocator.resize(state, state.computed)
            self.allocator.drop_cache()
            self.trim()
            self.allocator.resize(state, slots)
            self.store.grow((max(state.pages) + 1) * self.page_bytes)

    def trim(self) -> None:
        self.store.shrink(self.allocator.pool.tidy() * self.page_bytes)


class KvCacheManager:
    """Only a request that does not fit in memory is offloaded. `admit` and `reserve` raise FileError if it fails."""

    def __init__(self, memory: PageAllocator, offload_pool: OffloadPool | None, max_num_batched_tokens: int) -> None:
        self.memory = memory
        self.offloads = offload_pool is not None
        self._offload_pool = offload_pool
        self._max_num_batched_tokens = max_num_batched_tokens

    def allocator_of(self, state: RequestKv) -> PageAllocator:
        return self._offload_pool.allocator if self._offload_pool and state.is_offloaded else self.memory

    def most_tokens(self, footprint: Footprint) -> int:
        """That one request could have, were it alone."""

        def most(capacity: int, *, offloaded: bool) -> int:
            lengths, size = range(1, capacity + 1), self.memory.pool.size
            return bisect_right(lengths, size, key=lambda tokens: self._needs(footprint, tokens, offloaded))

        in_store = most(self._offload_pool.allocator.capacity, offloaded=True) if self._offload_pool else 0
        return max(most(self.memory.capacity, offloaded=False), in_store)

    def missing_pages(self, state: RequestKv, tokens: int, more_tokens: int = 0) -> int:
        """Of memory, for the state to have `tokens`, if it is expected to reach `more_tokens` beyond them."""
        offloaded = state.is_offloaded if state.pages else self._must_offload(state.footprint, tokens, more_tokens)
        held = sum(map(len, state.extras)) + (0 if offloaded else len(state.pages))
        return self._needs(state.footprint, tokens, offloaded) - held

    def admit(self, state: RequestKv, tokens: Sequence[int], first_needed: int | None, more_tokens: int) -> bool:
        """As `PageAllocator.admit`."""
        offload_pool = self._offload_pool if self._must_offload(state.footprint, len(tokens), more_tokens) else None
        extras = self._extras(state.footprint, len(tokens), bool(offload_pool))
        if offload_pool:
            if sum(extras) > self.memory.pool.available or not offload_pool.allocator.admit(
                state, tokens, first_needed
            ):
                return False
            state.stored = state.computed // PAGE_TOKENS
        elif not self.memory.admit(state, tokens, first_needed, spare_pages=sum(extras)):
            return False
        if not (taken := self._take(state, extras, len(tokens))):
            self.release(state)
        return taken

    def reserve(self, state: RequestKv, tokens: int) -> bool:
        """Makes room for an admitted request's `tokens`, if there is any."""
        if self.missing_pages(state, tokens) > self.memory.pool.available:
            return False
        if not self.allocator_of(state).resize(state, tokens):
            return False
        return self._take(state, self._extras(state.footprint, tokens, state.is_offloaded), tokens)

    def publish(self, state: RequestKv, tokens: Sequence[int]) -> None:
        self.allocator_of(state).publish(state, tokens, state.stored if state.is_offloaded else None)

    def release(self, state: RequestKv) -> None:
        self.allocator_of(state).release(state)
        if self._offload_pool and state.is_offloaded:
            self._offload_pool.trim()
        for pages in state.extras:
            self.memory.fit(pages, 0)
        state.stored = 0

    def _take(self, state: RequestKv, extras: Sequence[int], tokens: int) -> bool:
        for pages, count in zip(state.extras, extras, strict=True):
            self.memory.fit(pages, count)
        if self._offload_pool and state.is_offloaded:
            try:
                self._offload_pool.back(state, tokens)
            except FileError:
                if self._offload_pool.allocator.pool.held > len(state.pages):  # the others will give their space back
                    return False
                raise
        return True

    def _must_offload(self, footprint: Footprint, tokens: int, more_tokens: int) -> bool:
        if not self._offload_pool:
            return False
        size = self.memory.pool.size
        return self._needs(footprint, tokens + more_tokens, False) > size >= self._needs(footprint, tokens, True)

    def _needs(self, footprint: Footprint, tokens: int, offloaded: bool) -> int:
        return sum(self._extras(footprint, tokens, offloaded)) + (0 if offloaded else pages_for(tokens))

    def _extras(self, footprint: Footprint, tokens: int, offloaded: bool) -> list[int]:
        """In the order of `RequestKv.extras`."""
        blocks = pages_for(tokens)
        summaries = pages_for(blocks) if footprint.has_summaries else 0
        if not (self._offload_pool and offloaded):
            return [summaries, 0, 0, 0]
        # Beside a buffer lie three drafts: the last refresh's, that of the step that overflowed it, and the next one.
        unstored = max(self._max_num_batched_tokens, footprint.buffer_tokens + 3 * _STEP_TOKENS) + PAGE_TOKENS
        return [
            summaries,
            pages_for(unstored),
            min(footprint.kept_blocks, blocks),
            2 * -(-blocks // self._offload_pool.layers),
        ]
