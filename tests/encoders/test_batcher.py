"""The batcher, over an encoder that records its passes. A text's tokens are its characters."""

import random

import numpy as np
import pytest

from paceline.encoders.batcher import Batcher, Budget
from paceline.encoders.messages import BadLength, Encode, Encoded, NotEncoded

BUDGET = Budget(tokens=100, padding=10)


def fingerprint(one):
    return sum(place * (ord(token) if isinstance(token, str) else token) for place, token in enumerate(one, 1))


class Harness:
    max_model_len = 50

    def __init__(self):
        self.passes, self.num_counted, self.answers = [], 0, {}
        self.batcher = Batcher(self, BUDGET, self.note)

    def note(self, answer):
        assert answer.request_id not in self.answers
        self.answers[answer.request_id] = answer

    def count_tokens(self, inputs):
        self.num_counted += len(inputs)
        if "no count" in inputs:
            raise RuntimeError("the tokenizer broke")
        return [len(text) for text in inputs]

    def encode(self, inputs, max_length):
        assert len({type(one) for one in inputs}) == 1
        if "no pass" in inputs:
            raise RuntimeError("the pass broke")
        self.passes.append(cut := [one[:max_length] for one in inputs])
        return np.array([[np.nan if one == "not finite" else fingerprint(one)] for one in cut], np.float32)

    def add(self, *requests, first_id=0):
        for request_id, inputs in enumerate(requests, first_id):
            self.batcher.add(Encode(request_id, inputs, None))

    def finish(self):
        while not self.batcher.is_idle:
            self.batcher.step()


@pytest.fixture
def harness():
    return Harness()


def test_requests_share_a_pass(harness):
    harness.add(["abc"], ["defg"], ["hi", "jkl"])
    harness.batcher.step()
    assert harness.passes == [["hi", "abc", "jkl", "defg"]]
    assert len(harness.answers) == 3


@pytest.mark.parametrize("steps_before", [1, 40], ids=["while it is counted", "while it is encoded"])
def test_a_small_request_is_answered_in_its_first_step_beside_a_huge_one(harness, steps_before):
    harness.add(["x" * 20] * 2000)
    for _ in range(steps_before):
        harness.batcher.step()
    assert bool(harness.passes) == (steps_before > 1)
    harness.passes.clear()
    harness.num_counted = 0
    harness.add(["small"], first_id=1)
    harness.batcher.step()
    assert list(harness.answers) == [1]
    assert harness.passes[0] == ["small"]
    assert sum(map(len, harness.passes)) <= 6
    assert harness.num_counted < 100


@pytest.mark.parametrize("steps_before", [0, 1, 40])
def test_a_removed_request_costs_no_more_and_gets_no_answer(harness, steps_before):
    harness.add(["x" * 20] * 2000)
    for _ in range(steps_before):
        harness.batcher.step()
    harness.batcher.remove(0)
    harness.passes.clear()
    harness.num_counted = 0
    harness.add(["kept"], first_id=1)
    harness.finish()
    assert (harness.passes, harness.num_counted, list(harness.answers)) == ([["kept"]], 1, [1])


@pytest.mark.parametrize("bad", ["", "x" * 51, [1] * 51])
def test_a_bad_length_is_found_before_any_pass(harness, bad):
    good = bad[:1] or "x"
    harness.add([good] * 1000 + [bad, bad])
    harness.finish()
    assert (harness.answers, harness.passes) == ({0: BadLength(0, 1000, len(bad))}, [])


@pytest.mark.parametrize("bad", ["no count", "no pass", "not finite"])
def test_a_failure_spares_the_other_requests_of_its_batch(harness, bad, caplog):
    harness.add(["12345678"], ["abcdefgh", bad], ["87654321"])
    harness.finish()
    assert [type(harness.answers[index]) for index in range(3)] == [Encoded, NotEncoded, Encoded]
    assert [record.message for record in caplog.records] == ["a request could not be encoded"]


@pytest.mark.parametrize("seed", range(5))
def test_each_request_gets_its_own_rows_in_order_whatever_runs_beside_it(harness, seed):
    rng, expected = random.Random(seed), {}
    for request_id in range(60):
        cut = rng.choice([None, None, 7, 50])
        inputs = ["".join(rng.choices("abc", k=rng.randint(1, 80 if cut else 50))) for _ in range(rng.randint(1, 12))]
        if not cut and rng.random() < 0.3:
            inputs = [list(text.encode()) for text in inputs]
        harness.batcher.add(Encode(request_id, inputs, cut))
        expected[request_id] = [[fingerprint(one[:cut])] for one in inputs], sum(len(one[:cut]) for one in inputs)
        if rng.random() < 0.5:
            harness.batcher.step()
    harness.finish()
    assert {key: (one.outputs.tolist(), one.num_tokens) for key, one in harness.answers.items()} == expected
    for one_pass in harness.passes:
        lengths = list(map(len, one_pass))
        assert len(lengths) * max(lengths) - sum(lengths) <= BUDGET.padding
