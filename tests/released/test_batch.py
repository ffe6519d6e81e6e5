"""The results file of `paceline generate --input`."""

import json
from pathlib import Path

import pytest

from tests.released.fixtures import read_lines

COMMAND = (
    "generate model --input batch/input.jsonl --max-tokens 12 --seed 7 --temperature 0.8 --dtype float32 --draft none "
    "--threads 1 --verify partial --kv-budget 32 --kv-window 16 --refresh-interval 5"
)


def assert_contains(current, released):
    """Every released value is there. Logprobs may differ in their last digits from one processor to another."""
    if isinstance(released, dict):
        assert released.keys() <= current.keys()
        for key, value in released.items():
            assert_contains(current[key], value)
    elif isinstance(released, list):
        for current_item, released_item in zip(current, released, strict=True):
            assert_contains(current_item, released_item)
    else:
        assert current == (pytest.approx(released, abs=1e-3) if isinstance(released, float) else released)


def test_an_interrupted_batch_keeps_its_finished_lines_and_runs_the_rest(cli):
    path = Path("batch/interrupted.jsonl")
    # A line that ran again would lose this mark.
    path.write_text(path.read_text().replace('"text": "', '"text": "kept '))
    kept = {record["line"]: record for record in map(json.loads, path.read_text().splitlines()[1:4])}

    done = cli(*COMMAND.split(), "--output", path)

    assert done.status == 1  # the last prompt is empty
    records, released = read_lines(path), read_lines("batch/finished.jsonl")
    assert [record["line"] for record in records] == [1, 2, 3, 4, 5, 6]
    assert {line: records[line - 1] for line in (1, 2, 4)} == kept
    assert [records[line - 1]["token_ids"] for line in (3, 5)] == [released[line - 1]["token_ids"] for line in (3, 5)]


def test_a_new_batch_has_the_released_keys_and_values(cli):
    cli(*COMMAND.split(), "--output", "new.jsonl")
    records, released = read_lines("new.jsonl"), read_lines("batch/finished.jsonl")
    assert "prompt" in records[-1]["error"]
    del released[-1]["error"]  # its wording is not part of the format
    assert_contains(records, released)
