"""Allocates one model's KV pages, from the prefix cache where it can."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from paceline.backends.segments import PAGE_TOKENS, PageTable, pages_for
from paceline.kv_cache.disk_cache import DiskTier
from paceline.kv_cache.pool import PagePool
from paceline.kv_cache.prefix_cache import PrefixIndex, page_digest


class PoolSizes(NamedTuple):
    """Counts of what a model's KV cache is made of. Only a hybrid model has the last two."""

    pages: int
    window_pages: int = 0
    states: int = 0


@dataclass(eq=False, kw_only=True)
class Window:
    """What a request holds for a hybrid model's sliding-window and recurrent layers; see hybrid.py."""

    pages: list[int] = field(default_factory=list)  # by block
    first_block: int  # the entries before this one are of pages that have been freed
    table: PageTable = field(default_factory=PageTable)
    states: dict[int, int] = field(default_factory=dict)  # by the number of tokens that they cover
    saving: dict[int, int] = field(default_factory=dict)  # the same for those that the planned pass saves
    pass_end: int = 0  # the tokens that have KV once that pass has run
    is_planned_ahead: bool = False  # whether that pass is not yet queued, though `computed` may reach its end
    checkpoints: list[int] = field(default_factory=list)  # the positions that are still to be offered to the cache
    num_claimed_pages: int = 0
    num_claimed_states: int = 0


@dataclass(eq=False)
class KvState:
    """The pages of one request, and how much of them is filled."""

    pages: list[int] = field(default_factory=list)
    computed: int = 0  # the number of tokens that have KV
    exact: int = 0  # the number of those whose KV came from full attention; only these may enter the prefix cache
    pending: int = 0  # the most tokens that a running round may add, which the host has not read
    digests: list[bytes] = field(default_factory=list)  # of the pages that were offered to the prefix cache
    salt: bytes = b""  # what the chain of digests begins with
    system_length: int = 0  # the tokens of a chat's system message and tools, which other chats are likely to share
    admitted_ns: int = 0
    table: PageTable = field(default_factory=PageTable)  # what attention last read of the pages
    window: Window | None = None
    spare_slots: int = 0  # how many more tokens than one its window must hold, to take them back or run them together


