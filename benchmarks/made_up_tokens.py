"""The CUDA back end with made-up samples, so that models with no real weights agree at a stated rate.

All of the back end's own work is still done. Only its results are replaced. The drafter's first choice is right 78% of
the time, and one of its four choices 92%. Its confidences are honest, and it is equally good at any depth and context.
A partial step gives another token than a full one would at a stated rate too, which is its drift.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy

import numpy as np
from torch import Tensor

from paceline.backends.cuda.backend import CudaBackend
from paceline.backends.cuda.grower import CudaGrower
from paceline.backends.cuda.verification import Verification
from paceline.backends.growth import DraftProgram, DraftTexts, Expansion, Growth
from paceline.backends.reference_sampler import follow
from paceline.backends.sampling import Rankings, SampleBatch, Verified
from paceline.backends.segments import ROOT, Ints, TreeSlots, ints
from paceline.bench.made_up_texts import MadeUpTexts

ACCEPTANCE = 0.78
_NUM_TEXTS = 256  # A request's seed chooses its text.
_TEXT_TOKENS = 2048  # after which the probabilities repeat
_NUM_RANKS = 5  # the drafter's four choices, and any other token


class MadeUpBackend(CudaBackend):
    drift = 0.0

    def __init__(self, acceptance: float = ACCEPTANCE) -> None:
        super().__init__()
        self.make_up_texts(acceptance)

    def make_up_texts(self, acceptance: float) -> None:
        rng = np.random.default_rng(0)
        places = tuple(np.indices((_NUM_TEXTS, _TEXT_TOKENS)))
        texts = MadeUpTexts(_NUM_TEXTS, acceptance, rng)
        self._probs, self._true_ranks = texts.probs(*places).astype(np.float32), texts.tokens(*places)
        # A token's id is its rank plus a random number. Otherwise prompt lookup would find repeats everywhere.
        self._first_tokens = rng.integers(2**30, size=self._true_ranks.shape)
        self._drift_draws = rng.random(self._true_ranks.shape)

    def aside(self) -> AbstractContextManager[None]:
        """Surrounds work that a real engine does not do."""
        return nullcontext()

    def new_grower(self, model: DraftProgram) -> CudaGrower:
        return _MadeUpGrower(self, model)

    def sample(self, logits: Tensor, vocab_size: int, batch: SampleBatch, count: int, spread: float) -> Rankings:
        with self.aside():
            rankings = self.rankings(batch, vocab_size, count) if spread else self._samples(batch, vocab_size)
        super().sample(logits, vocab_size, batch, count, spread)
        return rankings

    def verify(
        self,
        logits: Tensor,
        vocab_size: int,
        batch: SampleBatch,
        caches: Sequence[Tensor],
        slots: TreeSlots,
        window_caches: Sequence[Tensor] = (),
    ) -> Verification:
        real = super().verify(logits, vocab_size, batch, caches, slots, window_caches)
        with self.aside():
            tokens = self._samples(batch, vocab_size).tokens[:, 0]
            is_partial = np.array([table.num_skipped_slots > 0 for table in slots.tables])[batch.requests]
            drifts = is_partial & (self._drift_draws[self._places(batch, vocab_size)[0]] < self.drift)
            verified = follow(batch, (tokens + drifts) % vocab_size)
        return _MadeUpVerification(real, verified)

    def rankings(self, batch: SampleBatch, vocab_size: int, count: int) -> Rankings:
        """Returns the drafter's choices."""
        places, first_tokens = self._places(batch, vocab_size)
        return Rankings(first_tokens[:, None] + np.arange(count), self._probs[places][:, :count])

    def _samples(self, batch: SampleBatch, vocab_size: int) -> Rankings:
        """Returns the target's tokens."""
        places, first_tokens = self._places(batch, vocab_size)
        return Rankings((first_tokens + self._true_ranks[places])[:, None], np.ones((len(first_tokens), 1), np.float32))

    def _places(self, batch: SampleBatch, vocab_size: int) -> tuple[tuple[Ints, Ints], Ints]:
        seeds, positions = ints([(state.seed % _NUM_TEXTS, state.position) for state in batch.states])[batch.requests].T
        if outcome := batch.following:
            positions += (outcome.verification.verified.tokens >= 0).sum(1)[outcome.requests[batch.requests]]
        places = seeds, (positions + batch.depths) % _TEXT_TOKENS
        return places, self._first_tokens[places] % (vocab_size - _NUM_RANKS)


class _MadeUpVerification(Verification):
    def __init__(self, real: Verification, verified: Verified) -> None:
        super().__init__(real.device, real.table)
        self.verified = verified

    def __call__(self) -> Verified:
        super().__call__()
        return self.verified


class _MadeUpGrower(CudaGrower):
    def __init__(self, backend: MadeUpBackend, model: DraftProgram) -> None:
        super().__init__(backend._device, model, model.program(backend))
        self._backend = backend

    def start(
        self, growth: Growth, texts: DraftTexts, root_outputs: Sequence[Tensor], levels: int, width: int
    ) -> Callable[[], None]:
        with self._backend.aside():
            discarded = deepcopy(growth)
        wait = super().start(discarded, texts, root_outputs, levels, width)
        with self._backend.aside():
            requests = np.arange(len(growth.tokens))
            if root_outputs:
                self._attach(growth, texts, Expansion(requests, np.full_like(requests, ROOT)))
            for _ in range(levels):
                expansion = growth.select(width)
                growth.assign_slots(expansion)
                self._attach(growth, texts, expansion)
        return wait

    def _attach(self, growth: Growth, texts: DraftTexts, expansion: Expansion) -> None:
        batch = growth.sample_batch(expansion, texts)
        growth.attach(expansion, self._backend.rankings(batch, texts.vocab_size, growth.branches))
