"""Gives sequences their pages, from the prefix cache where it can."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from paceline.backends.protocol import PAGE_TOKENS, pages_for
from paceline.kv_cache.pool import PagePool
from paceline.kv_cache.prefix_cache import PrefixIndex, page_digest


@dataclass(eq=False)
class KvState:
    """One sequence's KV. `exact` <= `computed`: only exact pages may enter the prefix cache."""

    pages: list[int] = field(default_factory=list)
    computed: int = 0
    exact: int = 0
    digests: list[bytes] = field(default_factory=list)  # of the pages that were offered to the cache

    def page_in_memory(self, block: int) -> int:
        return self.pages[block]


class PageAllocator:
    def __init__(self, pages: int, *, prefix_caching: bool) -> None:
        self.pool = PagePool(pages)
        self._index = PrefixIndex()
        self._prefix_caching = prefix_caching

    @property
    def capacity(self) -> int:
        return self.pool.size * PAGE_TOKENS

    def admit(
        self, state: KvState, tokens: Sequence[int], first_needed: int | None = None, spare_pages: int = 0
    ) -> bool:
        """Gives an empty state room for all of `tokens` if that leaves `spare_pages`, or changes nothing.

        Tokens from `first_needed` on, or else the last, are left to compute, since the cache holds no logits.
        """
        hits = self._cached_prefix(tokens, len(tokens) - 1 if first_needed is None else first_needed)
        revived = sum(not self.pool.is_held(page) for page in hits.values())
        if pages_for(len(tokens)) - len(hits) + revived + spare_pages > self.pool.available:
            return False
        for page in hits.values():
            self.pool.share(page)
        state.pages, state.digests = list(hits.values()), list(hits)
        state.computed = state.exact = len(hits) * PAGE_TOKENS
        return self.resize(state, len(tokens))

    def room(self, state: KvState) -> int:
        """The most slots that `state` could have now."""
        return (len(state.pages) + self.pool.available) * PAGE_TOKENS

    def resize(self, state: KvState, slots: int) -> bool:
        """Takes or returns pages until `slots` just fit, or changes nothing."""
        if slots > self.room(state):
            return False
        self.fit(state.pages, pages_for(slots))
        return True

    def fit(self, pages: list[int], count: int) -> None:
        """The caller has made sure that there are enough."""
        while len(pages) < count:
            page = self.pool.allocate()
            self._index.forget(page)
            pages.append(page)
        # Last pages first, so that they are evicted first: a page is of no use without those before it.
        while len(pages) > count:
            page = pages.pop()
            self.pool.release(page, keep=page in self._index)

    def publish(self, state: KvState, tokens: Sequence[int], most_pages: int | None = None) -> None:
        """Offers the newly filled exact pages to later requests."""
        if self._prefix_caching:
            for number in range(state.exact // PAGE_TOKENS)[len(state.digests) : most_pages]:
                state.digests.append(_digest(state.digests[-1] if number else b"", tokens, number))
                self._index.add(state.digests[-1], state.pages[number])

    def share(self, digest: bytes) -> int | None:
        """Holds a cached page, for a caller that keeps its own list and its own digests."""
        if (page := self._index.find(digest)) is not None:
            self.pool.share(page)
        return page

    def offer(self, digest: bytes, page: int) -> None:
        if self._prefix_caching:
            self._index.add(digest, page)

    @contextmanager
    def borrowed(self, slots: int) -> Iterator[list[int]]:
        """Pages for passes that belong to no request."""
        state = KvState()
        if not self.resize(state, slots):
            raise ValueError(f"the KV cache has no room for {slots} tokens")
        try:
            yield state.pages
        finally:
            self.release(state)

    def drop_cache(self) -> None:
        for page in self.pool.free_evictable():
            self._index.forget(page)

    def release(self, state: KvState) -> None:
        self.resize(state, 0)
        state.digests = []
        state.computed = state.exact = 0

    def _cached_prefix(self, tokens: Sequence[int], limit: int) -> dict[bytes, int]:
        hits: dict[bytes, int] = {}
        digest = b""
        for number in range(limit // PAGE_TOKENS):
            digest = _digest(digest, tokens, number)
            page = self._index.find(digest)
            if page is None:
                break
            hits[digest] = page
        return hits


def _digest(previous: bytes, tokens: Sequence[int], page_number: int) -> bytes:
    return page_digest(previous, tokens[page_number * PAGE_TOKENS : (page_number + 1) * PAGE_TOKENS])
