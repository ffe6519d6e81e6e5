"""Sampling is the back end's job, so that logits never have to leave the device."""

from __future__ import annotations

from typing import Protocol

from paceline.backends.handles import (
    ActivationsT,
    KvCacheT_contra,
)
from paceline.backends.rounds.table import SeatTable
from paceline.backends.sampling import Logprobs, Rankings, SampleBatch
from paceline.backends.segments import Ints


class SamplingOps(Protocol[ActivationsT, KvCacheT_contra]):
    """Picks tokens from logits, and verifies draft trees."""

    def sample(self, logits: ActivationsT, vocab_size: int, batch: SampleBatch, count: int, spread: float) -> Rankings:
        """Ranks the first `vocab_size` tokens by their noisy scores, for each row of the batch.

        With a `spread` of zero, a ranking holds only the winner, which is an exact sample.

        A drafter gives a positive `spread`, to learn which other tokens the target might sample. A ranking then holds
        up to `count` tokens, with their probabilities under softmax(score / spread). Tokens that are more than ten
        spreads behind the winner are left out.
        """

    def new_seat_table(
        self, num_seats: int, max_length: int, vocab_size: int
    ) -> SeatTable[ActivationsT, KvCacheT_contra]:
        """Returns an empty table, through which an engine drafts and verifies."""

    def seat_table_bytes(self, num_seats: int, max_length: int) -> int:
        """Returns the memory to set aside for a table. A host's takes memory only as its texts grow."""
        return 0

    def logprobs(self, logits: ActivationsT, rows: Ints, tokens: Ints, num_top: int) -> Logprobs:
        """Scores one token in each of these rows of raw logits, and the row's `num_top` most likely tokens."""
