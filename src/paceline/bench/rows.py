"""The time of a forward pass by its rows."""

import math
import statistics
import time
from dataclasses import asdict

import torch

from paceline.backends.protocol import PAGE_TOKENS
from paceline.bench.charts import Chart
from paceline.bench.report import Report, Spread
from paceline.build import Runtime
from paceline.errors import OptionError
from paceline.utils.progress import Reporter
from paceline.utils.resources import format_bytes

_ROWS = (1, 2, 3, 4, 5, 6, 8, 12, 16)
_PROBE_BYTES = 2**30


def measure_rows(runtime: Runtime, context: int, repeats: int, reporter: Reporter) -> Report:
    model = runtime.engine.runner
    if context > (most := min(model.max_model_len, model.allocator.capacity) - max(_ROWS)):
        raise OptionError(f"--context must be at most {most:,} for this model and KV cache")
    # Every page is written once: one that never was costs no memory traffic to read.
    for slots in range(0, context + max(_ROWS), PAGE_TOKENS):
        model.time_pass(1, slots)
    seconds: dict[int, list[float]] = {rows: [] for rows in _ROWS}
    with reporter.task("Measuring", repeats) as advance:
        for _ in range(repeats):
            for rows in _ROWS:
                seconds[rows].append(model.time_pass(rows, context))
            advance(1)

    results, table = {}, [["rows", "ms", "over 1 row"]]
    for rows, times in seconds.items():
        ratio = Spread.of([time / single for time, single in zip(times, seconds[1], strict=True)])
        results[str(rows)] = {"seconds": statistics.median(times), "over_one_row": asdict(ratio)}
        table.append([str(rows), f"{statistics.median(times) * 1e3:.1f}", str(ratio)])
    bandwidth, read = _bandwidth(model.backend.device), model.bytes_a_pass(context)
    limit = 1e3 * read / bandwidth
    note = f"A pass reads {format_bytes(read)}. Torch sums {format_bytes(bandwidth)} a second here: {limit:.1f} ms."
    points = (("a pass", rows, 1e3 * statistics.median(times)) for rows, times in seconds.items())
    chart = Chart.of("Cost against rows", "rows", "ms", points, ("the time to read its memory", limit))
    settings = {"context": context, "repeats": repeats, "bytes_a_pass": read, "memory_bytes_per_second": bandwidth}
    return Report("rows", settings, results, table, [note], [chart])


def _bandwidth(device: torch.device) -> float:
    """The best of a few reads of more than any cache holds."""
    values, best = torch.ones(_PROBE_BYTES // 4, device=device), math.inf
    for _ in range(7):
        started = time.perf_counter()
        values.sum().item()
        best = min(best, time.perf_counter() - started)
    return _PROBE_BYTES / best
