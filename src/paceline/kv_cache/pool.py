"""Reference counts of KV pages."""

from collections import OrderedDict


class PagePool:
    """Tracks the state of every page.

    A page is held, free or evictable. An evictable page is held by no request, but keeps its KV for the prefix
    cache until its memory is needed.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.touched = 0  # pages from this number on were never used, so on a CPU they take no memory yet
        self._ref_counts: dict[int, int] = {}
        self._free: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first

    @property
    def held(self) -> int:
        return len(self._ref_counts)

    @property
    def available(self) -> int:
        """The number of pages that `allocate` could give."""
        return len(self._free) + self.size - self.touched + len(self._evictable)

    def is_held(self, page: int) -> bool:
        return page in self._ref_counts

    def allocate(self) -> int:
        """Holds a page. A cached page is evicted only when there is no other."""
        if self._free:
            page = self._free.pop()
        elif self.touched < self.size:
            page = self.touched
            self.touched += 1
        else:
            page, _ = self._evictable.popitem(last=False)
        self._ref_counts[page] = 1
        return page

    def share(self, page: int) -> None:
        """Adds a holder to a page that is held or evictable."""
        if page not in self._ref_counts:
            del self._evictable[page]
        self._ref_counts[page] = self._ref_counts.get(page, 0) + 1

    def release(self, page: int, *, keep: bool) -> None:
        """Removes a holder. After the last one the page becomes evictable if `keep` is set, and free otherwise."""
        self._ref_counts[page] -= 1
        if self._ref_counts[page] == 0:
            del self._ref_counts[page]
            if keep:
                self._evictable[page] = None
            else:
                self._free.append(page)

    def free_evictable(self) -> list[int]:
        pages = list(self._evictable)
        self._evictable.clear()
        self._free += pages
        return pages

    def prefer_low_pages(self) -> None:
        """Makes `allocate` give the lowest free pages first, which keeps the offload store small."""
        self._free.sort(reverse=True)

    @property
    def used_end(self) -> int:
        """One past the highest page that is held or evictable."""
        return max([-1, *self._ref_counts, *self._evictable]) + 1
