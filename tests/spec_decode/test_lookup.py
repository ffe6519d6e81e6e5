import pytest

from paceline.backends.reference import ReferenceBackend
from paceline.backends.rounds.host_table import HostSeatTable
from paceline.backends.segments import ints
from tests.spec_decode.trees import by_path


@pytest.mark.parametrize(
    ("text", "branches"),
    [
        ("a", []),
        ("abc", []),
        ("the cat sat. the c", ["at s"]),
        ("ababab", ["abab"]),
        ("xyzw1234 yzw5678 xyzw", ["1234", "5"]),  # the longest match first, though it is older
        ("abc1234 abc5678 abc", ["5678", "12"]),
    ],
)
def test_continuations(text, branches):
    table = HostSeatTable(ReferenceBackend(), 2, 99, 256)
    for seat, tokens in enumerate([b"the dog. the d", text.encode()]):
        table.seat(seat, list(tokens), 99, set())
    table.look_up(ints([0, 1]), 8)
    trees = table.candidates(ints([0, 1]))
    assert trees.is_valid(256)
    assert tuple(b"og. ") in by_path(trees, 0)
    paths = by_path(trees, 1)
    found = [bytes(path).decode() for path in paths if not any(other[:-1] == path for other in paths)]
    assert len(found) == len(branches)
    assert all(actual.startswith(expected) for actual, expected in zip(found, branches, strict=True))
