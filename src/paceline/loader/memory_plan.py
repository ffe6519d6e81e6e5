"""Decides how many pages each KV cache gets, and refuses a model that cannot fit."""

from bisect import bisect_right

from paceline.backends.protocol import Backend
from paceline.backends.segments import pages_for
from paceline.config import EngineOptions
from paceline.errors import ModelError, OptionError
from paceline.loader.discovery import Checkpoints
from paceline.loader.head_checkpoint import HeadCheckpoint
from paceline.utils.resources import format_bytes

_DRAFT_PAGES = 4  # what a request needs for its draft, beyond the pages of its tokens
_USABLE_SHARE = 0.9  # of the memory that the weights leave, for a KV cache whose size is not given
# The offload store holds this many full contexts. Without a limit, cached prefixes would grow it for ever.
_OFFLOADED_CONTEXTS = 2
# A draft model reads compressed prompts. So its KV cache takes only this share of the target's bytes, once it has the
# pages for 32 such requests of 2,048 tokens.
_DRAFT_MODEL_SHARE = 0.25
_MIN_DRAFT_MODEL_PAGES = 32 * pages_for(2048)


def target_pages(
    checkpoints: Checkpoints, options: EngineOptions, backend: Backend, free_bytes: int, workspace_bytes: int = 0
) -> int:
    """The number of pages in the target's KV cache.

    On a CPU a page takes memory only once it is used, but all of them must fit. `workspace_bytes` is measured once the
    weights are loaded. Until then the back end's least stands in for it.
    """
    target, drafter = checkpoints.target, checkpoints.drafter
    target_page_bytes = target.kv_layout.page_bytes(backend)
    draft_page_bytes = drafter.kv_layout.page_bytes(backend) if drafter else 0
    fixed_bytes = target.weight_bytes(backend) + max(workspace_bytes, backend.traits.workspace_bytes)
    fixed_bytes += drafter.weight_bytes(backend) if drafter else 0

    def kv_bytes(num_pages: int) -> int:
        if isinstance(drafter, HeadCheckpoint):
            return num_pages * target_page_bytes + head_pages(drafter, num_pages, 0) * draft_page_bytes
        num_draft_pages = draft_model_pages(num_pages, target_page_bytes, draft_page_bytes, options) if drafter else 0
        return num_pages * target_page_bytes + num_draft_pages * draft_page_bytes

    def pages_within(num_bytes: int) -> int:
        return bisect_right(range(1, 1 + num_bytes // target_page_bytes), num_bytes, key=kv_bytes)

    spare_bytes = free_bytes - fixed_bytes
    if not pages_within(spare_bytes):
        smaller_format = None if target.is_quantized else {"none": "int8", "int8": "int4"}.get(options.quantization)
        remedy = f"quantization {smaller_format}, a smaller model" if smaller_format else "a smaller model"
        more = "a machine with more" if backend.device.type == "cpu" else "a higher tensor_parallel_size"
        raise ModelError(
            f"{target.source.name} does not fit in memory: it needs {format_bytes(fixed_bytes)} "
            f"and {format_bytes(free_bytes)} is free; try {remedy}, or {more}"
        )
    if options.kv_cache_memory_bytes is None:
        one_context = _context_pages(checkpoints)
        max_num_seqs = options.max_num_seqs or backend.traits.default_max_num_seqs
        wanted = min(max(one_context, pages_within(backend.traits.default_max_kv_bytes)), one_context * max_num_seqs)
        return max(1, min(wanted, pages_within(int(_USABLE_SHARE * spare_bytes))))
    num_pages, max_pages = options.kv_cache_memory_bytes // target_page_bytes, pages_within(spare_bytes)
    if not 1 <= num_pages <= max_pages:
        raise OptionError(
            f"kv_cache_memory_bytes must be from {target_page_bytes} (one page) to {max_pages * target_page_bytes} "
            f"(the memory left beside the weights), not {options.kv_cache_memory_bytes}",
            "kv_cache_memory_bytes",
        )
    return num_pages


def draft_model_pages(num_target_pages: int, target_page_bytes: int, page_bytes: int, options: EngineOptions) -> int:
    """The number of pages in a draft model's KV cache. A request that finds none free gets no drafts."""
    if options.draft_context_ratio != "auto":
        return num_target_pages
    share = int(_DRAFT_MODEL_SHARE * num_target_pages * target_page_bytes) // page_bytes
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


def _context_pages(checkpoints: Checkpoints) -> int:
    return pages_for(checkpoints.max_model_len) + _DRAFT_PAGES
