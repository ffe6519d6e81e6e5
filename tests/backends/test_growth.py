"""A back end's grower against the methods of `Growth`, which define a level, run a pass at a time."""

from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch

from paceline.backends.growth import (
    CALIBRATION_POINTS,
    SPREAD,
    UNEXPANDED,
    AttentionGroup,
    DraftProgram,
    DraftTexts,
    Expansion,
    Growth,
    StopRule,
)
from paceline.backends.program import Outputs, Rows
from paceline.backends.reference import ReferenceBackend
from paceline.backends.sampling import SamplerSettings, SamplerState
from paceline.backends.segments import ROOT, PageTable, Segment, SegmentBatch, ints, shared_table
from paceline.backends.shapes import KvShape, LinearShape, Rope

VOCAB, HIDDEN, HEADS, DIM, BRANCHES = 40, 32, 2, 16, 3
PROMPTS = [[5, 6, 7], list(range(14)), [9] * 20]  # the second tree crosses into a new page
SETTINGS = [
    SamplerSettings(),
    SamplerSettings(temperature=0.8, top_k=9),
    SamplerSettings(temperature=1.0, frequency_penalty=1.5, repetition_penalty=1.3),
]


class Drafter:
    """One attention layer. With `takes_hidden_states`, a row also gets its parent's output, as in EAGLE-3."""

    def __init__(self, ops, takes_hidden_states):
        generator = torch.Generator().manual_seed(1)

        def linear(outputs, inputs, gain=1.0):
            rows = gain * torch.randn(outputs, inputs, generator=generator) / inputs**0.5
            return ops.new_linear(LinearShape(outputs, inputs, "float32"), [rows])

        self.ops, self.hidden_size = ops, HIDDEN * takes_hidden_states
        self.table, self.head = linear(VOCAB, HIDDEN, 5), linear(VOCAB, HIDDEN, 2)
        self.qkv, self.output = linear((HEADS + 2) * DIM, HIDDEN + self.hidden_size), linear(HIDDEN, HEADS * DIM, 2)
        self.attention = ops.new_attention(scale=0.3, rope=Rope((0.5,) * (DIM // 2)), query_norm=None, key_norm=None)
        self.group = AttentionGroup(ops.new_cache(KvShape(1, 1, DIM, "float32"), 9), HEADS, None)
        tables = [shared_table([index, 8 - index, 3 + index]) for index in range(len(PROMPTS))]
        lengths = ints(list(map(len, PROMPTS)))
        samplers = [
            SamplerState(settings, 7, prompt, VOCAB) for settings, prompt in zip(SETTINGS, PROMPTS, strict=True)
        ]
        self.texts = DraftTexts(list(map(PageTable, tables)), samplers, lengths, lengths, VOCAB)
        prefills = [
            Segment(prompt, range(len(prompt)), len(prompt), table, logit_rows=1)
            for prompt, table in zip(PROMPTS, tables, strict=True)
        ]
        self.root_outputs = self.run(SegmentBatch.of(prefills), np.zeros((lengths.sum(), HIDDEN), np.float32))

    def program(self, ops, rows, *hidden_states):
        x = ops.embed(self.table, rows.token_ids)
        qkv = ops.linear(ops.join_columns([x, *hidden_states]) if hidden_states else x, self.qkv)
        x = ops.linear(ops.attend(qkv, rows.plans[0], 0, self.attention), self.output, residual=x)
        x = ops.take_rows(x, rows.logit_rows)
        return Outputs([ops.linear(x, self.head), *[x] * len(hidden_states)])

    def run(self, segments, hidden_states):
        rows = Rows(
            segments.token_ids, segments.logit_rows, [self.ops.plan(self.group.cache, segments, num_heads=HEADS)]
        )
        inputs = [self.ops.from_host(hidden_states)] if self.hidden_size else []
        return self.program(self.ops, rows, *inputs).of_logit_rows

    def grow(self, growth, levels, width, rule=None):
        model = DraftProgram(lambda ops: partial(self.program, ops), [self.group], self.hidden_size)
        return self.ops.new_grower(model).grow(growth, self.texts, self.root_outputs, levels, width, rule)

    def grow_by_steps(self, growth, levels, width, rule=None):
        hidden_states = np.zeros((*growth.tokens.shape, HIDDEN), np.float32)
        expansion = Expansion(np.arange(len(PROMPTS)), np.full(len(PROMPTS), ROOT))
        outputs, level_rows = self.root_outputs, []
        while True:
            batch = growth.sample_batch(expansion, self.texts)
            growth.attach(expansion, self.ops.sample(outputs[0], VOCAB, batch, BRANCHES, SPREAD))
            if self.hidden_size:
                hidden_states[expansion] = self.ops.to_host(outputs[1])
            if len(level_rows) == levels or not len((expansion := growth.select(width, rule)).nodes):
                return level_rows
            level_rows.append(len(expansion.nodes))
            inputs = hidden_states[expansion.requests, growth.parents[expansion]]
            outputs = self.run(growth.level(expansion, self.texts), inputs)


def new_growth(max_slots=(12, 12, 12), max_depths=(9, 9, 9)):
    calibration = np.sort(np.random.default_rng(0).random((len(PROMPTS), 2, CALIBRATION_POINTS)))
    growth = Growth.start(
        num_seeds=0, branches=BRANCHES, max_slots=ints(max_slots), max_depths=ints(max_depths), calibration=calibration
    )
    growth.probs[:, ROOT] = 1.0, 0.6, 1.4
    return growth


def assert_same(actual, expected):
    for name in "tokens", "parents", "depths", "slots", "num_slots":
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name), name)
    for name in "confidences", "probs":
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), atol=2e-3, err_msg=name)


