"""The times of single operations, each as one of many in a graph. A product's weights are not in the GPU's cache."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.dummy_models import Shape
from benchmarks.gpu_check.scale import Rows, Scale
from paceline.backends.cuda import sampler
from paceline.backends.cuda.backend import CudaBackend
from paceline.backends.cuda.kernels import sampling
from paceline.backends.cuda.plan import Plan
from paceline.backends.retrieval import best_blocks
from paceline.backends.sampling import SampleBatch, SamplerSettings, SamplerState
from paceline.backends.segments import ROOT, Recurrence, Retrieval, Segment, SegmentBatch, pages_for, shared_table
from paceline.backends.shapes import DeltaNetShape, KvShape, LinearShape, Routing
from paceline.loader.weights import DummyWeights

Case = tuple[Mapping[str, Any], Sequence[Callable[[], object]]]  # its description, and works that take turns
_COPIES = 3  # of a matrix, which together overflow the cache
_PRODUCT_FORMATS = "bfloat16", "q4_k", "q6_k", "w4_g128", "q8_0", "int8", "fp8_g128", "fp8"
_REPLAYED_TOKENS = 7  # the mean since a recurrent layer last saved its state


def products(scale: Scale) -> Rows:
    """The largest product of the 8B and its experts' kin, through the libraries and through our own kernel."""
    return timed(scale, product_cases(scale))


def attention(scale: Scale) -> Rows:
    """One layer, with the writing of its KV."""
    return timed(scale, attention_cases(scale))


def others(scale: Scale) -> Rows:
    """A recurrent layer, a refresh, the filters of sampling and a quantized embedding."""
    return timed(scale, other_cases(scale))


def timed(scale: Scale, cases: Iterator[Case]) -> Rows:
    device = CudaBackend()._device
    for description, works in cases:
        for work in works:
            work()
        replay = device.record(lambda works=works: [work() for work in islice(cycle(works), scale.repeats)])
        replay()
        started = device.mark_time()
        replay()
        yield {**description, "microseconds": 1e6 * device.seconds_between(started, device.mark_time()) / scale.repeats}


def product_cases(scale: Scale) -> Iterator[Case]:
    libraries, own = CudaBackend(notify=print), CudaBackend()
    own._device.has_libraries = False
    dummy, hidden, mixture = DummyWeights(own.device), scale.medium["hidden_size"], scale.mixture
    shapes = [LinearShape(2 * scale.medium["intermediate_size"], hidden, name) for name in _PRODUCT_FORMATS]
    libraries.prepare_linears([([shape], 0) for shape in shapes])

    def rows_of(shape: LinearShape) -> Iterator[Tensor]:
        return dummy.matrix("", shape.outputs, shape.inputs, None, shape.format)

    for kernel, ops in ("library", libraries), ("own", own):
        for shape in shapes[kernel == "own" :]:
            copies = [ops.new_linear(shape, rows_of(shape)) for _ in range(_COPIES)]
            for rows in scale.product_rows:
                works = [partial(_run, ops.linear, _random(ops, rows, hidden), weight) for weight in copies]
                yield {"format": shape.format, "kernel": kernel, "rows": rows}, works
        width, inner, count = mixture["hidden_size"], mixture["moe_intermediate_size"], mixture["num_experts"]
        halves = LinearShape(2 * inner, width, "q4_k", "silu"), LinearShape(width, inner, "q4_k")
        experts = [ops.new_experts(shape, [rows_of(shape) for _ in range(count)]) for shape in halves]
        routing = Routing(mixture["num_experts_per_tok"], True)
        for rows in scale.product_rows:
            x, routes = _random(ops, rows, width), [_random(ops, rows, count) for _ in range(scale.repeats)]
            works = [partial(_run, ops.mix_experts, x, logits, routing, *experts) for logits in routes]
            yield {"format": "q4_k experts, both products", "kernel": kernel, "rows": rows}, works


def attention_cases(scale: Scale) -> Iterator[Case]:
    ops, chunk, longest, short = (
        CudaBackend(notify=print),
        scale.prefills[0],
        scale.contexts[-1],
        scale.load.prompt_tokens,
    )
    prefills = [(1, chunk, chunk * chunks) for chunks in (1, 4, 16)]
    trees = [*((1, rows, longest) for rows in (1, 16, 32, 64)), (scale.long_batch, 32, longest), (8, 32, short)]
    batches = [(requests, 1, short) for requests in (1, *scale.large_batches[::2])]
    cases = [
        (scale.medium, "bfloat16", *one)
        for one in (*prefills, *trees, *batches, (scale.large_batches[0], 1, 8 * short))
    ]
    cases += [(scale.hybrid, "bfloat16", *one) for one in prefills]
    cases += [
        (scale.medium, name, *one)
        for name in ("int8", "fp8")[: 1 + ops.traits.has_fp8]
        for one in (trees[0], prefills[1])
    ]
    for shape, kv_format, requests, rows, length in cases:
        description = {
            "head_dim": shape["head_dim"],
            "kv": kv_format,
            "requests": requests,
            "rows": rows,
            "slots": length,
        }
        yield description, [attention_work(ops, shape, kv_format, requests, rows, length)[0]]


