"""Reference counts of KV pages."""

from collections import OrderedDict


class PagePool:
    """Each page is held, free, or evictable: held by no one, but worth keeping until its memory is needed."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.touched = 0  # pages past these were never used, and take no memory
        self._holders: dict[int, int] = {}
        self._free: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first

    @property
    def held(self) -> int:
        return len(self._holders)

    @property
    def available(self) -> int:
        return len(self._free) + self.size - self.touched + len(self._evictable)

    def is_held(self, page: int) -> bool:
        return page in self._holders

    def allocate(self) -> int:
        if self._free:
            page = self._free.pop()
        elif self.touched < self.size:
            page = self.touched
            self.touched += 1
        else:
            page, _ = self._evictable.popitem(last=False)
        self._holders[page] = 1
        return page

    def free_evictable(self) -> list[int]:
        pages = list(self._evictable)
        self._evictable.clear()
        self._free += pages
        return pages

    def tidy(self) -> int:
        """Has the lowest free pages used first, and returns where the pages that matter end."""
        self._free.sort(reverse=True)
        return max([-1, *self._holders, *self._evictable]) + 1

    def share(self, page: int) -> None:
        if page not in self._holders:
            del self._evictable[page]
        self._holders[page] = self._holders.get(page, 0) + 1

    def release(self, page: int, *, keep: bool) -> None:
        self._holders[page] -= 1
        if self._holders[page] == 0:
            del self._holders[page]
            if keep:
                self._evictable[page] = None
            else:
                self._free.append(page)
