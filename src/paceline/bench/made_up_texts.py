"""Stands in for a target and its drafter, wherever only their rate of agreement matters."""

import numpy as np

from paceline.backends.segments import Floats, Ints

# The drafter's second, third and fourth choices get these shares of the probability that its first choice leaves.
# The shares are those of SmolLM2's 135M drafting for its 1.7B.
_RUNNER_UP_SHARES = (0.38, 0.17, 0.1)
# A text has easy and hard stretches. Beta distributions give each stretch's mean acceptance, and then each token's. The
# lower a concentration is, the more of its draws are near 0 or near 1.
_STRETCH_TOKENS = 16
_STRETCH_CONCENTRATION = 8.0
_TOKEN_CONCENTRATION = 2.0
_TOKENS_PER_EXTENSION = 512


class MadeUpTexts:
    """A batch's outputs, and a drafter's opinion of them. A token's id is its rank among the drafter's choices."""

    def __init__(self, num_requests: int, acceptance: float, rng: np.random.Generator) -> None:
        self._acceptance = acceptance
        self._rng = rng
        self._probs = np.empty((num_requests, 0, 1 + len(_RUNNER_UP_SHARES)))
        self._tokens = np.empty((num_requests, 0), np.int64)

    def probs(self, requests: Ints, positions: Ints) -> Floats:
        """Returns the probability that each of the drafter's choices is right."""
        self._extend_past(positions.max())
        return self._probs[requests, positions]

    def tokens(self, requests: Ints, positions: Ints) -> Ints:
        """Returns the target's tokens. One that the drafter has not chosen has the rank after its last choice."""
        self._extend_past(positions.max())
        return self._tokens[requests, positions]

    def _extend_past(self, position: int) -> None:
        while self._tokens.shape[1] <= position:
            means = np.full((len(self._tokens), _TOKENS_PER_EXTENSION // _STRETCH_TOKENS), self._acceptance)
            stretches = self._sample_beta(means, _STRETCH_CONCENTRATION).repeat(_STRETCH_TOKENS, 1)
            first = self._sample_beta(stretches, _TOKEN_CONCENTRATION)[..., None]
            probs = np.concatenate([first, np.minimum(first, (1 - first) * _RUNNER_UP_SHARES)], axis=2)
            tokens = (probs.cumsum(2) < self._rng.random(first.shape)).sum(2)
            self._probs = np.concatenate([self._probs, probs], axis=1)
            self._tokens = np.concatenate([self._tokens, tokens], axis=1)

    def _sample_beta(self, means: Floats, concentration: float) -> Floats:
        means = means.clip(0.001, 0.999)
        return self._rng.beta(means * concentration, (1 - means) * concentration)
