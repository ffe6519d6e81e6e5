"""Each model with no drafter: its start, its forward passes, its kernels, and its decode and prefill speeds."""

import gc
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.decoding import decoding
from benchmarks.dummy_models import write_model, write_q4_k_m
from benchmarks.gpu_check.scale import Rows, Scale
from paceline.build import Runtime, build
from paceline.config import EngineOptions
from paceline.runner.profiling import time_pass
from paceline.sampling.params import SamplingParams

_NAME_LENGTH = 32


def speeds(scale: Scale, model: str, weights: str) -> Rows:
    """`model` is a field of the scale. `weights` is a quantization, or Q4_K_M for such a file."""
    with plain_engine(scale, model, weights) as (runtime, start_seconds):
        runner = runtime.engine.runner
        yield {"start_seconds": start_seconds}
        for rows in scale.pass_rows:
            yield {"rows": rows, "ms": 1000 * statistics.median(time_pass(runner, rows) for _ in range(scale.repeats))}
        for requests, prompt_tokens in scale.plain_loads:
            load = scale.load._replace(requests=requests, prompt_tokens=prompt_tokens, warm_up_tokens=scale.repeats)
            with decoding(runtime, load) as decode:
                yield {"requests": requests, "prompt_tokens": prompt_tokens, "tokens_per_second": decode().rate}
        for length in scale.prefills[: None if (model, weights) == ("medium", "none") else 1]:
            # The first time, cuDNN plans for the lengths.
            first, later = (_prefill_rate(runtime, length, seed) for seed in (length, length + 1))
            yield {"prefill": length, "tokens_per_second": later, "the_first_time": first}
        if torch.cuda.is_available():  # last, since the profiler may leave launches slower
            yield from _kernels_of_a_pass(runtime)


def offline_batch(scale: Scale) -> Rows:
    """Runs many prompts as `LLM.generate` does, and times the garbage collector."""
    num_prompts, length = 6 * scale.large_batches[-1], scale.load.prompt_tokens // 4
    params, rng = SamplingParams(max_tokens=length, ignore_eos=True, temperature=1, seed=0), np.random.default_rng(0)
    moments: list[float] = []
    with plain_engine(scale, "medium", "none") as (runtime, _):
        prompts = rng.integers(runtime.engine.runner.vocab_size, size=(num_prompts, length)).tolist()
        gc.callbacks.append(lambda phase, info: moments.append(time.perf_counter()))
        started = time.perf_counter()
        runtime.sync_engine.results([runtime.input_processor.create_requests(prompt, params) for prompt in prompts])
        seconds = time.perf_counter() - started
        gc.callbacks.pop()
    collecting = sum(moments[1::2]) - sum(moments[::2])
    yield {
        "prompts": num_prompts,
        "tokens_per_second": num_prompts * length / seconds,
        "gc_share": collecting / seconds,
    }


@contextmanager
def plain_engine(scale: Scale, model: str, weights: str) -> Iterator[tuple[Runtime, float]]:
    """Yields the engine and the seconds that it took to start. A GGUF file is really read."""
    with tempfile.TemporaryDirectory() as folder:
        if weights == "Q4_K_M":
            path, options = write_q4_k_m(Path(folder, "model.gguf"), getattr(scale, model)), {}
        else:
            path = write_model(Path(folder), getattr(scale, model))
            options = {"load_format": "dummy", "quantization": weights}
        started = time.perf_counter()
        with closing(build(path, EngineOptions(device="cuda", draft=("none",), **scale.options, **options))) as runtime:
            yield runtime, time.perf_counter() - started


def _prefill_rate(runtime: Runtime, length: int, seed: int) -> float:
    prompt = np.random.default_rng(seed).integers(runtime.engine.runner.vocab_size, size=length).tolist()
    started = time.perf_counter()
    runtime.sync_engine.results([runtime.input_processor.create_requests(prompt, SamplingParams(max_tokens=1))])
    return length / (time.perf_counter() - started)


def _kernels_of_a_pass(runtime: Runtime) -> Rows:
    """Yields those that run in most layers. The profiler makes each seem a little slower."""
    num_layers = len(runtime.engine.runner.decoder.spec.layers)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        time_pass(runtime.engine.runner, 1)
    counts, microseconds = Counter[str](), Counter[str]()
    for event in profiler.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            counts[name := event.name.removeprefix("void ")[:_NAME_LENGTH]] += 1
            microseconds[name] += event.device_time
    yield {"launches_a_layer": counts.total() / num_layers}
    for name, total in microseconds.most_common():
        if 4 * counts[name] >= num_layers:
            yield {"kernel": name, "launches": counts[name], "microseconds": total / counts[name]}
