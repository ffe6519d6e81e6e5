"""`make gpu-check`, rehearsed in Triton's interpreter."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks import dummy_models
from benchmarks.gpu_check import __main__ as gpu_check

ROOT = Path(__file__).parents[2]
# One stage for each function, since the others differ only in the model or its format.
FUNCTIONS = {stage.function: name for name, stage in reversed(gpu_check.STAGES.items()) if not stage.packages}
ONLY_TORCH = [name for function, name in FUNCTIONS.items() if function and "papers" not in function] + ["head-none"]
# Paceline is not installed either.
PROGRAM = """
import importlib.metadata, sys
absent = "zmq msgspec llguidance rich scipy hypothesis fastapi pydantic openai prometheus_client ray gguf"
sys.modules.update(dict.fromkeys([*absent.split(), "paceline.backends.cpu._kernels"]))
version = importlib.metadata.version
importlib.metadata.version = lambda name: version(name.replace("paceline", "no-such-package"))
import pytest
from benchmarks.gpu_check.__main__ import TESTS, main
assert pytest.main(["-q", "-m", "cuda", "-k", "take_rows or smollm2", *TESTS]) == 0
main()
"""


def rows(folder, stage):
    return [json.loads(line) for line in (folder / f"{stage}.jsonl").read_text().splitlines()]


def test_most_stages_run_with_torch_triton_transformers_and_pytest_alone(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, *ONLY_TORCH, "--rehearse", "--in-process", f"--output={tmp_path}"],
        cwd=ROOT,
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert all(rows(tmp_path, stage) for stage in ONLY_TORCH)
    assert [row["contender"] for row in rows(tmp_path, "head-none")] == ["head", "plain"]


def test_a_stage_that_fails_or_cannot_run_stops_no_other(tmp_path, monkeypatch, capsys):
    stages = {
        "needy": gpu_check.Stage(60, "correctness.attention", packages=["no_such_package"]),
        "attention": gpu_check.STAGES["attention"]._replace(seconds=0),
        "unknown-to-its-process": gpu_check.STAGES["attention"],
        "of-another-part": gpu_check.STAGES["head-none"]._replace(seconds=400),
    }
    monkeypatch.setattr(gpu_check, "STAGES", stages)
    monkeypatch.setattr(sys, "argv", ["gpu_check", "1", "--rehearse", f"--output={tmp_path}"])
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.chdir(ROOT)
    with pytest.raises(SystemExit, match="True"):
        gpu_check.main()
    outcomes = [row["outcome"] for row in rows(tmp_path, "stages")]
    assert outcomes == ["skipped, since it needs no_such_package", "timed out", "failed"]
    assert "there is no stage or part unknown-to-its-process" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "published"),
    [("LLAMA_8B", 8.03e9), ("QWEN_32B", 32.76e9), ("QWEN_06B", 0.596e9), ("QWEN_30B_A3B", 30.53e9)],
)
def test_the_shapes_have_the_published_number_of_weights(name, published):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**getattr(dummy_models, name)))
    assert model.num_parameters() == pytest.approx(published, rel=1e-3)
