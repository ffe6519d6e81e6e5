"""Runs the stages, each in a process of its own with a time limit. No failure stops the next stage.

A stage appends its rows to NAME.jsonl in the output folder as it goes, and its output to NAME.log. The outcome of each
is appended to stages.jsonl. Each part takes under eight minutes.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple


class Stage(NamedTuple):
    part: int
    seconds: int
    function: str | None  # as module.name; with None, the stage runs the tests
    packages: Sequence[str] = ()  # that it needs besides torch, Triton and transformers


STAGES = {
    "tests": Stage(1, 270, None, ["pytest"]),
    "attention": Stage(1, 70, "correctness.attention"),
    "last-pages": Stage(1, 40, "correctness.last_pages"),
    "replay": Stage(1, 90, "correctness.replay"),
    "head": Stage(2, 190, "papers.head"),
    "rows": Stage(2, 170, "passes.by_rows"),
    "tiles": Stage(2, 110, "passes.tiles"),
    "remote": Stage(3, 210, "papers.remote_drafter", ["zmq", "msgspec"]),
    "local": Stage(3, 170, "papers.local_drafter"),
    "server": Stage(3, 90, "papers.server", ["fastapi", "uvicorn", "prometheus_client", "typer", "httpx"]),
}
TESTS = [
    *(f"tests/cuda/test_{name}.py" for name in ("engine", "fp8")),
    *(f"tests/backends/test_{name}.py" for name in ("conformance", "growth", "retrieval", "sample")),
    "tests/models/test_logits.py",
]
_TEST_PROCESSES = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"parts from 1 to 3, or some of {', '.join(STAGES)}; all by default")
    parser.add_argument("--output", type=Path, default=Path("build/gpu-check"))
    parser.add_argument("--rehearse", action="store_true", help="run tiny sizes in Triton's interpreter, with no GPU")
    parser.add_argument("--in-process", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.stages) - {*STAGES, "1", "2", "3"}:
        parser.error(f"there is no stage or part {unknown.pop()}")
    names = [name for name, stage in STAGES.items() if {name, str(stage.part)} & set(arguments.stages or STAGES)]
    os.environ["TRITON_INTERPRET" if arguments.rehearse else "PACELINE_TEST_GPU"] = "1"
    arguments.output.mkdir(parents=True, exist_ok=True)
    if arguments.in_process:
        for name in names:
            _record_rows(name, arguments.output, arguments.rehearse)
        return
    outcomes = [_run_stage(name, arguments.output, arguments.rehearse) for name in names]
    sys.exit(any(outcome != "passed" for outcome in outcomes))


def _record_rows(name: str, folder: Path, rehearse: bool) -> None:
    from benchmarks.gpu_check.scale import REHEARSAL, Scale

    module, function = STAGES[name].function.split(".")
    for row in getattr(import_module(f"benchmarks.gpu_check.{module}"), function)(REHEARSAL if rehearse else Scale()):
        _append(folder / f"{name}.jsonl", row)


def _run_stage(name: str, folder: Path, rehearse: bool) -> str:
    stage, started, log = STAGES[name], time.monotonic(), folder / f"{name}.log"
    rows = folder / f"{name}.jsonl"
    num_old_rows = len(rows.read_text().splitlines()) if rows.exists() else 0
    command = ["benchmarks.gpu_check", name, "--in-process", f"--output={folder}", *["--rehearse"] * rehearse]
    if stage.function is None:
        command = ["pytest", "-q", "-m", "cuda and not real_model", "--tb=short", *TESTS]
        command += [f"--numprocesses={min(_TEST_PROCESSES, os.cpu_count() or 1)}"] * bool(find_spec("xdist"))
    if missing := [package for package in stage.packages if not find_spec(package)]:
        outcome = f"skipped, since it needs {', '.join(missing)}"
    else:
        outcome = run_with_limit([sys.executable, "-m", *command], log, stage.seconds)
    seconds = round(time.monotonic() - started)
    _append(folder / "stages.jsonl", {"stage": name, "outcome": outcome, "seconds": seconds, "rehearsal": rehearse})
    print(f"{name}: {outcome} ({seconds} s)")
    for row in map(json.loads, rows.read_text().splitlines()[num_old_rows:] if rows.exists() else ()):
        print(
            "  ",
            ", ".join(f"{key} {value:.4g}" if type(value) is float else f"{key} {value}" for key, value in row.items()),
        )
    if outcome != "passed" and not missing:
        print(*log.read_text(errors="replace").splitlines()[-15:], sep="\n")
    sys.stdout.flush()
    return outcome


def run_with_limit(command: Sequence[str], log: Path, seconds: float) -> str:
    """Returns the outcome. The process's children end with it, so that none keeps the GPU's memory."""
    with log.open("a") as file, subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True) as process:
        try:
            return "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            return "timed out"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _append(path: Path, row: Mapping[str, Any]) -> None:
    with path.open("a") as file:
        print(json.dumps(row), file=file)


if __name__ == "__main__":
    main()
