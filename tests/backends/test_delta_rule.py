"""The gated delta rule on every back end, against a float64 recurrence over each row's whole path."""

from functools import cache

import numpy as np
import pytest
import torch

from paceline.backends.host import HostBackend
from paceline.backends.rounds.choice import NUM_BUCKETS, NUM_SOURCES, Choice, Corrections
from paceline.backends.rounds.table import Verification
from paceline.backends.rounds.tree import Node, Source, TreeBatch
from paceline.backends.sampling import SamplerSettings, SamplerState
from paceline.backends.segments import (
    PageTable,
    Recurrence,
    Segment,
    SegmentBatch,
    TreeSlots,
    ints,
    shared_table,
)
from paceline.backends.shapes import DeltaNetShape, KvShape
from tests.backends.test_conformance import normal, visible_rows

SHAPE = DeltaNetShape(num_key_heads=1, num_value_heads=2, key_dim=6, value_dim=35, conv_width=4)
CONV, RATES, BIASES = normal(SHAPE.num_channels, 4), np.float32([0.02, 0.3]), np.float32([-1, 0.5])
CONTEXT, PARENTS, PAGES = 20, [-1, -1, 0, 2, 1, 3, 0], [2, 1]


def expected_output(inputs):
    """That of the last of these rows, which are a whole text."""
    return recurrence_over(inputs.astype(np.float64).tobytes())


@cache  # Every back end is given the same texts.
def recurrence_over(data):
    inputs = np.frombuffer(data).reshape(-1, SHAPE.input_width)
    padded = np.vstack([np.zeros((3, SHAPE.num_channels)), inputs[:, : SHAPE.num_channels]])
    states = np.zeros((2, 6, 35))
    for row, (*_, b0, b1, a0, a1) in enumerate(inputs):
        mixed = (padded[row : row + 4] * CONV.T).sum(0)
        query, key, *values = np.split(mixed / (1 + np.exp(-mixed)), [6, 12, 47])
        query, key = (vector / np.sqrt(vector @ vector + 1e-6) for vector in (query, key))
        for head, (b, a) in enumerate([(b0, a0), (b1, a1)]):
            states[head] *= np.exp(-RATES[head] * np.logaddexp(0, a + BIASES[head]))
            states[head] += np.outer(key, (values[head] - key @ states[head]) / (1 + np.exp(-b)))
    return (query @ states).ravel() / np.sqrt(6)


class Layer:
    """The second of two layers."""

    def __init__(self, backend, input_format="float32", num_pages=3):
        self.backend = backend
        self.cache = backend.new_cache(KvShape(2, 1, SHAPE.input_width, input_format, holds_inputs=True), num_pages)
        self.states = backend.new_states(SHAPE, 2, 3)
        self.net = backend.new_delta_net(SHAPE, *map(torch.from_numpy, (CONV, RATES, BIASES)))

    def run(self, inputs, end, recurrence, parents=(), pages=PAGES):
        segments = SegmentBatch.of([Segment([0] * len(inputs), [0] * len(inputs), end, shared_table(pages), parents)])
        segments.tables[0].recurrence = recurrence
        plan = self.backend.plan(self.cache, segments, num_heads=1)
        return self.backend.to_host(
            self.backend.delta_rule(self.backend.from_host(inputs), plan, 1, self.net, self.states)
        )


