"""Sampling is the back end's job, so that logits never have to leave the device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

from paceline.backends.handles import (
    ActivationsT_contra,
    KvCacheT_contra,
)
from paceline.backends.sampling import Logprobs, Rankings, SampleBatch, Verified
from paceline.backends.segments import Ints, TreeSlots


class SamplingOps(Protocol[ActivationsT_contra, KvCacheT_contra]):
    """Picks tokens from logits, and verifies draft trees."""

    def sample(
        self, logits: ActivationsT_contra, vocab_size: int, batch: SampleBatch, count: int, spread: float
    ) -> Rankings:
        """Ranks the first `vocab_size` tokens by their noisy scores, for each row of the batch.

        With a `spread` of zero, a ranking holds only the winner, which is an exact sample.

        A drafter gives a positive `spread`, to learn which other tokens the target might sample. A ranking then holds
        up to `count` tokens, with their probabilities under softmax(score / spread). Tokens that are more than ten
        spreads behind the winner are left out.
        """

    def start_sample(
        self, logits: ActivationsT_contra, vocab_size: int, batch: SampleBatch, count: int, spread: float
    ) -> Callable[[], Rankings]:
        """Queues `sample`, and returns a function that waits for it."""
        rankings = self.sample(logits, vocab_size, batch, count, spread)
        return lambda: rankings

    def verify(
        self,
        logits: ActivationsT_contra,
        vocab_size: int,
        batch: SampleBatch,
        caches: Sequence[KvCacheT_contra],
        slots: TreeSlots,
        window_caches: Sequence[KvCacheT_contra] = (),
    ) -> Callable[[], Verified]:
        """Walks down each request's tree for as long as it holds the tokens that are sampled.

        The KV of the accepted nodes is moved to the first slots of the tree, which in `window_caches` are those of
        `slots.windowed()`. A request has either no row in the batch, or one for ROOT and then one for each node. The
        rows are in the order of the requests.

        Returns a function that waits for the result.
        """

    def logprobs(self, logits: ActivationsT_contra, rows: Ints, tokens: Ints, num_top: int) -> Logprobs:
        """Scores one token in each of these rows of raw logits, and the row's `num_top` most likely tokens."""
