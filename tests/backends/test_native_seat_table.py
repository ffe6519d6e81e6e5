"""The native seat table's boundary, and the cases that the random rounds of test_seat_table.py do not reach."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from paceline.backends.cpu.backend import CpuBackend
from paceline.backends.growth import CALIBRATION_POINTS, Growth
from paceline.backends.reference import ReferenceBackend
from paceline.backends.rounds.choice import NUM_BUCKETS, NUM_SOURCES, Choice, Corrections
from paceline.backends.rounds.table import TextEnds, Verification
from paceline.backends.rounds.tree import Node, Source, TreeBatch
from paceline.backends.sampling import SamplerSettings, SamplerState
from paceline.backends.segments import ROOT, PageTable, TreeSlots, ints, shared_table
from paceline.backends.shapes import KvShape

VOCAB = 16
TEXT = [1, 2, 3, 1, 2]
FORK = [Node(4, ROOT, Source.MODEL, 0.5), Node(5, ROOT, Source.RUNNER_UP, 0.25)]
CORRECTIONS = Corrections(np.zeros(NUM_SOURCES * (NUM_BUCKETS + 1)), np.zeros((1, NUM_SOURCES)))


def slots(pages=(0,), start=5):
    return TreeSlots([PageTable(shared_table(pages))], ints([start]))


def fork(**changes):
    return replace(TreeBatch.of([FORK]), **{name: np.array([values]) for name, values in changes.items()})


class Kit:
    """A table whose seat 0 has TEXT and FORK, and whose seat 1 is empty. The target always samples token 5."""

    def __init__(self, ops):
        self.ops, self.table = ops, ops.new_seat_table(2, 32, VOCAB)
        self.seats, self.sampler = ints([0]), SamplerState(SamplerSettings(), 0, TEXT, VOCAB)
        self.logits = ops.from_host(np.eye(VOCAB, dtype=np.float32)[[5] * 4])
        self.caches = [ops.new_cache(KvShape(1, 1, 8, "float32"), 2)]
        self.table.seat(0, TEXT, 32, set())
        self.add()

    def ends(self, **changes):
        length = ints([len(TEXT)])
        return TextEnds(self.seats, length, slots().tables, length, length)._replace(**changes)

    def add(self, length=5, **changes):
        self.table.add_trees(self.seats, fork(**changes), ints([length]))

    def grow(self, **changes):
        """Adds two seeds and two children of ROOT, with a grower that has nothing left to do."""
        calibration, one = np.zeros((1, 2, CALIBRATION_POINTS)), ints([1])
        growth = Growth.start(num_seeds=2, branches=2, max_slots=one, max_depths=one, calibration=calibration)
        growth.tokens[0, :4], growth.parents[0, 1], growth.depths[0, :4] = [5, 6, 7, 8], 0, [1, 2, 1, 1]
        growth.confidences[0, :4], growth.seed_sources[0] = 0.5, [Source.AGREED, Source.DISPUTED]
        grower = SimpleNamespace(grow=lambda *_: [])
        self.table.grow(
            grower, replace(growth, **changes), self.ends(), [self.sampler], VOCAB, [], 0, 1, None, reads_back=False
        )

    def choose(self, **changes):
        choice = Choice(self.seats, ints([4]), np.ones(1), CORRECTIONS, np.zeros(5), np.zeros(1, bool))
        return self.table.choose(choice._replace(**changes))()

    def verify(self, **changes):
        verification = Verification(self.seats, [self.sampler], fork(), ints([0]), ints([0]), slots(), {})
        return self.table.verify(self.logits, verification._replace(**changes), self.caches, [])()


@pytest.fixture(scope="module")
def ops():
    return CpuBackend(2)


BAD_CALLS = {
    "needs seats": lambda k: k.ops.new_seat_table(-1, 32, VOCAB),
    "seat 2": lambda k: k.table.seat(2, TEXT, 32, set()),
    "seat -1": lambda k: k.table.rewind(-1, 0, 32),
    "seat 3": lambda k: k.table.look_up(ints([0, 3]), 4),
    "seat 4": lambda k: k.table.drop_candidates(ints([0, 4])),
    "seat 5": lambda k: k.table.candidates(ints([5])),
    "seat 6": lambda k: k.choose(seats=ints([6])),
    "seat 7": lambda k: k.table.tree_segments(k.ends(seats=ints([7])), 0),
    "seat 8": lambda k: k.table.take_sampled_rows(k.logits, k.ends(seats=ints([8])), ints([5])),
    "seat 9": lambda k: k.verify(seats=ints([9])),
    "token id -1": lambda k: k.table.seat(0, TEXT, 32, set(), [-1]),
    "limit -1": lambda k: k.table.seat(0, [1], -1, set()),
    "length 6": lambda k: k.table.rewind(0, 6, 32),
    "depth -1": lambda k: k.table.look_up(k.seats, -1),
    "no text": lambda k: k.table.look_up(ints([0, 1]), 4),
    "has no text": lambda k: k.table.tree_segments(k.ends(seats=ints([1])), 0),
    "start -1": lambda k: k.add(length=-1),
    "token id -2": lambda k: k.add(tokens=[-2, 5]),
    "token id 4294967296": lambda k: k.add(tokens=[2**32, 5]),
    "precedes its child": lambda k: k.add(parents=[ROOT, 1]),
    "must be a node": lambda k: k.add(tokens=[-1, 5], parents=[ROOT, 0]),
    "source 7": lambda k: k.add(sources=[1, 7]),
    "a confidence": lambda k: k.add(confidences=[0.5, math.nan]),
    "same shape": lambda k: k.add(sources=[1]),
    "an entry in each": lambda k: k.table.add_trees(ints([0, 1]), fork(), ints([5, 0])),
    "needs branches": lambda k: k.grow(branches=0),
    "places for its seeds": lambda k: k.grow(seed_sources=np.ones((1, 99), np.int64)),
    "its terms": lambda k: k.choose(weights=np.ones(2)),
    "every bucket": lambda k: k.choose(corrections=CORRECTIONS._replace(by_bucket=np.zeros(9))),
    "costs must": lambda k: k.choose(row_costs=np.zeros(0)),
    "not be negative": lambda k: k.choose(max_nodes=ints([-1])),
    "position -": lambda k: k.table.tree_segments(k.ends(ends=ints([-(2**63)])), 0),
    "in each argument": lambda k: k.table.new_token_segments(k.ends(), ints([4, 4]), VOCAB, has_logits=True),
    "a block has": lambda k: k.table.block_segments(k.ends(), 0, 0, 0),
    "logit rows 3": lambda k: k.table.block_segments(k.ends(), 0, 2, 3),
    "committed fewer": lambda k: k.table.take_sampled_rows(k.logits, k.ends(), ints([3])),
    "needs an entry": lambda k: k.verify(samplers=[]),
    "row 4": lambda k: k.verify(root_logit_rows=ints([2])),
    "row -1": lambda k: k.verify(root_rows=ints([-1])),
    "same width": lambda k: k.verify(trees=fork(parents=[ROOT])),
    "precede its child": lambda k: k.verify(trees=fork(parents=[ROOT, 9])),
    "before its empty": lambda k: k.verify(trees=fork(tokens=[-1, 5])),
    "request 1": lambda k: k.verify(masks={1: []}),
    "after each node": lambda k: k.verify(masks={0: [b"ab"]}),
    "mask is shorter": lambda k: k.verify(masks={0: [b"a"] * 3}),
    "slots of request 0": lambda k: k.verify(slots=slots()._replace(starts=ints([]))),
    "first slot -1": lambda k: k.verify(slots=slots(start=-1)),
    "block 1": lambda k: k.verify(slots=slots(start=15)),
    "page -1": lambda k: k.verify(slots=slots([-1])),
    "slot 38": lambda k: k.verify(slots=slots([2])),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_call_is_refused_and_changes_nothing(ops, message):
    kit = Kit(ops)
    with pytest.raises((ValueError, IndexError), match=message):
        BAD_CALLS[message](kit)
    assert kit.table.candidates(kit.seats).nodes(0) == FORK
    assert [values.tolist() for values in kit.verify()] == [[[5, 5]], [[1]], [32 - 7]]


def test_a_weight_that_is_not_a_number_chooses_nothing(ops):
    assert Kit(ops).choose(weights=np.array([math.nan])).trees.width == 0


def test_a_growths_seeds_keep_their_sources(ops):
    kits = Kit(ops), Kit(ReferenceBackend())
    for kit in kits:
        kit.grow()
    actual, expected = (kit.table.candidates(kit.seats).nodes(0) for kit in kits)
    assert actual == expected
    assert [node.source for node in actual[:4]] == [Source.AGREED, Source.DISPUTED, Source.MODEL, Source.RUNNER_UP]


def test_of_siblings_with_the_same_token_the_last_is_accepted(ops):
    for kit in Kit(ops), Kit(ReferenceBackend()):
        assert kit.verify(trees=fork(tokens=[5, 5])).paths.tolist() == [[1]]


def test_a_text_takes_no_memory_before_it_grows(ops):
    """An array for these texts would be larger than the address space."""
    table = ops.new_seat_table(2**16, 2**30 - 1, VOCAB)
    table.seat(2**16 - 1, TEXT, 2**30 - 1, set())
    table.look_up(ints([2**16 - 1]), 2)
    assert table.candidates(ints([2**16 - 1])).tokens.tolist() == [[3, 1]]
