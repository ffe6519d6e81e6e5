import math

import pytest

from paceline.runner.latency_model import LatencyModel
from paceline.spec_decode.drafters.lookup import LookupDrafter
from paceline.spec_decode.policy.policies import FixedPolicy, Load
from tests.spec_decode.trees import by_path, draft_batch


@pytest.mark.parametrize(
    ("text", "branches"),
    [
        ("a", []),
        ("abc", []),
        ("the cat sat. the c", ["at s"]),
        ("ababab", ["abab"]),
        ("xyzw1234 zw5678 xyzw", ["1234", "5"]),  # the longest match first, though it is older
        ("abc1234 abc5678 abc", ["5678", "12"]),
    ],
)
def test_continuations(text, branches):
    drafter = LookupDrafter()
    drafter.observe({0: list(b"the dog. the d"), 1: list(text.encode())})
    budget = FixedPolicy(8, LatencyModel(1, 1)).plan(Load(2, 2, 99))
    trees = drafter.propose(draft_batch([0, 1]), budget, math.inf)
    assert trees.is_valid(256)
    assert tuple(b"og. ") in by_path(trees, 0)
    paths = by_path(trees, 1)
    found = [bytes(path).decode() for path in paths if not any(other[:-1] == path for other in paths)]
    assert len(found) == len(branches)
    assert all(actual.startswith(expected) for actual, expected in zip(found, branches, strict=True))
