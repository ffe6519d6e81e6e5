"""Context compression: a draft model sees only the two ends of a long prompt."""

import math

from paceline.runner.latency_model import LatencyModel

MIN_TOKENS = 1024  # The automatic setting never keeps fewer.
_TOLERATED_SLOWDOWN = 0.25  # Loading KV may lengthen a draft pass by this fraction even while the target waits.
_PASSES_PER_DRAFT = 6


def omitted_tokens(
    prompt_length: int,
    ratio: float | None,
    latency_model: LatencyModel,
    num_requests: int = 1,
    overlap_seconds: float = 0.0,
) -> range:
    """Returns the middle of a prompt, whose ends make up the fraction `ratio` of it.

    With no ratio, it keeps as many tokens as slow a draft pass of `num_requests` such prompts only a little. It keeps
    more if the draft still fits in `overlap_seconds`, the time in each round for which this request's drafting
    overlaps the target's forward pass.
    """
    if ratio is not None:
        num_kept = max(2, math.ceil(ratio * prompt_length))
    else:
        free_seconds = overlap_seconds / _PASSES_PER_DRAFT - latency_model.floor_seconds
        seconds = max(free_seconds, _TOLERATED_SLOWDOWN * latency_model.floor_seconds / num_requests)
        num_kept = max(MIN_TOKENS, int(seconds / max(latency_model.slot_seconds, 1e-15)))
    return range(num_kept // 2, num_kept // 2 + prompt_length - num_kept) if num_kept < prompt_length else range(0)
