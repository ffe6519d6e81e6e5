"""Every back end's sampler, against transformers' logit processors and the definition of the noise."""

import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from transformers.generation import logits_process as oracle

from paceline.backends.noise import gumbel_noise, noise_key
from paceline.backends.resident import ResidentArray
from paceline.backends.rounds.choice import NUM_BUCKETS, NUM_SOURCES, Choice, Corrections
from paceline.backends.rounds.table import Verification
from paceline.backends.rounds.tree import Node, Source, TreeBatch
from paceline.backends.sampling import SampleBatch, SamplerSettings, SamplerState
from paceline.backends.segments import NO_TOKEN, ROOT, PageTable, Segment, SegmentBatch, TreeSlots, ints, shared_table
from paceline.backends.shapes import KvShape
from tests.backends.batches import chain_batch

VOCAB = 500
PATH = 3  # the draft tokens before each row


@dataclass
class Case:
    settings: SamplerSettings
    seed: int
    prompt: list[int] = field(default_factory=list)
    output: list[int] = field(default_factory=list)
    path: list[int] = field(default_factory=lambda: [0] * PATH)
    bias: dict[int, float] = field(default_factory=dict)
    end_tokens: frozenset[int] = frozenset()
    mask: bytes = b""

    def state(self, vocab_size=VOCAB):
        state = SamplerState(self.settings, self.seed, self.prompt, vocab_size, self.bias, self.end_tokens)
        state.commit(self.output)
        return state


def batch_of(cases, states, rows=None):
    """Each row follows a path through a tree whose first node is a decoy."""
    count = len(cases)
    return SampleBatch(
        states=states,
        tokens=ints([[7, *case.path] for case in cases]),
        parents=ints([[ROOT, ROOT, *range(1, PATH)]] * count),
        rows=np.arange(count) if rows is None else ints(rows),
        requests=np.arange(count),
        nodes=np.full(count, PATH),
        depths=np.full(count, PATH),
        masks={row: case.mask for row, case in enumerate(cases) if case.mask},
    )


def sample(backend, logits, cases, count=1, spread=0.0, rows=None, vocab_size=VOCAB):
    batch = batch_of(cases, [case.state(vocab_size) for case in cases], rows)
    return backend.sample(backend.from_host(logits), vocab_size, batch, count, spread)


def oracle_scores(logits, case, vocab_size=VOCAB):
    settings, generated = case.settings, case.output + case.path
    position = len(case.prompt) + len(generated)
    scores = torch.tensor(logits[None, :vocab_size])
    banned = dict.fromkeys(case.end_tokens if position < settings.min_end_position else (), -math.inf)
    for token, bias in (case.bias | banned).items():
        scores[0, token] += bias
    history = torch.tensor([case.prompt + generated])
    scores = oracle.RepetitionPenaltyLogitsProcessor(settings.repetition_penalty)(history, scores)
    for token, count in Counter(generated).items():
        scores[0, token] -= settings.presence_penalty + settings.frequency_penalty * count
    scores = scores.double()
    if case.mask:
        bits = int.from_bytes(case.mask, "little")
        scores[0, [token for token in range(vocab_size) if not bits >> token & 1]] = -math.inf
    if settings.temperature == 0:
        return scores[0].numpy()
    for warper in [
        oracle.TemperatureLogitsWarper(settings.temperature),
        oracle.MinPLogitsWarper(settings.min_p),
        oracle.TopKLogitsWarper(settings.top_k or vocab_size),
        oracle.TopPLogitsWarper(settings.top_p),
    ]:
        scores = warper(history, scores)
    return (scores[0].numpy() + gumbel_noise(noise_key(case.seed, position), vocab_size)) * settings.temperature


