"""The native code refuses a bad shape or index before it touches memory."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from paceline.backends.cpu._kernels import Activation, Device, Experts, Indices, Program
from paceline.backends.cpu.backend import CpuBackend
from paceline.backends.program import Outputs, Rows
from paceline.backends.sampling import SamplerSettings, SamplerState
from paceline.backends.segments import Retrieval, Segment, SegmentBatch, ints, shared_table
from paceline.backends.shapes import KvShape, LinearShape, Rope, Routing
from tests.backends.batches import chain_batch


def ones(rows, columns):
    return np.ones((rows, columns), dtype=np.float32)


@pytest.fixture(scope="module")
def kit():
    ops = CpuBackend(2)
    cache = ops.new_cache(KvShape(2, 2, 8, "float16"), 3)

    def plan(length=2, rows=2, pages=(0,), parents=(), heads=2, window=None, **more):
        table = pages if isinstance(pages, np.ndarray) else shared_table(pages)
        segment = Segment([0] * rows, range(rows), length, table, parents, **more)
        return ops.plan(cache, SegmentBatch.of([segment]), num_heads=heads, sliding_window=window)

    def attention(pairs=4, key_norm=None, sinks=None):
        return ops.new_attention(scale=1.0, rope=Rope((1.0,) * pairs), query_norm=None, key_norm=key_norm, sinks=sinks)

    def sample(columns=8, vocab_size=8, count=1, **changes):
        batch = chain_batch(SamplerState(SamplerSettings(), 0, [], 8), [3])._replace(**changes)
        return ops.sample(ops.from_host(ones(2, columns)), vocab_size, batch, count, 0.0)

    def experts(outputs, inputs, count=3):
        return ops.new_experts(LinearShape(outputs, inputs, "float32"), [[]] * count)

    def mix(logits=(2, 3), active=2, inner=4, **more):
        x, logits = ops.from_host(ones(2, 8)), ops.from_host(ones(*logits))
        return ops.mix_experts(x, logits, Routing(active, True), experts(4, 8), experts(8, inner), **more)

    return SimpleNamespace(
        experts=experts,
        mix=mix,
        run=lambda program, inputs=(): ops.new_runner().run(program, Rows([9], [0], []), inputs),
        sample=sample,
        ops=ops,
        cache=cache,
        plan=plan,
        attention=attention,
        weight=ops.new_linear(LinearShape(4, 8, "float32"), [torch.ones(4, 8)]),
        x=lambda rows=2, columns=8: ops.from_host(ones(rows, columns)),
        norm=ops.new_norm(torch.ones(5), 1e-5),
    )


BAD_CALLS = {
    "threads must": lambda k: Device(0, ""),
    "cannot run": lambda k: Device(1, "mmx"),
    "sides must": lambda k: k.ops.new_linear(LinearShape(0, 8, "int8"), []),
    "sides must be 1": lambda k: k.ops.new_linear(LinearShape(2**31 - 1, 2**31 - 1, "int8"), []),
    "even number": lambda k: k.ops.new_linear(LinearShape(3, 8, "int8", "silu"), []),
    "do not fit": lambda k: k.ops.new_linear(LinearShape(4, 8, "int8"), [torch.ones(3, 8)] * 2),
    "length differs": lambda k: k.ops.new_linear(LinearShape(4, 8, "int8"), [torch.ones(4, 7)]),
    "rows' length": lambda k: k.ops.new_linear(LinearShape(4, 256, "q4_k"), [torch.ones(4, 143, dtype=torch.uint8)]),
    "rows do not fit": lambda k: k.ops.new_linear(LinearShape(4, 8, "q4_0"), [torch.ones(5, 18, dtype=torch.uint8)]),
    "only a coded": lambda k: k.ops.new_linear(LinearShape(4, 8, "int8"), [torch.ones(4, 8, dtype=torch.uint8)]),
    "no quantizer": lambda k: k.ops.new_linear(LinearShape(4, 8, "q4_0"), [torch.ones(4, 8)]),
    "one of the inputs": lambda k: k.ops.new_linear(LinearShape(4, 8, "q4_0", columns=np.array([8])), []),
    "one value per output": lambda k: k.ops.new_linear(LinearShape(4, 8, "int8"), [], torch.ones(5)),
    "head size": lambda k: k.ops.new_cache(KvShape(1, 1, 514, "float16"), 1),
    "floating-point": lambda k: k.ops.new_cache(KvShape(1, 1, 8, "int8", holds_inputs=True), 1),
    "pages": lambda k: k.ops.new_cache(KvShape(1, 1, 8, "float16"), -1),
    "token id 4": lambda k: k.ops.embed(k.weight, [4]),
    "token id -1": lambda k: k.ops.embed(k.weight, [-1]),
    "row 2": lambda k: k.ops.take_rows(k.x(), [2]),
    "nothing to stack": lambda k: k.ops.stack_rows([]),
    "equally wide": lambda k: k.ops.stack_rows([k.x(), k.x(2, 9)]),
    "nothing to join": lambda k: k.ops.join_columns([]),
    "as many rows": lambda k: k.ops.join_columns([k.x(), k.x(3)]),
    "needs one place": lambda k: k.ops.scatter_columns(k.x(), np.arange(7, dtype=np.int32), 9),
    "column 7": lambda k: k.ops.scatter_columns(k.x(), np.arange(8, dtype=np.int32), 7),
    "size differs from its input": lambda k: k.ops.normalize(k.x(), k.norm),
    "width differs": lambda k: k.ops.linear(k.x(2, 9), k.weight),
    "norm's size": lambda k: k.ops.linear(k.x(), k.weight, k.norm),
    "residual's shape": lambda k: k.ops.linear(k.x(), k.weight, residual=k.x(1, 4)),
    "stored alike": lambda k: Experts([k.weight, k.ops.new_linear(LinearShape(4, 8, "int8"), [])], [], Activation.none),
    "needs an expert": lambda k: k.experts(4, 8, count=0),
    "halves of gated": lambda k: Experts([k.weight], [k.weight] * 2, Activation.silu),
    "a logit for each row": lambda k: k.mix(logits=(2, 4)),
    "1 to all": lambda k: k.mix(active=4),
    "the experts' inputs": lambda k: k.mix(inner=5),
    "needs one scale": lambda k: k.mix(expert_scales=k.x(1, 2)),
    "cannot read its own": lambda k: k.run(lambda rows, x: k.ops.to_host(x), [k.x()]),
    "must be computed from": lambda k: k.run(lambda rows: Outputs([k.x()])),
    "different programs": lambda k: k.run(lambda _, x: k.run(lambda _, y: k.ops.scale(x, 1, y), [k.x()]), [k.x()]),
    "token id 9": lambda k: k.run(lambda rows: Outputs([k.ops.embed(k.weight, rows.token_ids)])),
    "another number of plans": lambda k: Device(1, "").replay(Program(1, 0), *[Indices(ints([0]))] * 2, [], []),
    "needs one sink": lambda k: k.ops.attend(k.x(2, 48), k.plan(), 0, k.attention(sinks=torch.ones(3))),
    "page 3": lambda k: k.plan(pages=[3]),
    "page -1": lambda k: k.plan(pages=[-1]),
    "too short": lambda k: k.plan(length=17),
    "at least one row": lambda k: k.plan(rows=0),
    "no more than its length": lambda k: k.plan(rows=3),
    "a tree has": lambda k: k.plan(parents=[-1] * 3),
    "before its child": lambda k: k.plan(parents=[-1, 1]),
    "must come before": lambda k: k.plan(parents=[-2]),
    "one per layer": lambda k: k.plan(pages=np.zeros((3, 1, 1), np.int32)),
    "one per KV head": lambda k: k.plan(pages=np.zeros((1, 0, 1), np.int32)),
    "multiple of KV heads": lambda k: k.plan(heads=3),
    "one frequency": lambda k: k.ops.attend(k.x(2, 48), k.plan(), 0, k.attention(pairs=5)),
    "source_layers need": lambda k: k.plan(source_layers=shared_table([0])),
    "layer 7": lambda k: k.plan(pages=np.zeros((2, 1, 1), np.int32), source_layers=np.full((2, 1, 1), 7, np.int32)),
    "whole ones": lambda k: k.plan(retrieval=Retrieval(range(1), 1, 1)),
    "too few blocks": lambda k: k.plan(length=16, retrieval=Retrieval(range(1), 2, 1)),
    "rows that score": lambda k: k.plan(length=16, retrieval=Retrieval(range(1), 1, 3)),
    "page 9": lambda k: k.plan(length=16, retrieval=Retrieval(range(1), 1, 1, "max", [9])),
    "summaries need": lambda k: k.plan(length=300, pages=[0] * 19, retrieval=Retrieval(range(17), 1, 1, "max", [1])),
    "asked for no blocks": lambda k: k.ops.chosen_blocks(k.plan(), 0, 0),
    "layer 2": lambda k: k.ops.attend(k.x(2, 48), k.plan(), 2, k.attention()),
    "rows differ": lambda k: k.ops.attend(k.x(3, 48), k.plan(), 0, k.attention()),
    "columns lie outside": lambda k: k.ops.take_columns(k.x(2, 48), range(40, 49)),
    "does not divide": lambda k: k.ops.normalize(k.x(2, 1), k.norm),
    "gates' shape": lambda k: k.ops.gate(k.x(2, 2), k.x(2, 48), "silu"),
    "residual's shape differs from": lambda k: k.ops.scale(k.x(2, 48), 1.0, k.x(1, 48)),
    "head's K and V": lambda k: k.ops.write_kv(k.x(2, 48), k.plan(), 0, k.attention()),
    "Q, K and V": lambda k: k.ops.attend(k.x(2, 40), k.plan(), 0, k.attention()),
    "size differs": lambda k: k.ops.attend(k.x(2, 48), k.plan(), 0, k.attention(key_norm=k.norm)),
    "slot 48": lambda k: k.ops.copy_slots(k.cache, ints([[0]]), ints([[48]])),
    "slot -1": lambda k: k.ops.copy_slots(k.cache, ints([[-1]]), ints([[0]])),
    "one target": lambda k: k.ops.copy_slots(k.cache, ints([[0, 1]]), ints([[0]])),
    "wider": lambda k: k.sample(vocab_size=9),
    "count must": lambda k: k.sample(count=0),
    "mask is shorter": lambda k: k.sample(columns=9, vocab_size=9, masks={0: b"a"}),
    "row 5": lambda k: k.sample(rows=ints([5, 0])),
    "request 1": lambda k: k.sample(requests=ints([0, 1])),
    "node 1": lambda k: k.sample(nodes=ints([0, 1])),
    "precede its child": lambda k: k.sample(parents=ints([[0]])),
    "of the same width": lambda k: k.sample(parents=ints([[-1, -1]])),
    "needs a request and a node": lambda k: k.sample(nodes=ints([0])),
    "edits are shorter": lambda k: k.sample(states=[SamplerState(SamplerSettings(), 0, [], 7, {0: 1.0})]),
    "out of range": lambda k: k.sample(states=[SamplerState(SamplerSettings(temperature=math.nan), 0, [], 8)]),
    "more than 32 bits": lambda k: k.ops.embed(k.weight, [2**32]),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_call_is_refused_and_the_device_goes_on(kit, message):
    with pytest.raises((ValueError, IndexError), match=message):
        BAD_CALLS[message](kit)
    np.testing.assert_array_equal(kit.ops.to_host(kit.ops.linear(kit.x(), kit.weight)), 8 * ones(2, 4))


def test_queued_work_outlives_its_python_objects():
    ops = CpuBackend(2)
    result = ops.linear(ops.from_host(ones(3, 8)), ops.new_linear(LinearShape(4, 8, "float32"), [torch.ones(4, 8)]))
    np.testing.assert_array_equal(ops.to_host(result), 8 * ones(3, 4))


@pytest.mark.parametrize("weight_format", ["int8", "q4_k"])
@pytest.mark.parametrize("value", [math.nan, math.inf, 1e30, 1e-30, 0])
def test_an_extreme_row_leaves_the_others_alone(native, value, weight_format):
    weight, x = native.new_linear(LinearShape(4, 64, weight_format), [torch.ones(4, 64)]), ones(2, 64)
    x[0] = value
    np.testing.assert_allclose(native.to_host(native.linear(native.from_host(x), weight))[1], 64, rtol=0.03)
