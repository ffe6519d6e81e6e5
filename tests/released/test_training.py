"""What `paceline train-draft` stores: a trained head, and a run that can resume."""

import json
import re
import shutil
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file

from paceline import LLM, SamplingParams
from tests.released.fixtures import RELEASE, missing_keys, read_json, read_lines

COMMAND = (
    "train-draft model --output run --data training-data.jsonl --context 64 --draft-vocab-size 200 --seed 3 "
    "--max-minutes 1000 --threads 1"
)
CHECKPOINT = "run/training/checkpoint.safetensors"
FEATURES = "run/training/features-000000.safetensors"


def read_progress(path):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["progress"])


def train(cli, epochs):
    """An epoch of this data is one step. The release was interrupted after three of five."""
    done = cli(*COMMAND.split(), "--epochs", epochs)
    assert done.status == 0, done.err
    return done


def test_the_head_drafts_as_it_did_in_the_release():
    drafting = {"draft": "head", "draft_tokens": 3, "draft_branches": 1, "draft_quantization": "none"}
    with LLM("model", **drafting, dtype="float32", threads=1, quiet=True) as llm:
        for released in read_lines("head-drafts.jsonl"):
            params = SamplingParams(max_tokens=24, temperature=released["temperature"], seed=1, ignore_eos=True)
            (result,) = llm.chat([{"role": "user", "content": released["prompt"]}], params)
            assert result.token_ids == released["token_ids"]
            # How many hopeless drafts are verified besides is the policy's choice, and says nothing of the head.
            for name in "num_spec_steps", "num_accepted_draft_tokens":
                assert getattr(result.speculation, name) == released["speculation"][name]


def test_the_run_is_restored_exactly(cli):
    """With no epoch left to train, the run stores again what it has loaded, optimizer state included."""
    for name in "run/model.safetensors", "run/config.json":
        Path(name).unlink()
    train(cli, epochs=3)
    for name in CHECKPOINT, "run/model.safetensors":
        torch.testing.assert_close(load_file(name), load_file(RELEASE / name), rtol=0, atol=0)
    assert read_progress(CHECKPOINT) == read_progress(RELEASE / CHECKPOINT)
    assert read_json("run/config.json") == read_json(RELEASE / "run/config.json")


def test_the_run_resumes_from_its_step(cli):
    reported_steps = re.findall(r"step (\d+)", train(cli, epochs=5).err)
    assert (reported_steps[0], reported_steps[-1]) == ("3", "5")
    before, after = read_progress(RELEASE / CHECKPOINT), read_progress(CHECKPOINT)
    assert (before["steps"], after["steps"]) == (3, 5)
    released, ledger = read_json(RELEASE / "run/training/run.json"), read_json("run/training/run.json")
    assert missing_keys(released, ledger) == []
    assert ledger["seconds"] > released["seconds"]
    # Nothing is recorded again.
    assert ledger["recording_seconds"] == released["recording_seconds"]
    assert list(Path().glob("run/training/features-*")) == [Path(FEATURES)]
    assert Path(FEATURES).read_bytes() == (RELEASE / FEATURES).read_bytes()


def test_a_new_run_writes_the_released_keys_and_tensors(cli):
    shutil.rmtree("run")
    train(cli, epochs=1)
    for name in "run/config.json", "run/training/run.json":
        assert missing_keys(read_json(RELEASE / name), read_json(name)) == []
    for name in "run/model.safetensors", CHECKPOINT, FEATURES:
        assert load_file(name).keys() == load_file(RELEASE / name).keys()