def random_case(random, logits):
    best = np.argsort(-logits[:VOCAB])[:8]  # an edit shows only if it is to a token that could win

    def some_tokens():
        return [*random.choice(best, random.choice([0, 3])).tolist(), *random.choice(VOCAB, 5).tolist()]

    settings = SamplerSettings(
        temperature=float(random.choice([0, 0.3, 1, 2.5])),
        top_k=int(random.choice([0, 0, 1, 5, VOCAB])),
        top_p=float(random.choice([1, 1, 0.95, 0.5, 0.01])),
        min_p=float(random.choice([0, 0, 0.1, 1])),
    )
    case = Case(
        settings, int(random.integers(2**63)) * 2, some_tokens(), some_tokens(), random.choice(best, PATH).tolist()
    )
    case.mask = random.bytes(random.choice([0, 63]))
    if random.random() < 0.7:
        case.bias = {token: float(random.choice([-math.inf, 2])) for token in some_tokens()}
        case.end_tokens = frozenset(some_tokens())
        case.settings = settings._replace(
            repetition_penalty=float(random.choice([0.5, 1, 1.5])),
            presence_penalty=float(random.choice([-2, 0, 2])),
            frequency_penalty=float(random.choice([-0.5, 0, 0.5])),
            min_end_position=len(case.prompt + case.output) + PATH + int(random.choice([0, 1])),
        )
    return case


def assert_ranked_as(scores, tokens, probs):
    best = [token for token in np.argsort(-scores)[: len(tokens)] if scores[token] > scores.max() - 7]
    shares = np.exp((scores - scores.max()) / 0.7)
    assert tokens.tolist() == best + [NO_TOKEN] * (len(tokens) - len(best))
    assert probs[: len(best)] == pytest.approx(shares[best] / shares.sum(), abs=0.01)


@pytest.fixture(scope="module")
def cases():
    """Logits, a case for each row, and the oracle's scores for it. All back ends share them."""
    random = np.random.default_rng(0)
    logits = (random.standard_normal((120, VOCAB + 12)) * 3).astype(np.float32)
    logits[:, VOCAB:] = 100  # padding, never to be chosen
    made = [random_case(random, row) for row in logits]
    return logits, made, list(map(oracle_scores, logits, made))


def test_tokens_and_shares_match_the_oracle(backend, cases):
    logits, made, expected_scores = cases
    for scores, tokens, probs in zip(expected_scores, *sample(backend, logits, made, 3, 0.7), strict=True):
        assert_ranked_as(scores, tokens, probs)
    winners = sample(backend, logits[:30], made[:30])
    assert winners.tokens[:, 0].tolist() == [scores.argmax() for scores in expected_scores[:30]]
    assert (winners.probs == 1).all()


def test_a_vocabulary_of_several_tiles(backend):
    vocab_size = 9000
    logits = (np.random.default_rng(1).standard_normal((4, vocab_size)) * 3).astype(np.float32)
    filters = {"top_k": 40, "top_p": 0.9}, {"top_p": 0.99}, {"top_k": 3000}, {"presence_penalty": -9.0}
    made = [Case(SamplerSettings(2.5, **some), seed, output=[8999]) for seed, some in enumerate(filters)]
    for row, case, tokens, probs in zip(
        logits, made, *sample(backend, logits, made, 4, 0.7, vocab_size=vocab_size), strict=True
    ):
        assert_ranked_as(oracle_scores(row, case, vocab_size), tokens, probs)


@pytest.mark.parametrize("filters", [{"top_p": 0.5}, {"top_p": 0.9, "min_p": 0.2}, {"top_k": 5000, "top_p": 0.3}])
def test_filters_cut_a_flat_row_of_several_tiles_at_the_right_token(backend, filters):
    """Hundreds of tokens lie near the cut. The winner's share of the noisy scores shows how many have passed."""
    vocab_size, case = 9000, Case(SamplerSettings(1.0, **filters), 3)
    logits = (np.random.default_rng(2).standard_normal((1, vocab_size)) / 2).astype(np.float32)
    logits[0, ::7] = -np.inf
    (_,), (probs,) = sample(backend, logits, [case], 1, 1e4, vocab_size=vocab_size)
    assert 1 / probs[0] == pytest.approx(np.isfinite(oracle_scores(logits[0], case, vocab_size)).sum(), abs=3)


