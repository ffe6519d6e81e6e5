"""Prints the model beside what a real H100 measured, with its error.

python -m benchmarks.modelled_gpu.compare
python -m benchmarks.modelled_gpu.compare kernels passes
"""

import argparse
import statistics
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

from benchmarks.dummy_models import LLAMA_8B, QWEN_32B
from benchmarks.gpu_check import papers
from benchmarks.gpu_check.scale import Scale
from benchmarks.made_up_tokens import ACCEPTANCE
from benchmarks.modelled_gpu import measured
from benchmarks.modelled_gpu.backend import ModelledBackend
from benchmarks.modelled_gpu.cases import SETUPS, Machine, Setup, frozen_heap, machine
from benchmarks.modelled_gpu.clock import Host
from benchmarks.modelled_gpu.constants import H100
from benchmarks.modelled_gpu.device import ModelledDevice, modelled_launches
from benchmarks.modelled_gpu.kernels import hollow
from paceline.backends.segments import PAGE_TOKENS, Retrieval, Segment, SegmentBatch, pages_for, shared_table
from paceline.backends.shapes import KvShape, LinearShape
from paceline.runner.profiling import time_pass

MODELS = {"8B": LLAMA_8B, "32B": QWEN_32B}
_PASS_REPEATS = 9


class Cell(NamedTuple):
    name: str
    measured: float
    modelled: float

    @property
    def error(self) -> float:
        return self.modelled / self.measured - 1


def single_kernels() -> Iterator[Cell]:
    """Microseconds. The constants were fitted to these."""
    device = ModelledDevice(H100, Host(0))
    ops = ModelledBackend(device, ACCEPTANCE, LLAMA_8B["vocab_size"])

    def microseconds(operation: Callable[..., object], *arguments: object) -> float:
        before = device.busy_seconds
        with device.host.running(), modelled_launches({device.host: device}):
            operation(*arguments)
        return 1e6 * (device.busy_seconds - before)

    def attention(requests: int, rows: int, length: int, asked: Retrieval | None = None) -> float:
        heads, kv_heads, dim = (LLAMA_8B[name] for name in ("num_attention_heads", "num_key_value_heads", "head_dim"))
        table = shared_table(range(pages_for(length)))
        segments = SegmentBatch.of([Segment([0] * rows, range(rows), length, table, retrieval=asked)] * requests)
        plan = ops.plan(ops.new_cache(KvShape(2, kv_heads, dim, "bfloat16"), 1), segments, num_heads=heads)
        settings = ops.new_attention(scale=1, rope=None, query_norm=None, key_norm=None)
        arguments = plan.attend, hollow(requests * rows, 1), 0, settings
        microseconds(*arguments)  # The first layer of a pass also prepares the layout.
        return microseconds(*arguments)

    for weight_format, figures in measured.PRODUCTS.items():
        weight = ops.new_linear(LinearShape(*measured.PRODUCT_SHAPE, weight_format), [])
        for rows, figure in zip(measured.PRODUCT_ROWS, figures, strict=True):
            yield Cell(f"{weight_format}, {rows} rows", figure, microseconds(ops.linear, hollow(rows, 1), weight))
    for (requests, rows, length), figure in measured.ATTENTION.items():
        yield Cell(f"attention, {requests} x {rows} rows at {length}", figure, attention(requests, rows, length))
    for (rows, length), figure in measured.REFRESH.items():
        extra = attention(1, rows, length, Retrieval(range(length // PAGE_TOKENS), 1, rows)) - attention(
            1, rows, length
        )
        yield Cell(f"a refresh, {rows} rows at {length}", figure, extra)


def passes() -> Iterator[Cell]:
    """Milliseconds. The constants were fitted to these."""
    for (model, quantization), figures in measured.PASSES.items():
        with _plain_machine(model, quantization) as running:
            for rows, figure in zip(measured.PASS_ROWS, figures, strict=True):
                times = [time_pass(running.runtime.engine.runner, rows) for _ in range(_PASS_REPEATS)]
                yield Cell(f"{model}, {quantization}, {rows} rows", figure, 1e3 * statistics.median(times))


def plain() -> Iterator[Cell]:
    """Tokens/s with no drafter."""
    for key in measured.DECODE | measured.PREFILL:
        with _plain_machine(*key) as running:
            for (requests, tokens), figure in measured.DECODE.get(key, {}).items():
                load = Scale().load._replace(requests=requests, prompt_tokens=tokens, warm_up_tokens=Scale().repeats)
                rate = running.measure(load).decoded.rate
                yield Cell(f"{', '.join(key)}, decode of {requests} at {tokens}", figure, rate)
            for tokens, figure in measured.PREFILL.get(key, {}).items():
                yield Cell(f"{', '.join(key)}, prefill of {tokens}", figure, tokens / running.prefill_seconds(tokens))


def speedups() -> Iterator[Cell]:
    """Speed over no drafter, under the very loads of gpu-check. The measured engine made its GPU wait for Python."""
    for (name, mode), figures in measured.SPEEDUPS.items():
        options = {"draft_mode": mode} if mode else {}
        with machine(SETUPS[name], **options) as running:
            for requests, figure in figures.items():
                load, runtime = Scale().load._replace(requests=requests), running.runtime
                with frozen_heap():
                    drafted, _ = papers._compare(load, runtime, {name: (runtime, {})})
                yield Cell(", ".join(filter(None, [name, mode, f"{requests} requests"])), figure, drafted["over_plain"])


def long_context() -> Iterator[Cell]:
    """Tokens/s of the 8B with a head, under the very loads of gpu-check."""
    with machine(SETUPS["8B-head"], verify="partial") as running:
        runtime = running.runtime
        runtime.engine.runner.backend.drift = papers._DRIFT
        for (requests, tokens), figures in measured.LONG.items():
            load = Scale().load._replace(requests=requests, prompt_tokens=tokens)
            with frozen_heap():
                rows = list(papers._compare(load, runtime, papers._verifiers(runtime)))
            rates = {row["contender"]: row["tokens_per_second"] for row in rows}
            for name, figure in zip(measured.LONG_CONTENDERS, figures, strict=True):
                yield Cell(f"{name}, {requests} at {tokens}", figure, rates[name])


def _plain_machine(model: str, quantization: str) -> AbstractContextManager[Machine]:
    return machine(Setup(H100, MODELS[model]), draft="none", quantization=quantization)


TABLES: dict[str, Callable[[], Iterator[Cell]]] = {
    "kernels": single_kernels,
    "passes": passes,
    "plain": plain,
    "speedups": speedups,
    "long": long_context,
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
