"""Perplexity on stretches of a text, each read from an empty context."""

import math

import numpy as np

from paceline.backends.protocol import Segment
from paceline.bench.charts import Chart
from paceline.bench.report import Report
from paceline.build import Runtime
from paceline.engine.model_runner import ModelRunner
from paceline.errors import OptionError
from paceline.sampling.logprobs import log_softmax
from paceline.utils.progress import Reporter

_CHUNK_ROWS = 96


def measure_perplexity(runtime: Runtime, text: str, windows: int, length: int, reporter: Reporter) -> Report:
    model = runtime.engine.runner
    tokens = runtime.input_processor.tokenizer.encode(text, add_special_tokens=False)
    if length > (most := min(model.max_model_len, model.allocator.capacity, len(tokens))):
        raise OptionError(f"--window-tokens must be at most {most:,} for this model and text")
    windows = min(windows, len(tokens) // length)
    losses = []
    with reporter.task("Scoring", windows) as advance:
        for number in range(windows):
            start = number * (len(tokens) // windows)
            losses.append(_mean_loss(model, tokens[start : start + length]))
            advance(1)
    perplexity, scored = math.exp(sum(losses) / windows), windows * (length - 1)
    results = {"perplexity": perplexity, "scored_tokens": scored, "window_losses": losses}
    table = [["perplexity", "tokens"], [f"{perplexity:.4f}", str(scored)]]
    each = (("a window", number, math.exp(loss)) for number, loss in enumerate(losses, 1))
    chart = Chart.of("Perplexity along the text", "window", "perplexity", each, ("all", perplexity))
    return Report("perplexity", {"windows": windows, "window_tokens": length}, results, table, charts=[chart])


def _mean_loss(model: ModelRunner, tokens: list[int]) -> float:
    total = 0.0
    with model.borrowed_pages(len(tokens)) as table:
        for start in range(0, len(tokens) - 1, _CHUNK_ROWS):
            end = min(start + _CHUNK_ROWS, len(tokens) - 1)
            logits = model.forward([Segment(tokens[start:end], range(start, end), end, table, logit_rows=end - start)])
            total -= log_softmax(model.backend.to_host(logits))[
                np.arange(end - start), tokens[start + 1 : end + 1]
            ].sum()
    return total / (len(tokens) - 1)
