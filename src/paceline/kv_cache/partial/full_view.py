"""Full verification: every row attends to all of its request's earlier tokens, so all KV is exact."""

import sys
from collections.abc import Sequence

from paceline.kv_cache.manager import Footprint, RequestKv
from paceline.kv_cache.partial.drift import DriftTracker, PartialMetrics
from paceline.kv_cache.partial.protocol import KvSelection, Sampled


class FullView:
    """The `KvView` of a request that is not partially verified. It has no state."""

    footprint = Footprint()

    @property
    def metrics(self) -> PartialMetrics | None:
        return None

    def restart(self) -> None:
        pass

    def first_uncached(self, num_tokens: int) -> int:
        return num_tokens - 1  # the cache holds no logits

    def chunk_end(self, kv: RequestKv, num_tokens: int, max_rows: int) -> int:
        return min(kv.computed + max_rows, num_tokens)

    def steady_until(self) -> int:
        return sys.maxsize

    def select(self, kv: RequestKv, end: int, num_tokens: int) -> KvSelection | None:
        return None

    def advance(self, kv: RequestKv, selection: KvSelection, sampled: Sampled) -> int:
        return 0

    def interrupt(self, kv: RequestKv) -> int:
        return 0


class RecheckView(FullView):
    """Measures the drift of an answer that exists already, by sampling its tokens again during prefill.

    `bench quality` needs this for `reselect`, which computes no token twice and so reports no drift itself.
    """

    def __init__(self, prompt_length: int, masks: Sequence[bytes]) -> None:
        self._drift = DriftTracker()
        self._drift.remember(prompt_length - 1, masks)

    @property
    def metrics(self) -> PartialMetrics:
        return self._drift.metrics

    def first_uncached(self, num_tokens: int) -> int:
        return self._drift.first_unchecked(default=num_tokens - 1)

    def select(self, kv: RequestKv, end: int, num_tokens: int) -> KvSelection:
        return KvSelection(rechecks=self._drift.unchecked_before(end))

    def advance(self, kv: RequestKv, selection: KvSelection, sampled: Sampled) -> int:
        self._drift.check(selection.rechecks, sampled.rechecked, sampled.tokens)
        return 0
