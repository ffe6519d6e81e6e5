"""Allocates for a *hybrid* model: one that has layers with a sliding window, or recurrent layers.

Those layers need only the end of a text. Beside its ordinary pages, a request therefore holds a *window*: a few pages
of a second pool, which are freed as the text moves on. For recurrent layers it also holds the state at a recent page
boundary, and the window has the inputs since then.

A text can be resumed from the prefix cache only at a *checkpoint*, a position whose window and state were kept.

Windows are filled a pass at a time, so a running request must never find the pool empty. Each has a *claim* on as many
pages and states as it needs in order to go on. What nobody has claimed serves for large chunks and for drafts.
"""

from collections.abc import Sequence

from paceline.backends.segments import MAX_STATE_SAVES, NO_STATE, PAGE_TOKENS, Recurrence, pages_for
from paceline.kv_cache.allocator import KvState, PageAllocator, PoolSizes, Window
from paceline.kv_cache.disk_cache import DiskTier

# The next turn of a chat repeats a prompt, but for about this many last tokens. Those open the reply, often with an
# empty block of reasoning that the template later drops.
_REPLY_OPENING_TOKENS = 8
_MIN_CHECKPOINT_INTERVAL = 2048
_REACHES_PER_CHECKPOINT = 8  # Checkpoints at intervals keep at most one part in this many of a text's window pages.


def steady_claim(reach: int, *, is_recurrent: bool, spare_slots: int) -> PoolSizes:
    """The most that a request needs in order to compute its next token. `spare_slots` is as in `KvState`."""
    # The window begins up to a page before the last token, and a new state is saved before the old one is freed.
    num_pages = pages_for(reach - 1) + 1 + is_recurrent + pages_for(spare_slots)
    return PoolSizes(0, num_pages, is_recurrent * (3 if spare_slots else 2))


