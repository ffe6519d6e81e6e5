"""Context compression: a drafter reads only the two ends of a long prompt."""

import math
from collections.abc import Sequence

from paceline.spec_decode.policy.latency_model import LatencyModel

MIN_TOKENS = 1024  # for `auto`
_TOLERATED_SHARE = 0.25  # of a pass, for reading KV while the target waits
_PASSES_A_DRAFT = 6


def compressed(
    prompt: Sequence[int], ratio: float | None, latency_model: LatencyModel, hidden_seconds: float = 0.0
) -> list[int]:
    """Keeps the share `ratio`, half from each end.

    With no ratio it keeps as much as leaves drafting off the critical path, which has `hidden_seconds` to spare in
    each round, or as slows a pass little.
    """
    if ratio is not None:
        kept = max(2, math.ceil(ratio * len(prompt)))
    else:
        spare_passes = max(hidden_seconds / _PASSES_A_DRAFT / latency_model.floor_seconds - 1, _TOLERATED_SHARE)
        kept = max(MIN_TOKENS, int(spare_passes / max(latency_model.slot_share, 1e-9)))
    return list(prompt) if kept >= len(prompt) else [*prompt[: kept // 2], *prompt[kept // 2 - kept :]]