def other_cases(scale: Scale) -> Iterator[Case]:
    ops, length, vocab_size = CudaBackend(), scale.contexts[-1], scale.medium["vocab_size"]
    for requests, rows in (1, scale.prefills[0]), (1, 1), (scale.large_batches[0], 1), (1, 32):
        yield (
            {"operation": "delta rule", "requests": requests, "rows": rows},
            [delta_work(ops, scale.hybrid, requests, rows)],
        )

    # A refresh adds the difference of the first two in each layer, and the third once.
    retrieval = Retrieval(range(1, length // 16 - 3), max(length // 16 // 15, 1), chain_rows=20)
    for name, asked in ("attention of 48 rows", None), ("the same, scoring blocks", retrieval):
        work, plan = attention_work(ops, scale.medium, "bfloat16", 1, 48, length, asked)
        yield {"operation": name, "slots": length}, [work]
    scores = _random(ops, scale.medium["num_hidden_layers"] * plan.cache.shape[2], retrieval.blocks.stop).float()
    yield {"operation": "choosing the blocks of all layers"}, [partial(_run, best_blocks, retrieval, scores)]

    for rows in 1, scale.large_batches[-1]:
        logits, zeros = _random(ops, rows, vocab_size).float(), np.zeros(rows, np.int64)
        for filters in {}, {"top_p": 0.9}, {"top_k": 50, "top_p": 0.9}:
            state, nodes = SamplerState(SamplerSettings(1.0, **filters), 0, [0], vocab_size), np.zeros((1, 1), np.int64)
            batch = SampleBatch([state], nodes, nodes + ROOT, np.arange(rows), zeros, zeros + ROOT, zeros, {})
            draws = sampler.UploadedBatch(ops._device, vocab_size, batch).draws
            yield (
                {"operation": "sampling", "rows": rows, **filters},
                [partial(_run, sampling.rank, logits, vocab_size, draws, 1, 0.0)],
            )

    table = ops.new_linear(LinearShape(vocab_size, scale.medium["hidden_size"], "q4_k", is_embedding=True), [])
    yield {"operation": "a q4_k embedding"}, [partial(_run, ops.embed, table, ops.new_indices(np.zeros(1, np.int32)))]


def attention_work(
    ops: CudaBackend,
    shape: Shape,
    kv_format: str,
    requests: int,
    rows: int,
    length: int,
    asked: Retrieval | None = None,
) -> tuple[Callable[[], None], Plan]:
    """With a retrieval, the rows after its chain are a tree. Only the first of two layers runs, so none chooses."""
    heads, kv_heads, dim = shape["num_attention_heads"], shape["num_key_value_heads"], shape["head_dim"]
    num_pages, parents = pages_for(length), [ROOT] * (rows - asked.chain_rows if asked else 0)
    cache = ops.new_cache(KvShape(2, kv_heads, dim, kv_format), requests * num_pages)
    tables = [shared_table(range(index * num_pages, (index + 1) * num_pages)) for index in range(requests)]
    settings = ops.new_attention(scale=dim**-0.5, rope=None, query_norm=None, key_norm=None)
    whole = SegmentBatch.of([Segment([0] * length, range(length), length, table) for table in tables])
    ops.write_kv(
        _random(ops, requests * length, 2 * kv_heads * dim), ops.plan(cache, whole, num_heads=heads), 0, settings
    )
    segments = [Segment([0] * rows, range(rows), length, table, parents, retrieval=asked) for table in tables]
    plan = ops.plan(cache, SegmentBatch.of(segments), num_heads=heads)
    return partial(_run, plan.attend, _random(ops, requests * rows, (heads + 2 * kv_heads) * dim), 0, settings), plan


def delta_work(ops: CudaBackend, shape: Shape, requests: int, rows: int) -> Callable[[], None]:
    """A request with few rows replays some tokens, and all of its rows but the first are a tree."""
    sizes = DeltaNetShape(
        num_key_heads=shape["linear_num_key_heads"],
        num_value_heads=shape["linear_num_value_heads"],
        key_dim=shape["linear_key_head_dim"],
        value_dim=shape["linear_value_head_dim"],
        conv_width=shape["linear_conv_kernel_dim"],
    )
    length, ones = _REPLAYED_TOKENS + rows, torch.ones(sizes.num_value_heads)
    num_pages, parents = pages_for(length), [(node - 1) // 2 for node in range(rows - 1 if rows <= 64 else 0)]
    inputs = KvShape(1, 1, sizes.input_width, "bfloat16", holds_inputs=True)
    cache, states = ops.new_cache(inputs, requests * num_pages).zero_(), ops.new_states(sizes, 1, requests).zero_()
    tables = [shared_table(range(index * num_pages, (index + 1) * num_pages)) for index in range(requests)]
    segments = SegmentBatch.of([Segment([0] * rows, range(rows), length, table, parents) for table in tables])
    for index, table in enumerate(segments.tables):
        table.recurrence = Recurrence(0, index)
    net = ops.new_delta_net(sizes, _random(ops, sizes.num_channels, sizes.conv_width), ones, -ones)
    x, plan = _random(ops, requests * rows, sizes.input_width), ops.plan(cache, segments, num_heads=1)
    return partial(_run, ops.delta_rule, x, plan, 0, net, states)


def _run(operation: Callable[..., object], *arguments: object) -> None:
    """Drops the result, so that a graph can use its memory again."""
    operation(*arguments)


def _random(ops: CudaBackend, *shape: int) -> Tensor:
    return torch.randn(shape, device=ops.device).bfloat16()
