"""Measures the host's time in a verifying step, in this checkout and in another Paceline such as the last release.

The model is so small that its arithmetic is next to nothing, and a remote drafter of the same version gives every
request three drafts. The figure is the CPU time of the target's thread, with detokenizing and the wire included.
It leaves out the time in the native kernels, which a GPU would run.

    python -m benchmarks.host_time --other-python ../release/.venv/bin/python
"""

import argparse
import gc
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.dummy_models import TINY, write_model

_DRAFTS = 3
_ANSWER_TOKENS = 40, 200  # The difference between two answers leaves out what a request costs once.


class _TimedDevice:
    """Wraps the native device, and adds up the time of its calls. Planning attention is the host's work."""

    seconds = 0.0

    def __init__(self, device: Any) -> None:
        self._device = device

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._device, name)
        return self._timed(member) if callable(member) and name != "plan" else member

    @staticmethod
    def _timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            started = time.thread_time()
            result = method(*arguments, **keywords)
            _TimedDevice.seconds += time.thread_time() - started
            return result

        return call


def _host_seconds() -> float:
    return time.thread_time() - _TimedDevice.seconds


def _decode(llm: Any, num_requests: int, max_tokens: int) -> tuple[float, float, float]:
    """Returns the host's seconds, and the mean request's steps and draft tokens."""
    from paceline import SamplingParams

    params = SamplingParams(max_tokens=max_tokens, temperature=1, ignore_eos=True)
    started = _host_seconds()
    counts = [result.speculation for result in llm.generate([[1, 2]] * num_requests, params)]
    return (
        _host_seconds() - started,
        statistics.mean(count.num_spec_steps for count in counts),
        statistics.mean(count.num_draft_tokens for count in counts),
    )


def measure(model: str, num_requests: int) -> None:
    """Prints the seconds of a step, and its drafts and tokens for one request."""
    from paceline import LLM
    from paceline.backends.cpu import _kernels

    new_device = _kernels.Device
    with socket.create_server(("127.0.0.1", 0)) as http, socket.create_server(("127.0.0.1", 0)) as drafts:
        port, address = http.getsockname()[1], f"tcp://127.0.0.1:{drafts.getsockname()[1]}"
    flags = ["--load-format=dummy", "--threads=1", "--quiet", f"--port={port}", f"--draft-listen={address}"]
    options = {"draft": address, "draft_tokens": _DRAFTS, "draft_mode": "ordinary", "draft_fanout": 0}
    options |= {"max_num_seqs": num_requests, "max_num_batched_tokens": (1 + _DRAFTS) * num_requests}
    with subprocess.Popen([sys.executable, "-m", "paceline", "serve", model, *flags]) as drafter:
        try:
            while socket.socket().connect_ex(("127.0.0.1", port)) and drafter.poll() is None:
                time.sleep(0.2)
            with (
                mock.patch.object(_kernels, "Device", lambda *arguments: _TimedDevice(new_device(*arguments))),
                LLM(model, load_format="dummy", threads=1, quiet=True, **options) as llm,
            ):
                _decode(llm, num_requests, _ANSWER_TOKENS[0])
                gc.freeze()  # as a server does
                short, long = (_decode(llm, num_requests, max_tokens) for max_tokens in _ANSWER_TOKENS)
            seconds, steps, drafts = (end - start for start, end in zip(short, long, strict=True))
            print(seconds / steps, drafts / steps, (_ANSWER_TOKENS[1] - _ANSWER_TOKENS[0]) / steps)
        finally:
            drafter.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--other-python", help="the interpreter that has the other Paceline")
    parser.add_argument("--requests", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        measure(arguments.measure, arguments.requests)
        return
    pythons = {"this": sys.executable} | ({"other": arguments.other_python} if arguments.other_python else {})
    times: dict[str, list[float]] = {name: [] for name in pythons}
    with tempfile.TemporaryDirectory() as folder:
        model = write_model(Path(folder), TINY | {"num_hidden_layers": 1, "max_position_embeddings": 512})
        for name, python in [*pythons.items()] * arguments.repeats:
            command = [python, "-m", "benchmarks.host_time", f"--measure={model}", f"--requests={arguments.requests}"]
            seconds, drafts, tokens = map(float, subprocess.check_output(command, text=True).split()[-3:])
            times[name].append(seconds)
            print(f"{name}: {1000 * seconds:.2f} ms a step, with {drafts:.2f} drafts and {tokens:.2f} tokens a request")
    if "other" in times:
        print(f"this over other: {statistics.median(times['this']) / statistics.median(times['other']):.3f}")


if __name__ == "__main__":
    main()
