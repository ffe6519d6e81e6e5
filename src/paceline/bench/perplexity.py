"""Measures perplexity on evenly spaced windows of a text. Each window starts from an empty context."""

import math

import numpy as np

from paceline.bench.charts import Chart
from paceline.bench.report import Report
from paceline.build import Runtime
from paceline.errors import OptionError
from paceline.runner.model_runner import ModelRunner
from paceline.sampling.logprobs import log_softmax
from paceline.utils.progress import Reporter

_CHUNK_ROWS = 96


def measure_perplexity(runtime: Runtime, text: str, num_windows: int, window_tokens: int, reporter: Reporter) -> Report:
    model = runtime.engine.runner
    tokens = runtime.input_processor.tokenizer.encode(text, add_special_tokens=False)
    max_window_tokens = min(model.max_model_len, model.allocator.capacity, len(tokens))
    if window_tokens > max_window_tokens:
        raise OptionError(f"--window-tokens must be at most {max_window_tokens:,} for this model and text")
    num_windows = min(num_windows, len(tokens) // window_tokens)
    losses = []
    with reporter.task("Scoring", num_windows) as advance:
        for index in range(num_windows):
            start = index * (len(tokens) // num_windows)
            losses.append(_mean_loss(model, tokens[start : start + window_tokens]))
            advance(1)
    perplexity = math.exp(sum(losses) / num_windows)
    num_scored = num_windows * (window_tokens - 1)
    results = {"perplexity": perplexity, "scored_tokens": num_scored, "window_losses": losses}
    table = [["perplexity", "tokens"], [f"{perplexity:.4f}", str(num_scored)]]
    points = (("a window", index, math.exp(loss)) for index, loss in enumerate(losses, 1))
    chart = Chart.of("Perplexity along the text", "window", "perplexity", points, ("all", perplexity))
    settings = {"windows": num_windows, "window_tokens": window_tokens}
    return Report("perplexity", settings, results, table, charts=[chart])


def _mean_loss(model: ModelRunner, tokens: list[int]) -> float:
    """Returns the mean negative log-likelihood of every token but the first."""
    total, end = 0.0, 1
    for logits in model.text_logits(tokens[:-1], _CHUNK_ROWS):
        logprobs = log_softmax(model.backend.to_host(logits))
        start, end = end, end + len(logprobs)
        total -= logprobs[np.arange(end - start), tokens[start:end]].sum()
    return total / (len(tokens) - 1)