@pytest.mark.parametrize(("excess", "num_kept"), [(-1e-3, 40), (-1e-6, 40), (1e-6, 41), (1e-3, 41)])
def test_the_native_top_p_is_exact_where_its_estimate_of_the_mass_cannot_decide(native, excess, num_kept):
    logits = np.random.default_rng(3).standard_normal((1, 333)).astype(np.float32)
    masses = np.sort(np.exp(logits[0].astype(np.float64)))[::-1]
    case = Case(SamplerSettings(1.0, top_p=masses[:40].sum() / masses.sum() * (1 + excess)), 3)
    (tokens,), _ = sample(native, logits, [case], 64, 1e4, vocab_size=333)
    assert set(tokens) - {NO_TOKEN} == set(np.argsort(-logits[0])[:num_kept])


def test_penalties_follow_the_tokens_that_are_committed_between_passes_and_can_be_rewound(backend):
    logits = backend.from_host(np.linspace(0, 1, VOCAB, dtype=np.float32)[None])
    state = SamplerState(SamplerSettings(presence_penalty=2.0), 0, [1], VOCAB)

    def greedy_token(state):
        return int(backend.sample(logits, VOCAB, chain_batch(state, []), 1, 0.0).tokens[0, 0])

    for expected in range(VOCAB - 1, VOCAB - 5, -1):
        assert greedy_token(state) == expected
        state.commit([expected])
    assert greedy_token(state.rewound(3)) == VOCAB - 3
    state.release()
    assert greedy_token(state) == VOCAB - 5


@pytest.mark.parametrize("varies", ["seeds", "positions"])
def test_samples_follow_the_softmax(backend, varies):
    logits, settings = np.linspace(0, 3, 20, dtype=np.float32)[None], SamplerSettings(temperature=0.8)
    made = [Case(settings, n) if varies == "seeds" else Case(settings, 9, [0] * n) for n in range(4000)]
    counts = np.bincount(sample(backend, logits, made, rows=[0] * len(made), vocab_size=20).tokens[:, 0])
    expected = np.exp(logits[0].astype(np.float64) / 0.8)
    expected *= len(made) / expected.sum()
    assert ((counts - expected) ** 2 / expected).sum() < 43.8  # chi-square with 19 degrees of freedom, at p = 0.001


def test_logprobs_are_those_of_a_log_softmax(backend):
    logits = np.random.default_rng(2).standard_normal((5, VOCAB)).astype(np.float32)
    rows, tokens = ints([4, 0, 4]), ints([9, 8, logits[4].argmax()])
    expected = torch.tensor(logits[rows]).double().log_softmax(1)
    for num_top in 0, 3:
        scored = backend.logprobs(backend.from_host(logits), rows, tokens, num_top)
        assert scored.logprobs == pytest.approx(expected[range(3), tokens].numpy(), abs=1e-5)
        assert scored.ranks.tolist() == [
            row.argsort(descending=True).tolist().index(t) + 1 for row, t in zip(expected, tokens, strict=True)
        ]
        assert np.array_equal(np.sort(scored.top_tokens), np.sort(expected.topk(num_top).indices))
        assert scored.top_logprobs == pytest.approx(
            np.take_along_axis(expected.numpy(), scored.top_tokens, 1), abs=1e-5
        )


