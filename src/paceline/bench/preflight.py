"""Checks, before minutes are spent on measuring, that a benchmark can run as its report will describe it."""

from collections.abc import Iterable

from paceline.backends.segments import PAGE_TOKENS, pages_for
from paceline.build import Runtime
from paceline.errors import OptionError
from paceline.sampling.params import SamplingParams

_SPARE_PAGES = 4  # for a draft, and for the prompt's last page, which is not shared


def check_context(runtime: Runtime, context: int, params: SamplingParams) -> None:
    max_model_len = runtime.input_processor.max_model_len
    if context + (params.max_tokens or 0) > max_model_len:
        raise OptionError(
            f"a context of {context:,} and its answer are past the model's {max_model_len:,} tokens; "
            "lower --context, or stretch the model with a YaRN rope_scaling in hf_overrides"
        )


def check_concurrency(runtime: Runtime, concurrency: int) -> None:
    max_num_seqs = runtime.engine.scheduler.max_num_seqs
    if concurrency > max_num_seqs:
        raise OptionError(
            f"--concurrency is {concurrency}, but only {max_num_seqs} requests run at once; "
            "raise --max-num-seqs, and --max-num-batched-tokens with it"
        )


def num_unshared_tokens(contexts: Iterable[int], params: SamplingParams) -> int:
    """Returns the KV slots that requests need beyond the prompts that they share through the prefix cache.

    These hold the answer, a draft, and the key summaries of partial verification. A paused contender keeps them.
    """
    return sum((params.max_tokens or 0) + _SPARE_PAGES * PAGE_TOKENS + pages_for(context) for context in contexts)


def check_kv_capacity(runtime: Runtime, tokens: int) -> None:
    """Refuses a KV cache of under `tokens` slots, in which the contenders would evict each other's pages."""
    model = runtime.models[0]
    if tokens > model.allocator.capacity:
        present_bytes = model.kv_cache.layout.num_bytes(model.backend, model.allocator.sizes)
        needed_bytes = pages_for(tokens) * -(-present_bytes // model.allocator.pool.size)
        raise OptionError(
            f"the contenders need KV for {tokens:,} tokens together, and the cache holds {model.allocator.capacity:,}; "
            f"raise kv_cache_memory_bytes to {needed_bytes}, or lower --concurrency",
            "kv_cache_memory_bytes",
        )
