"""Measures `paceline serve` with three copies of a model: memory, the time to load, and how they share the cores.

python -m benchmarks.several_models HuggingFaceTB/SmolLM2-135M-Instruct --quantization int8
"""

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import huggingface_hub
import psutil

_PROMPT = "The history of the bicycle begins"
_NAMES = "a", "b", "c"


@contextmanager
def _server(*arguments: object) -> Iterator[tuple[httpx.Client, psutil.Process]]:
    command = [sys.executable, "-m", "paceline", "serve", *map(str, arguments), "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(found[1] for line in process.stderr if (found := re.match(r"Serving at (\S+)/v1", line)))
            threading.Thread(target=process.stderr.read, daemon=True).start()
            with httpx.Client(base_url=url, timeout=120, trust_env=False) as http:
                yield http, psutil.Process(process.pid)
        finally:
            process.terminate()
            process.wait()


def _family(front: psutil.Process) -> list[psutil.Process]:
    return [front, *front.children(recursive=True)]


def _cpu_share(front: psutil.Process, seconds: float) -> float:
    before = sum(sum(one.cpu_times()[:2]) for one in _family(front))
    time.sleep(seconds)
    return (sum(sum(one.cpu_times()[:2]) for one in _family(front)) - before) / seconds


def _print_memory(front: psutil.Process, state: str) -> None:
    while _cpu_share(front, 0.5) > 0.2:
        pass
    sizes = [one.memory_full_info() for one in _family(front)]
    pss, rss = (sum(getattr(size, name) for size in sizes) / 1e9 for name in ("pss", "rss"))
    idle = _cpu_share(front, 3)
    print(f"With {state}: {len(sizes)} processes, {pss:.2f} GB (PSS; RSS adds up to {rss:.2f}), {idle:.1%} of a core")


def _arrivals(http: httpx.Client, model: str | None, num_tokens: int) -> list[float]:
    """Without drafts, so that every copy does the same work for each token."""
    body = {"model": model, "prompt": _PROMPT, "max_tokens": num_tokens, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "speculative": False, "return_token_ids": True}
    with http.stream("POST", "/v1/completions", json=body) as response:
        lines = response.raise_for_status().iter_lines()
        events = [(time.perf_counter(), re.search(r'"token_ids":\[([\d,]+)\]', line)) for line in lines]
    return [moment for moment, found in events if found for _ in found[1].split(",")]


def _rates(*streams: list[float]) -> list[float]:
    """Tokens a second, over the time in which all the streams were running."""
    start, end = max(one[0] for one in streams), min(one[-1] for one in streams)
    return [sum(start < moment <= end for moment in one) / (end - start) for one in streams]


def _summary(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `paceline serve`.")
    parser.add_argument("model")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--tokens", type=int, default=200, help="of each answer")
    arguments, flags = parser.parse_known_args()
    source = Path(arguments.model)
    if not source.exists():
        source = Path(huggingface_hub.hf_hub_download(arguments.model, "config.json")).parent
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        for name in _NAMES:
            Path(folder, name).symlink_to(source.absolute())
        with _server("--models-dir", folder, *flags) as (http, front):
            _print_memory(front, "none loaded")
            waits = [-time.perf_counter() + _arrivals(http, name, 8)[0] for name in _NAMES]
            print("Seconds to the first token of an unloaded model:", _summary(waits))
            _print_memory(front, "three loaded")
            beside_idle, together = [], []
            with _server(source, *flags) as (alone, _):
                _arrivals(alone, None, 8)
                for _ in range(arguments.repeats):
                    (alone_rate,) = _rates(_arrivals(alone, None, arguments.tokens))
                    (rate,) = _rates(_arrivals(http, "a", arguments.tokens))
                    busy_rates = _rates(*pool.map(lambda name: _arrivals(http, name, arguments.tokens), "bc"))
                    beside_idle.append(rate / alone_rate)
                    together.append(sum(busy_rates) / statistics.mean([rate, alone_rate]))
            print("Decode beside two idle models, over a server of its own:", _summary(beside_idle))
            print("Two busy models' shares of their lone speed, added up:", _summary(together))


if __name__ == "__main__":
    main()
