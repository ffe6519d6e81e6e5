import pytest

from paceline import OptionError
from paceline.distributed.rank import RankInfo
from paceline.sharding import Shard


@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (32, 8), (64, 4), (7, 1), (15, 5), (4, 4)])
def test_any_number_of_ranks_shares_out_every_head_once_with_its_own_keys(heads, kv_heads):
    for size in range(1, heads + 1):
        parts = [Shard(rank, size).heads(heads, kv_heads) for rank in range(size)]
        assert [head for part in parts for head in part.queries] == list(range(heads))
        assert [table for part in parts for table in part.tables] == list(range(max(size, kv_heads)))
        assert all({head * kv_heads // heads for head in part.queries} == set(part.keys) for part in parts)


@pytest.mark.parametrize("total", [8, 104, 1536, 151936])
@pytest.mark.parametrize("size", [2, 3, 8])
def test_parts_cover_a_matrix_and_are_nearly_equal(total, size):
    parts = [Shard(rank, size).part(total) for rank in range(size)]
    assert [row for part in parts for row in part] == list(range(total))
    assert max(map(len, parts)) <= 1.13 * total / size + 1


def test_the_size_must_be_torchruns(monkeypatch):
    for name, value in {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    assert (RankInfo.find(4), RankInfo.find(1)) == (RankInfo(3, 4, 1, 2, by_torchrun=True), RankInfo())
    with pytest.raises(OptionError, match="must be 4, the number of processes that torchrun started"):
        RankInfo.find(2)
