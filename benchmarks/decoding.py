"""Keeps a batch decoding in an engine, and measures its steady state."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from paceline.build import Runtime
from paceline.sampling.params import SamplingParams

_MAX_LEAD = 4  # No request may end while it is measured, so its limit is this many times the mean answer.


class Load(NamedTuple):
    requests: int
    prompt_tokens: int = 512
    # For the mean request: the tokens during which the policy settles, and those that are then measured.
    warm_up_tokens: int = 128
    measured_tokens: int = 256


class Decoded(NamedTuple):
    tokens: int
    rounds: int
    seconds: float

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds


@contextmanager
def decoding(runtime: Runtime, load: Load, **settings: object) -> Iterator[Callable[[], Decoded]]:
    """Prefills and warms up. Yields a function that runs the measured rounds."""
    engine, scheduler, rng = runtime.text_engine, runtime.engine.scheduler, np.random.default_rng(0)
    room = runtime.engine.runner.max_model_len - load.prompt_tokens
    max_tokens = min(_MAX_LEAD * (load.warm_up_tokens + load.measured_tokens) + 8 * load.requests, room)
    requests = []
    for seed in range(load.requests):
        params = SamplingParams(
            **{"max_tokens": max_tokens, "temperature": 0, "ignore_eos": True, "seed": seed} | settings
        )
        prompt = rng.integers(runtime.engine.runner.vocab_size, size=load.prompt_tokens).tolist()
        requests += runtime.input_processor.create_requests(prompt, params)
        engine.add(requests[-1])

    def decode(tokens_each: int) -> Decoded:
        started, tokens, rounds = time.perf_counter(), 0, 0
        while tokens < tokens_each * load.requests:
            outputs = engine.step()
            if scheduler.running < load.requests or any(output.finish_reason for output in outputs):
                raise RuntimeError("a request has ended or was preempted, so the batch is not full")
            tokens += sum([len(output.token_ids) for output in outputs])
            rounds += 1
        return Decoded(tokens, rounds, time.perf_counter() - started)

    try:
        while any(len(request.tokens) == request.prompt_length for request in requests):
            if any(output.finish_reason for output in engine.step()):
                raise RuntimeError(f"{load.requests} requests of {load.prompt_tokens} tokens do not run at once")
        decode(load.warm_up_tokens)
        yield lambda: decode(load.measured_tokens)
    finally:
        for request in requests:
            engine.remove(request)
        engine.step()  # takes the result of the last pass