def test_verification_follows_each_tree_and_moves_the_kv_of_its_path(backend):
    """A slot's value is its number, and with keys of zero a row attends to the mean of the values that it sees."""
    cache = backend.new_cache(KvShape(1, 1, 16, "float32"), 8)
    attention = backend.new_attention(scale=1.0, rope=None, query_norm=None, key_norm=None)
    tables = [shared_table([2 * request + 1, 2 * request]) for request in range(3)]

    def attend(table, start, values):
        qkv = np.zeros((len(values), 48), np.float32)
        qkv[:, 32:] = np.array(values)[:, None]
        segment = Segment(values, values, start + len(values), table)
        plan = backend.plan(cache, SegmentBatch.of([segment]), num_heads=1)
        return backend.to_host(backend.attend(backend.from_host(qkv), plan, 0, attention))[-1, 0]

    for table in tables:
        attend(table, 0, list(range(20)))
    # The token after ROOT and after each node. The third request's logits are spoiled.
    samples = [[2, 9, 4, 9, 5, 6], [7, 9, 9, 9, 9, 9], [1, None, 9, 9, 9, 9]]
    logits = np.array(
        [np.full(10, np.nan) if token is None else np.eye(10)[token] for row in samples for token in row], "f"
    )
    seat_table, seats = backend.new_seat_table(3, 32, 10), np.arange(3)
    for seat in range(3):
        seat_table.seat(seat, [0] * 14, 32, set())
    links = [(1, ROOT), (2, ROOT), (4, 0), (4, 1), (5, 3)]
    trees = TreeBatch.of([[Node(token, parent, Source.MODEL, 0.5) for token, parent in links]] * 3)
    seat_table.add_trees(seats, trees, ints([14] * 3))
    corrections = Corrections(np.zeros(NUM_SOURCES * (NUM_BUCKETS + 1)), np.zeros((3, NUM_SOURCES)))
    seat_table.choose(Choice(seats, trees.sizes, np.ones(3), corrections, np.zeros(1), np.ones(3, bool)))
    samplers = [SamplerState(SamplerSettings(), 0, [0] * 14, 10)] * 3
    slots = TreeSlots(list(map(PageTable, tables)), ints([14] * 3))
    verification = Verification(seats, samplers, trees, 6 * seats, 6 * seats, slots, {})
    committed = seat_table.verify(backend.from_host(logits), verification, [cache], [])()
    assert committed.tokens.tolist() == [[2, 4, 5, 6], [7, -1, -1, -1], [1, -1, -1, -1]]
    assert committed.paths.tolist() == [[1, 3, 4], [ROOT] * 3, [0, ROOT, ROOT]]
    assert attend(tables[0], 17, [0]) == pytest.approx(np.mean([*range(14), 15, 17, 18, 0]))
    assert attend(tables[1], 17, [0]) == pytest.approx(np.mean([*range(17), 0]))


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
    made = [Case(SamplerSettings(temperature, top_k=2, top_p=0.9, min_p=0.01), 1)] * 4
    assert sample(backend, logits, made, vocab_size=3).tokens[:, 0].tolist() == [1, NO_TOKEN, NO_TOKEN, NO_TOKEN]


@pytest.mark.parametrize("top_k", [0, 40])
def test_a_token_gets_the_noise_of_its_noise_id(backend, top_k):
    """So a model whose tokens are in another order samples the same ones. Every second request has no table."""
    rng = np.random.default_rng(0)
    logits, order = rng.normal(size=(6, VOCAB)).astype(np.float32), rng.permutation(VOCAB)
    cases = [Case(SamplerSettings(temperature=1.0, top_k=top_k), seed) for seed in range(6)]
    expected = np.array([oracle_scores(row, case).argmax() for row, case in zip(logits, cases, strict=True)])
    states = [case.state() for case in cases]
    for state in states[::2]:
        state.noise_ids = ResidentArray(order.astype(np.int32))
    logits[::2], expected[::2] = logits[::2, order], order.argsort()[expected[::2]]
    sampled = backend.sample(backend.from_host(logits), VOCAB, batch_of(cases, states), 1, 0.0)
    assert sampled.tokens[:, 0].tolist() == expected.tolist()