@pytest.mark.parametrize(
    ("takes_hidden_states", "levels", "width", "limits"),
    [(False, 3, 1, {}), (True, 3, 2, {}), (False, 3, 4, {"max_slots": (0, 5, 12), "max_depths": (9, 9, 2)})],
)
def test_the_trees_are_those_of_the_definition(backend, takes_hidden_states, levels, width, limits):
    if isinstance(backend, ReferenceBackend):
        pytest.skip("the reference back end runs the definition itself")
    actual, expected = new_growth(**limits), new_growth(**limits)
    Drafter(backend, takes_hidden_states).grow(actual, levels, width)
    Drafter(ReferenceBackend(), takes_hidden_states).grow_by_steps(expected, levels, width)
    assert expected.num_slots.max() >= levels
    assert_same(actual, expected)


@pytest.mark.parametrize("level_cost", [0.02, 0.15])
def test_a_rule_narrows_and_ends_the_levels(native, level_cost):
    rule = StopRule(
        0.05 * np.arange(30), level_cost + 0.04 * np.arange(13), np.array([[0.9, 0.05, 0], [0.4, 0.2, 0.1]])
    )
    actual, expected = new_growth(), new_growth()
    level_rows = Drafter(native, True).grow(actual, 9, 4, rule)
    assert level_rows == Drafter(native, True).grow_by_steps(expected, 9, 4, rule)
    assert 0 < len(level_rows) < 9
    assert level_rows[-1] < 4 * len(PROMPTS)
    assert_same(actual, expected)


@pytest.mark.parametrize(
    ("field", "index", "value", "message"),
    [
        ("parents", (0, 1), 1, "precede its child"),
        ("slots", (1, 0), 0, "never assigned"),
        ("slots", (1, ROOT), UNEXPANDED, "slot of ROOT"),
        ("max_slots", 2, 13, "slots"),
        ("num_slots", 2, -1, "slots"),
    ],
)
def test_native_code_refuses_a_broken_tree(native, field, index, value, message):
    drafter, growth = Drafter(native, False), new_growth()
    broken = deepcopy(growth)
    getattr(broken, field)[index] = value
    with pytest.raises(ValueError, match=message):
        drafter.grow(broken, 2, 2)
    assert drafter.grow(growth, 2, 2) == [6, 6]
