import math

import pytest

from paceline.spec_decode.drafters.lookup import LookupDrafter
from paceline.spec_decode.policy.latency_model import LatencyModel
from paceline.spec_decode.policy.policies import FixedPolicy, Load
from paceline.spec_decode.protocol import DraftRequest
from paceline.spec_decode.tree import TokenTree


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
    drafter.observe(0, list(text.encode()))
    drafter.submit([DraftRequest(0, None, 4)], FixedPolicy(8, LatencyModel(1, 1)).plan(Load(1, 1, 99)))
    tree = drafter.collect(math.inf).get(0, TokenTree())
    found = [bytes(tree.path_tokens(node)).decode() for node in range(len(tree)) if not list(tree.children(node))]
    assert len(found) == len(branches)
    assert all(actual.startswith(expected) for actual, expected in zip(found, branches, strict=True))