class HybridAllocator(PageAllocator):
    def __init__(self, sizes: PoolSizes, *, reach: int, chunk_pages: int, prefix_caching: bool) -> None:
        """`reach` is as in `KvCacheLayout`. Admitting a request leaves `chunk_pages` of the window pool unclaimed."""
        super().__init__(sizes.pages, prefix_caching=prefix_caching)
        self._reach = reach
        self._is_recurrent = sizes.states > 0
        self._chunk_pages = chunk_pages if sizes.window_pages < sizes.pages else 0
        self._pages = PageAllocator(sizes.window_pages + 1, prefix_caching=prefix_caching)
        self._pages.fit([], 1)  # Page 0 is for passes whose results nobody reads.
        self._states = PageAllocator(sizes.states, prefix_caching=prefix_caching)
        self._num_unclaimed_pages = sizes.window_pages
        self._num_unclaimed_states = sizes.states

    def use_disk(self, tiers: Sequence[DiskTier]) -> None:
        super().use_disk(tiers)
        self._pages.use_disk(tiers[1:])
        self._states.use_disk(tiers[2:])

    @property
    def needs_checkpoints(self) -> bool:
        return self.prefix_caching

    @property
    def sizes(self) -> PoolSizes:
        return PoolSizes(self.pool.size, self._pages.pool.size - 1, self._states.pool.size)

    @property
    def touched(self) -> PoolSizes:
        return PoolSizes(self.pool.touched, self._pages.pool.touched - 1, self._states.pool.touched)

    @property
    def unclaimed(self) -> PoolSizes:
        return PoolSizes(self.pool.available, self._num_unclaimed_pages, self._num_unclaimed_states)

    def admit(
        self, kv: KvState, tokens: Sequence[int], first_uncached: int | None = None, spare_pages: int = 0
    ) -> bool:
        if not self.can_claim_window(kv, len(tokens)):
            return False
        end = len(tokens) - 1 if first_uncached is None else first_uncached
        digests = list(self._find_prefix(kv.salt, tokens, end, spare_pages) or ())
        if self._disk:
            self._restore_checkpoint(digests)
        start = self._last_checkpoint(digests)
        if not super().admit(kv, tokens, start, spare_pages):
            return False
        window = kv.window = Window(first_block=self._first_block(start))
        window.pages = [0] * window.first_block + self._pages.share_all(kv.digests[window.first_block :])
        if start and self._is_recurrent:
            window.states = {start: self._states.share_all(kv.digests[-1:])[0]}
        if self.prefix_caching:
            # Where the cached pages end, this text leaves an earlier one. The next may too.
            interval = max(_MIN_CHECKPOINT_INTERVAL, _REACHES_PER_CHECKPOINT * self._reach)
            wanted = [kv.system_length, len(digests) * PAGE_TOKENS, len(tokens) - _REPLY_OPENING_TOKENS]
            wanted += range(0, len(tokens), interval)
            window.checkpoints = sorted({end for end in map(_page_start, wanted) if end > start})
        return self.claim_window(kv, len(tokens))

    def can_claim_window(self, kv: KvState, num_tokens: int) -> bool:
        if kv.window:
            return self._needed_pages(kv, num_tokens) - kv.window.num_claimed_pages <= self._num_unclaimed_pages
        claim = self._steady_claim(kv)
        is_alone = self._num_unclaimed_pages == self.sizes.window_pages
        num_pages = min(claim.window_pages, pages_for(num_tokens)) + (0 if is_alone else self._chunk_pages)
        return num_pages <= self._num_unclaimed_pages and claim.states <= self._num_unclaimed_states

    def claim_window(self, kv: KvState, num_tokens: int) -> bool:
        window = _window_of(kv)
        if not self.can_claim_window(kv, num_tokens):
            return False
        num_pages = max(self._needed_pages(kv, num_tokens), window.num_claimed_pages)
        self._set_claim(window, num_pages, max(self._steady_claim(kv).states, window.num_claimed_states))
        return True

    def extend_window(self, kv: KvState, num_slots: int) -> int:
        window = _window_of(kv)
        if num_slots > len(window.pages) * PAGE_TOKENS:
            num_pages = pages_for(num_slots) - window.first_block
            num_pages = min(num_pages, window.num_claimed_pages + self._num_unclaimed_pages)
            self._set_claim(window, max(num_pages, window.num_claimed_pages), window.num_claimed_states)
            self._pages.fit(window.pages, window.first_block + num_pages)
            window.table.follow(window.pages)
        return min(num_slots, len(window.pages) * PAGE_TOKENS)

    def plan_pass(self, kv: KvState, end: int) -> None:
        window = _window_of(kv)
        if self.extend_window(kv, end) < end:
            raise RuntimeError("a pass goes beyond its request's claim on the window pool")
        kv.table.window = window.table.follow(window.pages)
        if not self._is_recurrent:
            return
        self._free_states(window.saving, list(window.saving))
        start = max(window.states, default=0)
        # A pass can save only a few states, so the likeliest to be used come first.
        system_end = [one for one in window.checkpoints if one == _page_start(kv.system_length)]
        ends = [_page_start(end), *window.checkpoints[-1:], *system_end, *reversed(window.checkpoints)]
        ends = list(dict.fromkeys([one for one in ends if start < one <= end]))
        num_free = window.num_claimed_states - len(window.states) + self._num_unclaimed_states
        states: list[int] = []
        self._states.fit(states, min(len(ends), MAX_STATE_SAVES, num_free))
        window.saving, window.pass_end = dict(zip(sorted(ends[: len(states)], reverse=True), states, strict=True)), end
        window.is_planned_ahead = kv.pending > 0
        num_states = max(window.num_claimed_states, len(window.states) + len(states))
        self._set_claim(window, window.num_claimed_pages, num_states)
        window.table.recurrence = Recurrence(start, window.states.get(start, NO_STATE), window.saving)

    def slide_window(self, kv: KvState, rewind_limit: int) -> None:
        if (window := kv.window) is None:
            return
        # Otherwise the pass was not run, or has been taken back.
        if kv.computed >= window.pass_end and not window.is_planned_ahead:
            window.states |= window.saving
            window.saving = {}
        self._free_states(window.saving, list(window.saving))
        self._free_states(window.states, [end for end in window.states if end > kv.computed])
        while window.checkpoints and window.checkpoints[0] <= len(kv.digests) * PAGE_TOKENS:
            self._offer_checkpoint(kv, window.checkpoints.pop(0))

        base = self._base(window, rewind_limit)
        self._free_states(window.states, [end for end in window.states if end not in (base, max(window.states))])
        self._pages.fit(window.pages, min(len(window.pages), pages_for(kv.computed + kv.pending)))
        self._drop_pages_before(window, self._first_block(base))
        num_pages = min(window.num_claimed_pages, self._needed_pages(kv, (len(kv.pages) + 1) * PAGE_TOKENS))
        self._set_claim(window, num_pages, self._steady_claim(kv).states)

    def can_rewind(self, kv: KvState, num_tokens: int) -> bool:
        return kv.window is None or self._first_block(self._base(kv.window, num_tokens)) >= kv.window.first_block

    def drop_cache(self) -> None:
        super().drop_cache()
        self._pages.drop_cache()
        self._states.drop_cache()

    def release(self, kv: KvState) -> None:
        if window := kv.window:
            num_published = len(kv.digests) * PAGE_TOKENS
            for end in window.states if self._is_recurrent else [num_published]:
                if end <= num_published:
                    self._offer_checkpoint(kv, end)
            self._drop_pages_before(window, len(window.pages))
            for states in window.saving, window.states:
                self._free_states(states, list(states))
            self._set_claim(window, 0, 0)
            kv.window = None
        super().release(kv)

    def _steady_claim(self, kv: KvState) -> PoolSizes:
        return steady_claim(self._reach, is_recurrent=self._is_recurrent, spare_slots=kv.spare_slots)

    def _needed_pages(self, kv: KvState, num_tokens: int) -> int:
        """A long accepted path may leave a window larger than its steady size, until the next pass."""
        num_held = pages_for(kv.computed + max(kv.pending, 1)) - _window_of(kv).first_block
        return min(max(self._steady_claim(kv).window_pages, num_held), pages_for(num_tokens))

    def _set_claim(self, window: Window, num_pages: int, num_states: int) -> None:
        self._num_unclaimed_pages -= num_pages - window.num_claimed_pages
        self._num_unclaimed_states -= num_states - window.num_claimed_states
        window.num_claimed_pages, window.num_claimed_states = num_pages, num_states

    def _first_block(self, position: int) -> int:
        """The first block that the row at this position reads."""
        return max(position - self._reach + 1, 0) // PAGE_TOKENS

    def _base(self, window: Window, position: int) -> int:
        """The page boundary from which the layers go on, if the text is cut at this position."""
        if self._is_recurrent:
            return max((end for end in window.states if end <= position), default=0)
        return _page_start(max(position, 0))

    def _last_checkpoint(self, digests: Sequence[bytes]) -> int:
        """The furthest position that the cache can resume, among the ends of the blocks with these digests."""
        best = first_cached_block = 0
        for block, digest in enumerate(digests):
            end = (block + 1) * PAGE_TOKENS
            if not self._pages.is_cached(digest):
                first_cached_block = block + 1
            has_state = not self._is_recurrent or self._states.is_cached(digest)
            if has_state and first_cached_block <= self._first_block(end):
                best = end
        return best

    def _restore_checkpoint(self, digests: Sequence[bytes]) -> None:
        """Brings the furthest checkpoint that is whole into memory."""
        for num_blocks in range(len(digests), 0, -1):
            has_state = not self._is_recurrent or self._states.restore([digests[num_blocks - 1]])
            if has_state and self._pages.restore(digests[self._first_block(num_blocks * PAGE_TOKENS) : num_blocks]):
                return

    def _offer_checkpoint(self, kv: KvState, end: int) -> None:
        window = _window_of(kv)
        if self._is_recurrent:
            if end not in window.states:
                return
            self._states.offer(kv.digests[end // PAGE_TOKENS - 1], window.states[end])
        for block in range(max(self._first_block(end), window.first_block), end // PAGE_TOKENS):
            self._pages.offer(kv.digests[block], window.pages[block])

    def _drop_pages_before(self, window: Window, block: int) -> None:
        if block > window.first_block:
            self._pages.fit(window.pages[window.first_block : block], 0)
            window.first_block = block

    def _free_states(self, states: dict[int, int], ends: Sequence[int]) -> None:
        self._states.fit([states.pop(end) for end in ends], 0)


def _window_of(kv: KvState) -> Window:
    assert kv.window is not None
    return kv.window


def _page_start(position: int) -> int:
    return position - position % PAGE_TOKENS
