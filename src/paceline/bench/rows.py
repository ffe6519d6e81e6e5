"""Measures how the time of a forward pass grows with its number of rows."""

import math
import statistics
import time
from dataclasses import asdict

import torch

from paceline.backends.segments import PAGE_TOKENS
from paceline.bench.charts import Chart
from paceline.bench.report import Report, Spread
from paceline.build import Runtime
from paceline.errors import OptionError
from paceline.runner.profiling import bytes_per_pass, time_pass
from paceline.utils.progress import Reporter
from paceline.utils.resources import format_bytes

_ROWS = (1, 2, 3, 4, 5, 6, 8, 12, 16)
_PROBE_BYTES = 2**30


def measure_rows(runtime: Runtime, context: int, repeats: int, reporter: Reporter) -> Report:
    model = runtime.engine.runner
    max_context = min(model.max_model_len, model.allocator.capacity) - max(_ROWS)
    if context > max_context:
        raise OptionError(f"--context must be at most {max_context:,} for this model and KV cache")
    # Write every KV page once, since reading memory that was never written costs no bandwidth.
    for slots in range(0, context + max(_ROWS), PAGE_TOKENS):
        time_pass(model, 1, slots)
    seconds: dict[int, list[float]] = {rows: [] for rows in _ROWS}
    with reporter.task("Measuring", repeats) as advance:
        for _ in range(repeats):
            for rows in _ROWS:
                seconds[rows].append(time_pass(model, rows, context))
            advance(1)

    results = {}
    table = [["rows", "ms", "over 1 row"]]
    for rows, times in seconds.items():
        ratio = Spread.of([elapsed / one_row for elapsed, one_row in zip(times, seconds[1], strict=True)])
        results[str(rows)] = {"seconds": statistics.median(times), "over_one_row": asdict(ratio)}
        table.append([str(rows), f"{statistics.median(times) * 1e3:.1f}", str(ratio)])
    bandwidth = _bandwidth(model.backend.device)
    bytes_read = bytes_per_pass(model, context)
    min_ms = 1e3 * bytes_read / bandwidth
    note = (
        f"A forward pass reads {format_bytes(bytes_read)}. At the {format_bytes(bandwidth)} a second that torch reads "
        f"on this machine, that takes {min_ms:.1f} ms."
    )
    points = (("a pass", rows, 1e3 * statistics.median(times)) for rows, times in seconds.items())
    chart = Chart.of("Cost against rows", "rows", "ms", points, ("the time to read its memory", min_ms))
    settings = {
        "context": context,
        "repeats": repeats,
        "bytes_a_pass": bytes_read,
        "memory_bytes_per_second": bandwidth,
    }
    return Report("rows", settings, results, table, [note], [chart])


def _bandwidth(device: torch.device) -> float:
    """Returns the memory bandwidth in bytes per second: the best of a few sums of a tensor that fits in no cache."""
    values = torch.ones(_PROBE_BYTES // 4, device=device)
    best_seconds = math.inf
    for _ in range(7):
        started = time.perf_counter()
        values.sum().item()
        best_seconds = min(best_seconds, time.perf_counter() - started)
    return _PROBE_BYTES / best_seconds
