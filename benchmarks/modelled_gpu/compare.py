"""Prints the model beside what a real H100 measured, with its error.

python -m benchmarks.modelled_gpu.compare
python -m benchmarks.modelled_gpu.compare kernels passes
"""

import argparse
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.decoding import Load
from benchmarks.dummy_models import LLAMA_8B, QWEN_06B, QWEN_32B
from benchmarks.gpu_check.scale import Scale
from benchmarks.modelled_gpu import kernels, measured
from benchmarks.modelled_gpu.backend import matrix_of
from benchmarks.modelled_gpu.cases import SETUPS, Machine, Setup, machine, steady_load
from benchmarks.modelled_gpu.constants import H100
from paceline.backends.cuda.layout import tile_pairs
from paceline.backends.protocol import LinearShape

_MODELS = {"8B": LLAMA_8B, "32B": QWEN_32B, "0.6B": QWEN_06B}
_PASS_REPEATS = 9
_OFFLOADING_KV_BYTES = 2 * 2**30  # Only a context that does not fit is offloaded.


class Cell(NamedTuple):
    name: str
    measured: float
    modelled: float

    @property
    def error(self) -> float:
        return self.modelled / self.measured - 1


def single_kernels() -> Iterator[Cell]:
    """Microseconds. The constants were fitted to these."""
    for (weight_format, outputs, inputs), figures in measured.PRODUCTS.items():
        matrix = matrix_of(LinearShape(outputs, inputs, weight_format))
        for rows, figure in zip(measured.PRODUCT_ROWS, figures, strict=True):
            seconds = sum(launch.seconds for launch in kernels.product(H100, matrix, rows))
            yield Cell(f"{weight_format}, {outputs} x {inputs}, {rows} rows", figure, 1e6 * seconds)
    heads, kv_heads, dim = (LLAMA_8B[name] for name in ("num_attention_heads", "num_key_value_heads", "head_dim"))
    cache = torch.empty(0, 0, kv_heads, 2, 0, dim, dtype=torch.bfloat16)
    for (requests, rows, length), figure in measured.ATTENTION.items():
        segments = np.full(requests, rows), np.full(requests, length)
        seconds = kernels.attention_seconds(H100, cache, heads, tile_pairs(rows, heads, cache), *segments)
        yield Cell(f"attention, {requests} x {rows} rows at {length}", figure, 1e6 * seconds)


def passes() -> Iterator[Cell]:
    """Milliseconds. The constants were fitted to these."""
    for (model, quantization), figures in measured.PASSES.items():
        with _plain_machine(model, quantization) as running:
            for rows, figure in zip(measured.PASS_ROWS, figures, strict=True):
                if figure:
                    times = [running.runtime.engine.runner.time_pass(rows) for _ in range(_PASS_REPEATS)]
                    yield Cell(f"{model}, {quantization}, {rows} rows", figure, 1e3 * statistics.median(times))


def plain() -> Iterator[Cell]:
    """Tokens/s with no drafter."""
    for key in measured.DECODE | measured.PREFILL:
        with _plain_machine(*key) as running:
            for (requests, tokens), figure in measured.DECODE.get(key, {}).items():
                rate = running.measure(_plain_load(requests, tokens)).decoded.rate
                yield Cell(f"{', '.join(key)}, decode of {requests} at {tokens}", figure, rate)
            for tokens, figure in measured.PREFILL.get(key, {}).items():
                yield Cell(f"{', '.join(key)}, prefill of {tokens}", figure, tokens / running.prefill_seconds(tokens))


def head_round() -> Iterator[Cell]:
    """Milliseconds in a round of the 8B with a head and one request. The host's speed was fitted to these."""
    with machine(SETUPS["8B-head"], times_made_up_drafts=True) as running:
        figures = running.measure(steady_load(1))
    seconds = {"whole": figures.decoded.seconds / figures.decoded.rounds, "host": figures.host_seconds}
    for name, figure in measured.HEAD_ROUND.items():
        yield Cell(name, figure, 1e3 * seconds[name])


def speedups() -> Iterator[Cell]:
    """Speed over no drafter. As in gpu-check, runs are short, and plain requests run in the drafter's engine."""
    for (name, mode), figures in measured.SPEEDUPS.items():
        options = {"draft_mode": mode} if mode else {}
        with machine(SETUPS[name], times_made_up_drafts=True, **options) as running:
            for requests, figure in figures.items():
                drafted = running.measure(Scale().load._replace(requests=requests)).decoded
                undrafted = running.measure(_plain_load(requests), speculative=False).decoded
                label = ", ".join(filter(None, [name, mode, f"{requests} requests"]))
                yield Cell(label, figure, drafted.rate / undrafted.rate)


def long_context() -> Iterator[Cell]:
    """Tokens/s of the 8B with a head."""
    return _long_cells(measured.LONG, measured.LONG_DRIFT)


def offloaded() -> Iterator[Cell]:
    """Tokens/s of the 8B with a head, and its KV in the host's memory."""
    return _long_cells(measured.LONG_OFFLOADED, 0.0, kv_offload="cpu", kv_cache_memory_bytes=_OFFLOADING_KV_BYTES)


def _long_cells(
    table: Mapping[tuple[int, int], Sequence[float | None]], drift: float, **options: object
) -> Iterator[Cell]:
    for index, name in enumerate(measured.LONG_CONTENDERS):
        is_plain = name == "plain"
        options["verify"] = "full" if is_plain else name
        with machine(SETUPS["8B-head"], times_made_up_drafts=True, **options) as running:
            running.runtime.engine.runner.backend.drift = drift if name == "deferred" else 0.0
            for (requests, tokens), figures in table.items():
                if figure := figures[index]:
                    load = _plain_load(requests, tokens) if is_plain else steady_load(requests, tokens)
                    rate = running.measure(load, speculative=not is_plain).decoded.rate
                    yield Cell(f"{name}, {requests} at {tokens}", figure, rate)


def _plain_load(requests: int, prompt_tokens: int = 512) -> Load:
    """With no drafts every round is alike, so a few suffice."""
    return Load(requests, prompt_tokens, warm_up_tokens=32, measured_tokens=64)


def _plain_machine(model: str, quantization: str) -> AbstractContextManager[Machine]:
    return machine(Setup(H100, _MODELS[model]), times_made_up_drafts=True, draft="none", quantization=quantization)


TABLES: dict[str, Callable[[], Iterator[Cell]]] = {
    "kernels": single_kernels,
    "passes": passes,
    "plain": plain,
    "round": head_round,
    "speedups": speedups,
    "long": long_context,
    "offloaded": offloaded,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"any of {', '.join(TABLES)}; by default, all")
    names = parser.parse_args().tables or list(TABLES)
    if unknown := [name for name in names if name not in TABLES]:
        parser.error(f"there is no table {unknown[0]}; choose from {', '.join(TABLES)}")
    for name in names:
        print(f"{name}: {TABLES[name].__doc__}\n{'':44}{'measured':>10}{'modelled':>10}{'error':>8}")
        cells = []
        for cell in TABLES[name]():
            print(f"{cell.name:44}{cell.measured:10,.2f}{cell.modelled:10,.2f}{cell.error:+8.1%}", flush=True)
            cells.append(cell)
        worst, mean = max(cells, key=lambda cell: abs(cell.error)), statistics.mean(abs(cell.error) for cell in cells)
        print(f"Over {len(cells)} figures the mean error is {mean:.1%}.")
        print(f"The worst is {worst.error:+.1%}: {worst.name}.\n")


if __name__ == "__main__":
    main()
