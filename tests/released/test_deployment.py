"""The files that a deployment keeps: its fleet file and its keys."""

from pathlib import Path

from paceline.config import EngineOptions
from paceline.fleet.file import read_fleet
from paceline.spec_decode.remote.keys import read_keys
from tests.released.fixtures import missing_keys, read_json


def test_the_fleet_file_means_what_it_did_in_the_release():
    large, small = read_fleet(Path("fleet.yaml"))
    assert [(one.name, one.model, one.replicas, one.cpus, one.gpus, one.drafted_by) for one in (large, small)] == [
        ("large", "org/large", 3, 8, 2, "org/small"),
        ("org/small", "org/small", 1, 1, 0, None),
    ]
    stated = {"tensor_parallel_size": 2, "quantization": "int8", "draft_mode": "parallel", "verify": "partial"}
    stated |= {"kv_budget": 1024, "max_num_seqs": 16}
    assert large.options == EngineOptions(**stated, device="cuda", threads=4, draft="lookup")
    assert small.options == EngineOptions(device="cpu", threads=1)


def test_the_key_files_are_read_as_a_pair():
    drafter, target = read_keys("keys/drafter.key"), read_keys("keys/target.key")
    assert drafter.secret.decode() == read_json("keys/drafter.key")["secret_key"]
    assert (drafter.peer, target.peer) == (target.public, drafter.public)


def test_new_key_files_have_the_released_names_and_fields(cli):
    assert cli("draft-keys", "new").status == 0
    for name in "drafter.key", "target.key":
        assert missing_keys(read_json(f"keys/{name}"), read_json(f"new/{name}")) == []