class PageAllocator:
    """A pool of pages with its prefix cache. A page number means the same page in every KV cache group of that pool.

    The methods that speak of a window do nothing here. `HybridAllocator` implements them.
    """

    def __init__(self, num_pages: int, *, prefix_caching: bool) -> None:
        self.pool = PagePool(num_pages)
        self._index = PrefixIndex()
        self.prefix_caching = prefix_caching
        self._disk: DiskTier | None = None

    def use_disk(self, tiers: Sequence[DiskTier]) -> None:
        """Backs the prefix cache with the disk. There is a tier for each field of `PoolSizes` that the model has."""
        self._disk = tiers[0]

    @property
    def needs_checkpoints(self) -> bool:
        """Whether the prefix cache can resume a text only at positions that were chosen as it was computed."""
        return False

    @property
    def capacity(self) -> int:
        """The number of slots in the pool."""
        return self.pool.size * PAGE_TOKENS

    @property
    def sizes(self) -> PoolSizes:
        return PoolSizes(self.pool.size)

    @property
    def touched(self) -> PoolSizes:
        """What has ever been used, and so takes memory on a CPU."""
        return PoolSizes(self.pool.touched)

    def admit(
        self, kv: KvState, tokens: Sequence[int], first_uncached: int | None = None, spare_pages: int = 0
    ) -> bool:
        """Gives an empty `kv` pages for all of `tokens`, if that leaves `spare_pages`. Otherwise it changes nothing.

        The prefix cache supplies what it has before `first_uncached`. By default that is the last token, whose
        logits are needed.
        """
        end = len(tokens) - 1 if first_uncached is None else first_uncached
        if (hits := self._find_prefix(kv.salt, tokens, end, spare_pages)) is None:
            return False
        for page in hits.values():
            self.pool.share(page)
        kv.pages = list(hits.values())
        kv.digests = list(hits)
        kv.admitted_ns = time.time_ns()
        for block in range(len(hits)) if self._disk else ():
            self._save(kv, block, is_new=False)
        kv.computed = kv.exact = len(hits) * PAGE_TOKENS
        return self.resize(kv, len(tokens))

    def max_slots(self, kv: KvState) -> int:
        """The number of slots that `kv` would have if it took every available page."""
        return (len(kv.pages) + self.pool.available) * PAGE_TOKENS

    def resize(self, kv: KvState, num_slots: int) -> bool:
        """Takes or returns pages until `num_slots` just fit. If there are too few pages, it changes nothing."""
        if num_slots > self.max_slots(kv):
            return False
        self.fit(kv.pages, pages_for(num_slots))
        return True

    def fit(self, pages: list[int], count: int) -> None:
        """Grows or shrinks a list of pages to `count`. The caller has made sure that enough are available."""
        while len(pages) < count:
            page = self.pool.allocate()
            self._index.forget(page)
            pages.append(page)
        # The last pages are released first, so that they are evicted first: a page is useless without those before it.
        while len(pages) > count:
            page = pages.pop()
            self.pool.release(page, keep=page in self._index)

    def publish(self, kv: KvState, tokens: Sequence[int], max_pages: int | None = None) -> None:
        """Adds the pages that have filled with exact KV since the last call to the prefix cache."""
        if self.prefix_caching:
            for block in range(kv.exact // PAGE_TOKENS)[len(kv.digests) : max_pages]:
                kv.digests.append(_digest(kv.digests[-1] if block else kv.salt, tokens, block))
                self._save(kv, block, is_new=self._index.add(kv.digests[-1], kv.pages[block]))

    def can_claim_window(self, kv: KvState, num_tokens: int) -> bool:
        """Whether `claim_window` would succeed or, for a `kv` that is not admitted, whether `admit` finds a window."""
        return True

    def claim_window(self, kv: KvState, num_tokens: int) -> bool:
        """Makes sure that the window can move on to `num_tokens`, if only a token at a time."""
        return True

    def extend_window(self, kv: KvState, num_slots: int) -> int:
        """Gives the window pages for as many of the first `num_slots` slots as it can, and returns that number."""
        return num_slots

    def plan_pass(self, kv: KvState, end: int) -> None:
        """Prepares `kv.table` for a pass over the tokens from `kv.computed` to `end`, and any tree after them."""

    def slide_window(self, kv: KvState, rewind_limit: int) -> None:
        """Frees what `kv` no longer needs, unless it is cut back to before `rewind_limit`. Call it after `publish`."""

    def can_rewind(self, kv: KvState, num_tokens: int) -> bool:
        """Whether `kv` can go on if only its first `num_tokens` tokens count as computed."""
        return True

    def num_cached(self, salt: bytes, tokens: Sequence[int], end: int) -> int:
        """The number of the first `end` tokens whose pages the prefix cache has in memory."""
        return PAGE_TOKENS * len(self._cached_pages(_digests(salt, tokens, end)))

    def is_cached(self, digest: bytes) -> bool:
        return self._index.find(digest) is not None

    def share_all(self, digests: Sequence[bytes]) -> list[int]:
        """Holds those of these pages that are cached. This is for callers that hash their own pages."""
        pages = []
        for digest in digests:
            if (page := self._hold(digest)) is not None:
                pages.append(page)
                self.offer(digest, page)
        return pages

    def offer(self, digest: bytes, page: int) -> None:
        """Adds one page to the prefix cache. This is for callers that hash their own pages."""
        if self.prefix_caching:
            is_new = self._index.add(digest, page)
            if self._disk:
                self._disk.save(digest, page, time.time_ns(), is_new=is_new)

    def restore(self, digests: Iterable[bytes]) -> bool:
        """Brings these pages from the disk into the prefix cache, up to the first miss. Returns whether none missed."""
        held: list[int] = []
        try:
            for digest in digests:
                if (page := self._hold(digest)) is None:
                    return False
                held.append(page)
            return True
        finally:
            self.fit(held, 0)

    @contextmanager
    def borrowed(self, num_slots: int) -> Iterator[list[int]]:
        """Lends pages to a forward pass that belongs to no request, such as a warm-up."""
        kv = KvState()
        if not self.resize(kv, num_slots):
            raise ValueError(f"the KV cache has too few free pages for {num_slots} tokens")
        try:
            yield kv.pages
        finally:
            self.resize(kv, 0)

    def drop_cache(self) -> None:
        """Frees every cached page that no request holds."""
        for page in self.pool.free_evictable():
            self._index.forget(page)

    def release(self, kv: KvState) -> None:
        self.resize(kv, 0)
        kv.digests = []
        kv.table = PageTable()
        kv.computed = kv.exact = kv.pending = 0

    def _find_prefix(self, salt: bytes, tokens: Sequence[int], end: int, spare_pages: int) -> dict[bytes, int] | None:
        """The digests and pages of the longest cached start of `tokens[:end]`, or None if the text lacks room."""
        hits = self._cached_pages(_digests(salt, tokens, end))
        num_revived = sum(not self.pool.is_held(page) for page in hits.values())
        if pages_for(len(tokens)) - len(hits) + num_revived + spare_pages > self.pool.available:
            return None
        if self._disk is None or len(hits) == end // PAGE_TOKENS:
            return hits
        self.restore(_digests(salt, tokens, end))
        return self._cached_pages(_digests(salt, tokens, end))

    def _cached_pages(self, digests: Iterable[bytes]) -> dict[bytes, int]:
        hits: dict[bytes, int] = {}
        for digest in digests:
            if (page := self._index.find(digest)) is None:
                break
            hits[digest] = page
        return hits

    def _hold(self, digest: bytes) -> int | None:
        """Holds the page with this digest, if the prefix cache has it in memory or on the disk."""
        if (page := self._index.find(digest)) is not None:
            self.pool.share(page)
            return page
        if not (self._disk and self.pool.available) or (data := self._disk.read(digest)) is None:
            return None
        pages: list[int] = []
        self.fit(pages, 1)
        if not self._disk.install(pages[0], data):
            self.fit(pages, 0)
            return None
        self._index.add(digest, pages[0])
        return pages[0]

    def _save(self, kv: KvState, block: int, *, is_new: bool) -> None:
        if self._disk:  # Each page counts as a little older than the one before it, without which it is useless.
            self._disk.save(kv.digests[block], kv.pages[block], kv.admitted_ns - 1000 * block, is_new=is_new)


def _digests(salt: bytes, tokens: Sequence[int], end: int) -> Iterator[bytes]:
    digest = salt
    for block in range(end // PAGE_TOKENS):
        yield (digest := _digest(digest, tokens, block))


def _digest(previous: bytes, tokens: Sequence[int], block: int) -> bytes:
    return page_digest(previous, tokens[block * PAGE_TOKENS : (block + 1) * PAGE_TOKENS])