def test_a_tree_commits_nothing_and_its_accepted_path_is_replayed(backend):
    layer, inputs = Layer(backend), normal(CONTEXT + len(PARENTS) + 1, SHAPE.input_width)
    resumed = Recurrence(16, 2)
    actual = [
        *layer.run(inputs[:2], 2, Recurrence(0)),
        *layer.run(inputs[2:18], 18, Recurrence(0, saves={7: 0, 16: 2})),
        *layer.run(inputs[18:23], 23, resumed, PARENTS[:3]),
        *layer.run(inputs[23:27], 27, resumed, PARENTS),  # This extends the tree, as a drafter's next level does.
    ]
    expected = [expected_output(inputs[rows]) for rows in visible_rows(CONTEXT, PARENTS)]
    np.testing.assert_allclose(actual, expected, atol=2e-5)

    table = PageTable(shared_table([0]))  # The full layers have left a page out, as under partial verification.
    table.window, table.num_skipped_slots = PageTable(shared_table(PAGES)), 16
    logits = np.zeros((len(PARENTS) + 1, 9), np.float32)
    logits[[0, 2, 5], [1, 4, 8]] = 1  # A node's token is its index, so the path is 1, 4.
    trees = TreeBatch.of([[Node(token, parent, Source.MODEL, 0.5) for token, parent in enumerate(PARENTS)]])
    seat_table, zero = backend.new_seat_table(1, 32, 9), ints([0])
    seat_table.seat(0, [0], 32, set())
    seat_table.add_trees(zero, trees, zero + 1)
    corrections = Corrections(np.zeros(NUM_SOURCES * (NUM_BUCKETS + 1)), np.zeros((1, NUM_SOURCES)))
    seat_table.choose(Choice(zero, trees.sizes, np.ones(1), corrections, np.zeros(1), np.ones(1, bool)))
    samplers, slots = [SamplerState(SamplerSettings(), 0, [0], 9)], TreeSlots([table], ints([4]))
    verification = Verification(zero, samplers, trees, zero, zero, slots, {})
    seat_table.verify(backend.from_host(logits), verification, [], [layer.cache])()
    text = inputs[[*range(CONTEXT), CONTEXT + 1, CONTEXT + 4, -1]]
    np.testing.assert_allclose(layer.run(text[-1:], 23, resumed)[0], expected_output(text), atol=2e-5)


@pytest.mark.parametrize(("input_format", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.03)])
@pytest.mark.parametrize("num_nodes", [13, 70])
def test_a_prompt_of_several_chunks_and_a_tree_that_may_be_deeper_than_one(backend, input_format, tolerance, num_nodes):
    """Much of the prompt is one token again and again, which makes the chunked form's system as hard as it gets."""
    context, rng = 150, np.random.default_rng(0)
    parents = [int(rng.integers(-1, node)) if node % 23 > 19 or node < 9 else node - 1 for node in range(num_nodes)]
    layer, inputs = Layer(backend, input_format, 14), normal(context + num_nodes, SHAPE.input_width)
    inputs[20:100] = [*inputs[20, :-4], 5, 5, -9, -9]  # Each token overwrites all that it can, and nothing decays.
    pages = range(13, -1, -1)
    actual = [
        *layer.run(inputs[:140], 140, Recurrence(0, saves={128: 1, 80: 0}), pages=pages),
        *layer.run(inputs[140:], len(inputs), Recurrence(80, 0), parents, pages),
    ]
    seen = visible_rows(context, parents)
    for row in *range(0, context, 13), *range(context, len(inputs), 1 + num_nodes // 20):
        expected = expected_output(inputs[seen[row]])
        assert np.linalg.norm(actual[row] - expected) < tolerance * max(np.linalg.norm(expected), 1), row


@pytest.mark.parametrize(("input_format", "precision"), [("float16", 2**-10), ("bfloat16", 2**-7)])
def test_inputs_are_rounded_as_kv_is(backend, input_format, precision):
    """On a GPU, so are the convolved values, which tensor cores multiply."""
    inputs = normal(3, SHAPE.input_width)
    rounded = torch.from_numpy(inputs).to(getattr(torch, input_format)).float().numpy()
    actual = Layer(backend, input_format).run(inputs, 3, Recurrence())
    np.testing.assert_allclose(
        actual[-1], expected_output(rounded), atol=2e-5 if isinstance(backend, HostBackend) else precision
    )


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("state", {"recurrence": Recurrence(0, 3)}),
        ("state", {"recurrence": Recurrence(0, saves={1: -2})}),
        ("a start from 0", {"recurrence": Recurrence(-1)}),
        ("page 3", {"pages": [3]}),
        ("as wide as", {"inputs": normal(2, 5)}),
    ],
)
def test_the_native_code_checks_its_arguments(native, message, arguments):
    defaults = {"inputs": normal(2, SHAPE.input_width), "end": 2, "recurrence": Recurrence()}
    with pytest.raises((ValueError, IndexError), match=message):
        Layer(native).run(**defaults | arguments)
