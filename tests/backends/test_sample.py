"""Every back end's sampler, against transformers' logit processors and the definition of the noise."""

import math

import numpy as np
import pytest
import torch
from transformers.generation import logits_process as oracle

from paceline.backends.noise import gumbel_noise, noise_key
from paceline.backends.protocol import SampleSpec

VOCAB = 500


def oracle_scores(logits, sample_spec):
    scores = torch.tensor(logits[None, :VOCAB])
    for token, bias in sample_spec.bias.items():
        scores[0, token] += bias
    history = torch.tensor([list(sample_spec.repeated)], dtype=torch.long)
    scores = oracle.RepetitionPenaltyLogitsProcessor(sample_spec.repetition_penalty)(history, scores)
    for token, penalty in sample_spec.penalties.items():
        scores[0, token] -= penalty
    scores = scores.double()
    if sample_spec.allowed:
        bits = int.from_bytes(sample_spec.allowed, "little")
        scores[0, [token for token in range(VOCAB) if not bits >> token & 1]] = -math.inf
    if sample_spec.temperature == 0:
        return scores[0].numpy()
    warpers = [oracle.TemperatureLogitsWarper(sample_spec.temperature), oracle.MinPLogitsWarper(sample_spec.min_p)]
    for warper in [
        *warpers,
        oracle.TopKLogitsWarper(sample_spec.top_k or VOCAB),
        oracle.TopPLogitsWarper(sample_spec.top_p),
    ]:
        scores = warper(history, scores)
    return (scores[0].numpy() + gumbel_noise(sample_spec.noise_key, VOCAB)) * sample_spec.temperature


def random_draws(random, count):
    def some_tokens():
        return random.choice(VOCAB, random.choice([0, 100]), replace=False).tolist()

    return [
        SampleSpec(
            row=row,
            noise_key=noise_key(row, 5),
            temperature=float(random.choice([0, 0.3, 1, 2.5])),
            top_k=int(random.choice([0, 0, 1, 5, VOCAB])),
            top_p=float(random.choice([1, 1, 0.95, 0.5, 0.01])),
            min_p=float(random.choice([0, 0, 0.1, 1])),
            bias={token: float(random.choice([-math.inf, 2])) for token in some_tokens()},
            repeated=some_tokens(),
            repetition_penalty=float(random.choice([0.5, 1.5])),
            penalties={token: float(random.choice([-2, 2])) for token in some_tokens()},
            allowed=random.bytes(random.choice([0, 63])),
        )
        for row in range(count)
    ]


@pytest.fixture(scope="module")
def cases():
    """Logits, a SampleSpec for each row, and the oracle's scores for it. All back ends share them."""
    random = np.random.default_rng(0)
    logits = (random.standard_normal((300, VOCAB + 12)) * 3).astype(np.float32)
    logits[:, VOCAB:] = 100  # padding, never to be chosen
    sample_specs = random_draws(random, len(logits))
    return logits, sample_specs, [oracle_scores(logits[spec.row], spec) for spec in sample_specs]


def test_tokens_and_shares_match_the_oracle(backend, cases):
    logits, sample_specs, expected_scores = cases
    winners = backend.sample(backend.from_host(logits), VOCAB, sample_specs)
    rankings = backend.sample(backend.from_host(logits), VOCAB, sample_specs, 3, 0.7)
    for scores, winner, ranking in zip(expected_scores, winners, rankings, strict=True):
        best = [token for token in np.argsort(-scores)[:3] if scores[token] > scores.max() - 7]
        shares = np.exp((scores - scores.max()) / 0.7)
        assert winner == [(best[0], 1.0)]
        assert [token for token, _ in ranking] == best
        assert [share for _, share in ranking] == pytest.approx(shares[best] / shares.sum(), abs=0.01)


@pytest.mark.parametrize("keys", [lambda n: noise_key(n, 9), lambda n: noise_key(9, n)], ids=["seeds", "positions"])
def test_samples_follow_the_softmax(backend, keys):
    logits = np.linspace(0, 3, 20, dtype=np.float32)[None]
    sample_specs = [SampleSpec(0, keys(n), temperature=0.8) for n in range(4000)]
    counts = np.bincount([ranking[0][0] for ranking in backend.sample(backend.from_host(logits), 20, sample_specs)])
    expected = np.exp(logits[0].astype(np.float64) / 0.8)
    expected *= len(sample_specs) / expected.sum()
    assert ((counts - expected) ** 2 / expected).sum() < 43.8  # chi-square with 19 degrees of freedom, at p = 0.001


def test_the_noise_is_gumbel_and_unrelated_across_tokens_and_positions():
    from scipy import stats  # only here, since `make gpu-check` has none

    here, next_position = gumbel_noise(noise_key(0, 0), 50_000), gumbel_noise(noise_key(0, 1), 50_000)
    assert stats.kstest(here, "gumbel_r").pvalue > 0.001
    assert abs(np.corrcoef(here, next_position)[0, 1]) < 0.02
    assert abs(np.corrcoef(here[1:], here[:-1])[0, 1]) < 0.02


def test_the_noise_stays_as_released():
    assert noise_key(1, 2) == 13608149317741381227
    assert gumbel_noise(noise_key(1, 2), 3) == pytest.approx([1.36800924, 2.98428851, 0.73465114])


@pytest.mark.parametrize("temperature", [0.0, 1e-30, 5e-324, 1.0])
def test_extreme_rows(backend, temperature):
    logits = np.array([[0, 90, np.nan], [np.nan] * 3, [-np.inf] * 3, [0, np.inf, 1]], dtype=np.float32)
    sample_specs = [SampleSpec(row, 1, temperature, top_k=2, top_p=0.9, min_p=0.01) for row in range(4)]
    assert backend.sample(backend.from_host(logits), 3, sample_specs) == [[(1, 1.0)], [], [], []]
