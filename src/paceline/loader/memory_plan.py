"""Decides how many pages each KV cache gets, and refuses a model that cannot fit."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace

from paceline.backends.protocol import Backend
from paceline.backends.segments import pages_for
from paceline.config import MAX_HELD_TOKENS, EngineOptions
from paceline.errors import ModelError, OptionError
from paceline.kv_cache.allocator import PageAllocator, PoolSizes
from paceline.kv_cache.groups import KvCacheLayout
from paceline.kv_cache.hybrid import HybridAllocator, steady_claim
from paceline.kv_cache.manager import Footprint
from paceline.loader.discovery import Checkpoints
from paceline.loader.head_checkpoint import HeadCheckpoint
from paceline.utils.resources import format_bytes

_DRAFT_PAGES = 4  # what a request needs for its draft, beyond the pages of its tokens
USABLE_SHARE = 0.9  # of the memory that the weights leave, for a KV cache whose size is not given
# The offload store holds this many full contexts. Without a limit, cached prefixes would grow it for ever.
_OFFLOADED_CONTEXTS = 2
# A draft model reads compressed prompts. So its KV cache takes only this share of the target's bytes, once it has the
# pages for 32 such requests of 2,048 tokens.
_DRAFT_MODEL_SHARE = 0.25
_MIN_DRAFT_MODEL_PAGES = 32 * pages_for(2048)
MAX_PAGES = 2**24
_PAGES_PER_WINDOW_PAGE = 8  # in a model that has no full layer, so that its ordinary pages take no memory
_WINDOWS_PER_REQUEST = 3  # at most: a running request's own, and two checkpoints


class Pools:
    """Sizes all of a model's pools by its number of ordinary pages.

    A hybrid model's windows and states get as many bytes as those pages do, within what one request needs and what
    `max_num_seqs` requests could use.
    """

    def __init__(self, layout: KvCacheLayout, options: EngineOptions, backend: Backend) -> None:
        self._layout = layout
        self._backend = backend
        self._options = options
        traits, is_recurrent = backend.traits, bool(layout.recurrent_layers)
        self._chunk_pages = pages_for(options.max_num_batched_tokens or traits.default_max_num_batched_tokens)
        self._max_windows = _WINDOWS_PER_REQUEST * (options.max_num_seqs or traits.default_max_num_seqs)
        # Where memory is used only once it is touched, a long context should not bring gigabytes of cached states.
        self._max_window_bytes = options.kv_cache_memory_bytes or traits.default_max_kv_bytes // 2
        self._claim = steady_claim(layout.window_reach, is_recurrent=is_recurrent, spare_slots=0)
        # A draft model's requests claim more, as do those under partial or deferred verification.
        spare_slots = Footprint(buffer_tokens=max(options.buffer_tokens, 2 * MAX_HELD_TOKENS)).spare_slots
        self._max_claim = steady_claim(layout.window_reach, is_recurrent=is_recurrent, spare_slots=spare_slots)
        self._window_bytes = layout.num_bytes(backend, self._claim)
        self.page_bytes = (
            layout.page_bytes(backend) or layout.page_bytes(backend, is_windowed=True) // _PAGES_PER_WINDOW_PAGE
        )
        self.pages_per_window = self._window_bytes and self._window_bytes // self.page_bytes  # A head may have no KV.

    def sizes(self, num_pages: int) -> PoolSizes:
        if not self._layout.window_reach:
            return PoolSizes(num_pages)
        num_windows = min(
            min(num_pages * self.page_bytes, self._max_window_bytes) / self._window_bytes, self._max_windows
        )
        window_pages = (
            max(int(num_windows * self._claim.window_pages), self._max_claim.window_pages) + self._chunk_pages
        )
        num_states = max(int(num_windows * self._claim.states), 2 * self._max_claim.states)
        return PoolSizes(num_pages, min(window_pages, num_pages), num_states)

    def num_bytes(self, num_pages: int) -> int:
        return self._layout.num_bytes(self._backend, self.sizes(num_pages))

    def new_allocator(self, num_pages: int) -> PageAllocator:
        sizes, prefix_caching = self.sizes(min(num_pages, MAX_PAGES)), self._options.enable_prefix_caching
        if not (reach := self._layout.window_reach):
            return PageAllocator(sizes.pages, prefix_caching=prefix_caching)
        return HybridAllocator(sizes, reach=reach, chunk_pages=self._chunk_pages, prefix_caching=prefix_caching)


class MemoryBudget:
    """The memory that the weights and the workspace leave for KV. Making one refuses models that do not fit.

    On a CPU a page takes memory only once it is used, but all of them must fit. `workspace_bytes` is measured once the
    weights are loaded. Until then the back end's least stands in for it.
    """

    def __init__(
        self,
        checkpoints: Checkpoints,
        options: EngineOptions,
        backend: Backend,
        free_bytes: int,
        workspace_bytes: int = 0,
    ) -> None:
        target, drafter = checkpoints.target, checkpoints.drafter
        self.checkpoints = checkpoints
        self.target_pools = Pools(target.kv_layout, options, backend)
        self._draft_pools = drafter and Pools(drafter.kv_layout, options, backend)
        self._options = options
        self._traits = backend.traits
        fixed_bytes = target.weight_bytes(backend) + max(workspace_bytes, backend.traits.workspace_bytes)
        fixed_bytes += drafter.weight_bytes(backend) if drafter else 0
        fixed_bytes += drafter.borrowed_bytes(target, backend) if isinstance(drafter, HeadCheckpoint) else 0
        num_seats = options.max_num_seqs or backend.traits.default_max_num_seqs
        fixed_bytes += backend.seat_table_bytes(num_seats, checkpoints.max_model_len)
        self._fixed_bytes = fixed_bytes
        self.context_pages = _context_pages(checkpoints)
        self._spare_bytes = free_bytes - fixed_bytes
        if self._kv_bytes(1) > self._spare_bytes:
            if drafter:
                # The target may be too large by itself, and this then says so.
                MemoryBudget(replace(checkpoints, drafter=None), options, backend, free_bytes, workspace_bytes)
                name = drafter.name if isinstance(drafter, HeadCheckpoint) else drafter.source.name
                raise ModelError(
                    f"{name} does not fit in memory beside {target.source.name}: together they need "
                    f"{format_bytes(fixed_bytes)} and {format_bytes(free_bytes)} is free"
                )
            smaller_format = None if target.is_quantized else {"none": "int8", "int8": "int4"}.get(options.quantization)
            remedy = f"quantization {smaller_format}, a smaller model" if smaller_format else "a smaller model"
            more = "a machine with more" if backend.device.type == "cpu" else "a higher tensor_parallel_size"
            raise ModelError(
                f"{target.source.name} does not fit in memory: it needs {format_bytes(fixed_bytes)} "
                f"and {format_bytes(free_bytes)} is free; try {remedy}, or {more}"
            )
        if options.kv_cache_memory_bytes is not None:
            self._check_given_size(options.kv_cache_memory_bytes)

    def target_pages(self) -> int:
        """The number of pages in the target's KV cache."""
        options, pools = self._options, self.target_pools
        if options.kv_cache_memory_bytes is not None:
            return _pages_within(options.kv_cache_memory_bytes, pools.num_bytes)
        one_context = self.context_pages
        max_num_seqs = options.max_num_seqs or self._traits.default_max_num_seqs
        most_useful = max(one_context, pools.pages_per_window) * max_num_seqs
        wanted = min(max(one_context, _pages_within(self._traits.default_max_kv_bytes, self._kv_bytes)), most_useful)
        return min(wanted, self.max_pages())

    def num_bytes(self, num_pages: int) -> int:
        """All the memory of these models, if the target's KV cache has this many pages."""
        return self._fixed_bytes + self._kv_bytes(num_pages)

    def max_pages(self) -> int:
        """The most pages that there is memory for. A size that the user gives may use all of it."""
        share = USABLE_SHARE if self._options.kv_cache_memory_bytes is None else 1
        return max(1, _pages_within(int(share * self._spare_bytes), self._kv_bytes))

    def min_pages_beside_drafter(self) -> int:
        """What a drafter that nobody asked for must leave of this budget's pages: a whole context, or else half."""
        return min(self.context_pages, self.target_pages() // 2)

    def _check_given_size(self, num_bytes: int) -> None:
        pools = self.target_pools
        max_bytes = pools.num_bytes(_pages_within(self._spare_bytes, self._kv_bytes))
        if not pools.num_bytes(1) <= num_bytes < max_bytes + pools.page_bytes:
            raise OptionError(
                f"kv_cache_memory_bytes must be from {pools.num_bytes(1)} (one page) to {max_bytes} "
                f"(the memory left beside the weights), not {num_bytes}",
                "kv_cache_memory_bytes",
            )

    def _kv_bytes(self, num_pages: int) -> int:
        """The memory of both models' KV caches, if the target's has this many pages."""
        drafter, options = self.checkpoints.drafter, self._options
        if not self._draft_pools:
            return self.target_pools.num_bytes(num_pages)
        if isinstance(drafter, HeadCheckpoint):
            num_draft_pages = head_pages(drafter, num_pages, offload_pages(self.checkpoints, options))
        else:
            num_draft_pages = draft_model_pages(num_pages, self.target_pools, self._draft_pools, options)
        return self.target_pools.num_bytes(num_pages) + self._draft_pools.num_bytes(num_draft_pages)


def draft_model_pages(num_target_pages: int, target: Pools, own: Pools, options: EngineOptions) -> int:
    """The number of pages in a draft model's KV cache. A request that finds none free gets no drafts."""
    if options.draft_context_ratio != "auto":
        return num_target_pages
    share = int(_DRAFT_MODEL_SHARE * num_target_pages * target.page_bytes) // own.page_bytes
    return min(num_target_pages, max(share, _MIN_DRAFT_MODEL_PAGES))


def offload_pages(checkpoints: Checkpoints, options: EngineOptions) -> int:
    """The number of pages in the offload store."""
    if not options.kv_offload:
        return 0
    return min(_OFFLOADED_CONTEXTS, options.max_num_seqs or _OFFLOADED_CONTEXTS) * _context_pages(checkpoints)


def head_pages(head: HeadCheckpoint, num_target_pages: int, num_offload_pages: int) -> int:
    """The number of pages in a draft head's KV cache, which is never offloaded.

    It has one layer's worth more than the target's pages need, so that it still has what the target has cached.
    """
    return num_target_pages + -(-num_target_pages // len(head.config.decoder.layers)) + num_offload_pages


def _pages_within(num_bytes: int, bytes_of: Callable[[int], int]) -> int:
    return bisect_right(range(1, 1 + MAX_PAGES), num_bytes, key=bytes_of)


def _context_pages(checkpoints: Checkpoints) -> int:
    return pages_for(checkpoints.max_model_len) + _DRAFT_PAGES
