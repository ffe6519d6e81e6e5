"""The CUDA back end with made-up samples, so that models with no real weights agree at a stated rate.

All of the back end's own work is still done. One more kernel then replaces the sampler's results, inside the same
graphs, so the host does nothing more. The drafter's first choice is right 78% of the time, and one of its four choices
92%. Its confidences are honest, and it is equally good at any depth and context. A partial step gives another token
than a full one would at a stated rate too, which is its drift.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from paceline.backends.cuda.backend import CudaBackend
from paceline.backends.cuda.kernels import sampling
from paceline.backends.cuda.kernels.draws import DRAW_FIELDS, KEY_LOW, REQUEST, REQUEST_FIELDS, Draws
from paceline.backends.cuda.kernels.sampling import position_of
from paceline.backends.cuda.messages import Message, words
from paceline.backends.cuda.seat_table import CudaSeatTable
from paceline.backends.noise import seed_key
from paceline.backends.rounds.table import Committed, Verification
from paceline.backends.sampling import Rankings, SampleBatch
from paceline.backends.segments import Ints, ints
from paceline.bench.made_up_texts import MadeUpTexts

ACCEPTANCE = 0.78
_NUM_TEXTS = tl.constexpr(256)  # Each of the first seeds has its own. Any other's key chooses one.
_TEXT_TOKENS = tl.constexpr(2048)  # after which the probabilities repeat
_NUM_CHOICES = tl.constexpr(4)  # of the drafter; the next rank stands for any other token


class MadeUpSamples:
    """Defines the samples. Each array is [texts, positions]."""

    def __init__(self, acceptance: float) -> None:
        rng = np.random.default_rng(0)
        places = tuple(np.indices((_NUM_TEXTS.value, _TEXT_TOKENS.value)))
        texts = MadeUpTexts(_NUM_TEXTS.value, acceptance, rng)
        self.probs, self.true_ranks = texts.probs(*places).astype(np.float32), texts.tokens(*places)
        # A token's id is its rank plus a random number. Otherwise prompt lookup would find repeats everywhere.
        self.first_tokens = rng.integers(2**30, size=self.true_ranks.shape)
        self.drift_draws = rng.random(self.true_ranks.shape)

    def rankings(self, batch: SampleBatch, vocab_size: int, count: int, spread: float, drifts: Any = 0.0) -> Rankings:
        """With a `spread` they are the drafter's. `drifts` has the rate of each of the batch's rows."""
        seeds = [one.seed if 0 <= one.seed < _NUM_TEXTS.value else seed_key(one.seed) for one in batch.states]
        texts = ints([seed % _NUM_TEXTS.value for seed in seeds])[batch.requests]
        positions = ints([state.position for state in batch.states])[batch.requests] + batch.depths
        places = texts, positions % _TEXT_TOKENS.value
        first_tokens: Ints = self.first_tokens[places] % (vocab_size - _NUM_CHOICES.value - 1)
        if spread:
            return Rankings(first_tokens[:, None] + np.arange(count), self.probs[places][:, :count])
        tokens = first_tokens + self.true_ranks[places] + (self.drift_draws[places] < drifts)
        return Rankings(tokens[:, None], np.ones((len(tokens), 1), np.float32))


class MadeUpBackend(CudaBackend):
    drift = 0.0

    def __init__(self) -> None:
        super().__init__()
        samples, keys = MadeUpSamples(ACCEPTANCE), ints([seed_key(seed) % 2**32 for seed in range(_NUM_TEXTS.value)])
        arrays = keys, samples.first_tokens, samples.true_ranks, samples.probs, samples.drift_draws
        self._rank = partial(_made_up_rank, [self._device.upload(np.ascontiguousarray(one)) for one in arrays])

    def new_seat_table(self, num_seats: int, max_length: int, vocab_size: int) -> CudaSeatTable:
        return _DriftingTable(self, num_seats, max_length, vocab_size)


def drift_rates(drift: float, verification: Verification) -> np.ndarray:
    return drift * np.array([table.num_skipped_slots > 0 for table in verification.slots.tables])


class _DriftingTable(CudaSeatTable):
    def __init__(self, backend: MadeUpBackend, num_seats: int, max_length: int, vocab_size: int) -> None:
        self._backend = backend
        self._drifts = Message(backend._device, 1 + num_seats)  # A verification's first request is its padding.
        self._drifts.values.zero_()
        rank = partial(backend._rank, drifts=self._drifts.values)
        super().__init__(backend._device, rank, num_seats, max_length, vocab_size)

    def verify(self, logits: Tensor, verification: Verification, *caches: Sequence[Tensor]) -> Callable[[], Committed]:
        if self._backend.drift:
            self._drifts.send([words([0]), drift_rates(self._backend.drift, verification)])
        return super().verify(logits, verification, *caches)


def _made_up_rank(
    arrays: Sequence[Tensor],
    logits: Tensor,
    vocab_size: int,
    batch: Draws,
    count: int,
    spread: float,
    drifts: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    rankings = sampling.rank(logits, vocab_size, batch, count, spread)
    _make_up[(len(batch.draws),)](
        *arrays, drifts, batch.requests, batch.draws, *rankings, vocab_size, count, spread > 0
    )
    return rankings


@triton.jit
def _make_up(
    keys, first_tokens, true_ranks, made_up_probs, drift_draws, drifts, requests, draws, tokens, probs, vocab_size,
    COUNT: tl.constexpr, IS_DRAFT: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0).to(tl.int64)
    draw = draws + index * DRAW_FIELDS
    request = requests + tl.load(draw + REQUEST) * REQUEST_FIELDS
    key, seed = tl.load(request + KEY_LOW).to(tl.int64), tl.arange(0, _NUM_TEXTS)
    text = tl.max(tl.where(tl.load(keys + seed) == key, seed, -1), 0)
    place = tl.where(text < 0, key % _NUM_TEXTS, text) * _TEXT_TOKENS + position_of(request, draw) % _TEXT_TOKENS
    token = tl.load(first_tokens + place) % (vocab_size - _NUM_CHOICES - 1)
    if IS_DRAFT:
        rank = tl.arange(0, _NUM_CHOICES)
        tl.store(tokens + index * COUNT + rank, token + rank, rank < COUNT)
        tl.store(probs + index * COUNT + rank, tl.load(made_up_probs + place * _NUM_CHOICES + rank), rank < COUNT)
    else:
        if drifts is not None:
            drift = tl.load(drifts + tl.load(draw + REQUEST)).to(tl.float64, bitcast=True)
            token += (tl.load(drift_draws + place) < drift).to(tl.int64)
        tl.store(tokens + index * COUNT, token + tl.load(true_ranks + place))
