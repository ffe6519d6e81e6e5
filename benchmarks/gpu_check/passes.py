"""The times of forward passes and of single kernels, from which the modelled GPU is to be calibrated."""

import gc
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from triton.runtime.errors import OutOfResources

from benchmarks.decoding import decoding
from benchmarks.dummy_models import write_model
from benchmarks.gpu_check.scale import Rows, Scale
from benchmarks.modelled_gpu.cases import build_on
from paceline.backends.cuda.backend import CudaBackend
from paceline.backends.cuda.kernels import attention, matmul
from paceline.backends.protocol import KvShape, LinearShape
from paceline.backends.segments import Segment, SegmentBatch, pages_for, shared_table


def by_rows(scale: Scale) -> Rows:
    """Times passes in each weight format, beside what the policy's latency model predicts."""
    with tempfile.TemporaryDirectory() as folder:
        model = write_model(Path(folder), scale.medium)
        for quantization in ["none", "int8", "fp8"][: 2 + CudaBackend().traits.has_fp8]:
            yield from _time_passes(model, quantization, scale)
            gc.collect()  # Each engine takes most of the GPU's memory.
        yield {"engine": "transformers", "tokens_per_second": _transformers_rate(model, scale)}


def tiles(scale: Scale) -> Rows:
    """Times the two main kernels with other launch settings than their own, which come first."""
    ops, shape, context = CudaBackend(), scale.medium, scale.contexts[0]
    heads, kv_heads, dim = shape["num_attention_heads"], shape["num_key_value_heads"], shape["head_dim"]
    works: dict[str, tuple[Any, str, Callable[[], object]]] = {}
    settings = ops.new_attention(scale=1.0, rope=None, query_norm=None, key_norm=None)
    num_requests, num_pages = scale.head_batches[-1], pages_for(context)
    cache = ops.new_cache(KvShape(1, kv_heads, dim, "bfloat16"), num_requests * num_pages).zero_()
    tables = [shared_table(range(index * num_pages, (index + 1) * num_pages)) for index in range(num_requests)]
    for rows in 1, 16:
        segments = SegmentBatch.of([Segment([0] * rows, range(rows), context, table) for table in tables])
        qkv = torch.zeros(num_requests * rows, (heads + 2 * kv_heads) * dim, device=ops.device)
        work = partial(ops.attend, qkv, ops.plan(cache, segments, num_heads=heads), 0, settings)
        works[f"attention, {rows} rows a request"] = attention, "_attend", work
    for weight_format, rows in [("int8", 8), ("q4_k", 8), ("fp8", 256)][: 2 + ops.traits.has_fp8]:
        weight = ops.new_linear(LinearShape(2 * shape["intermediate_size"], shape["hidden_size"], weight_format), [])
        work = partial(ops.linear, torch.zeros(rows, shape["hidden_size"], device=ops.device), weight)
        works[f"{weight_format} product, {rows} rows"] = matmul, "_matmul", work

    for name, (module, kernel, work) in works.items():
        for launch in {}, *({"num_stages": stages, "num_warps": warps} for stages, warps in scale.stages_and_warps):
            with mock.patch.object(module, kernel, _Relaunched(getattr(module, kernel), launch)):
                try:
                    yield {"kernel": name, **launch, "microseconds": 1e6 * _replay_seconds(ops, work, scale.repeats)}
                except OutOfResources:
                    yield {"kernel": name, **launch, "microseconds": None}


class _Relaunched:
    def __init__(self, kernel: Any, settings: dict[str, int]) -> None:
        self._kernel, self._settings = kernel, settings

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return lambda *arguments, **keywords: self._kernel[grid](*arguments, **keywords | self._settings)


def _replay_seconds(ops: CudaBackend, work: Callable[[], Any], repeats: int) -> float:
    work()
    replay = ops._device.record(lambda: [work() for _ in range(repeats)])
    replay()
    started = ops.mark_time()
    replay()
    return ops.seconds_between(started, ops.mark_time()) / repeats


def _time_passes(model: str, quantization: str, scale: Scale) -> Rows:
    options = {**scale.options, "draft": "lookup", "quantization": quantization}
    started = time.perf_counter()
    with closing(build_on(CudaBackend(), model, options)) as runtime:
        runner, start_seconds = runtime.engine.runner, time.perf_counter() - started
        for rows in scale.pass_rows:
            seconds = statistics.median(runner.time_pass(rows) for _ in range(scale.repeats))
            predicted = runtime.latency_model.seconds(rows)
            yield {"quantization": quantization, "rows": rows, "ms": 1000 * seconds, "predicted_ms": 1000 * predicted}
        with decoding(runtime, scale.load, speculative=False) as decode:
            rate = decode().rate
        yield {
            "quantization": quantization,
            "tokens_per_second": rate,
            "gb_per_second": rate * runner.bytes_per_pass(scale.load.prompt_tokens) / 1e9,
            "start_seconds": start_seconds,
        }


def _transformers_rate(folder: str, scale: Scale) -> float:
    """Returns the decode rate of transformers' default `generate` (eager, with SDPA), without the first token."""
    with CudaBackend().device as device:
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    prompt = torch.zeros((1, scale.load.prompt_tokens), dtype=torch.long, device=device)

    def seconds(tokens: int) -> float:
        started = time.perf_counter()
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        model.generate(prompt, attention_mask=prompt + 1, do_sample=False, **lengths).cpu()
        return time.perf_counter() - started

    seconds(2)
    return scale.load.measured_tokens / (seconds(1 + scale.load.measured_tokens) - seconds(1))
