"""On the native back end a row's logits are the same bits however the work is arranged."""

import numpy as np
import pytest
import torch

from paceline.backends.cpu.backend import CpuBackend
from paceline.backends.program import Rows
from paceline.backends.segments import Segment, SegmentBatch, shared_table
from paceline.backends.shapes import KvShape, LinearShape, Rope, Routing
from paceline.backends.weight_formats import WEIGHT_FORMATS

VOCAB, HIDDEN, HEADS, KV_HEADS, DIM, EXPERTS = 70, 288, 6, 2, 24, 5
ROPE = Rope(tuple(np.logspace(0, -3, DIM // 2).tolist()))
# Each layer's sliding window and rope. The last window is shorter than the test's tree is deep.
LAYERS = [(None, ROPE), (37, None), (5, ROPE)]
TOKENS = np.random.default_rng(0).integers(VOCAB, size=110).tolist()
PAGES = shared_table(range(8))


class Model:
    """Random weights that use every operation of a decoder: three kinds of attention, two MLPs and experts."""

    def __init__(self, backend, weight_format):
        generator = torch.Generator().manual_seed(0)

        def blocks(shape):
            return [torch.randn(shape.outputs, shape.inputs, generator=generator) / shape.inputs**0.5]

        def linear(outputs, inputs, activation=None):
            shape = LinearShape(outputs, inputs, weight_format, activation)
            return backend.new_linear(shape, blocks(shape), torch.randn(outputs, generator=generator) / 4)

        def experts(outputs, inputs, activation=None):
            shape = LinearShape(outputs, inputs, weight_format, activation)
            biases = torch.randn(EXPERTS, outputs, generator=generator) / 4
            return backend.new_experts(shape, [blocks(shape) for _ in range(EXPERTS)], biases)

        def norm(size):
            return backend.new_norm(torch.randn(size, generator=generator), 1e-5)

        self.kv_shape = KvShape(1, KV_HEADS, DIM, weight_format if weight_format in WEIGHT_FORMATS else "float16")
        self.backend = backend
        self.forget()
        sinks = [2 + torch.randn(HEADS, generator=generator)] * 2 + [None]
        self.attentions = [
            backend.new_attention(scale=0.2, rope=rope, query_norm=norm(DIM), key_norm=norm(DIM), sinks=own)
            for (_, rope), own in zip(LAYERS, sinks, strict=True)
        ]
        self.table = linear(VOCAB, HIDDEN)
        self.norm = norm(HIDDEN)
        self.qkv = linear((HEADS + 2 * KV_HEADS) * DIM, HIDDEN)
        self.output = linear(HIDDEN, HEADS * DIM)
        self.gate_ups = [linear(600, HIDDEN, "silu"), linear(600, HIDDEN, "gelu_tanh")]
        self.down = linear(HIDDEN, 300)
        self.router = linear(EXPERTS, HIDDEN)
        self.experts = experts(80, HIDDEN, "clamped_swiglu"), experts(HIDDEN, 40)

    def forget(self):
        self.caches = [self.backend.new_cache(self.kv_shape, 16) for _ in LAYERS]

    def bits(self, *segments):
        ops = self.backend
        plans = [
            ops.plan(cache, SegmentBatch.of(segments), num_heads=HEADS, sliding_window=window)
            for cache, (window, _) in zip(self.caches, LAYERS, strict=True)
        ]
        batch = SegmentBatch.of(segments)
        rows = Rows(batch.token_ids, batch.logit_rows, plans)
        x = ops.embed(self.table, rows.token_ids)
        for layer, plan in enumerate(plans):
            attended = ops.attend(ops.linear(x, self.qkv, self.norm), plan, 0, self.attentions[layer])
            x = ops.linear(attended, self.output, residual=x)
            if layer < len(self.gate_ups):
                x = ops.linear(ops.linear(x, self.gate_ups[layer], self.norm), self.down, residual=x)
        normed = ops.normalize(x, self.norm)
        x = ops.mix_experts(normed, ops.linear(normed, self.router), Routing(3, True), *self.experts, x)
        return ops.to_host(ops.linear(ops.take_rows(x, rows.logit_rows), self.table, self.norm)).view(np.uint32)


def chain(start, end, pages=PAGES):
    return Segment(TOKENS[start:end], range(start, end), end, pages, logit_rows=end - start)


@pytest.fixture(scope="module", params=[*WEIGHT_FORMATS, "q4_k"])
def weight_format(request):
    return request.param


@pytest.fixture(scope="module")
def expected(native, weight_format):
    model = Model(CpuBackend(1, native.name), weight_format)
    bits = np.concatenate([model.bits(chain(row, row + 1)) for row in range(len(TOKENS))])
    assert np.isfinite(bits.view(np.float32)).all()
    return bits


@pytest.fixture(scope="module")
def packed(native, weight_format):
    return Model(native, weight_format)


@pytest.fixture
def model(packed):
    packed.forget()
    return packed


@pytest.mark.parametrize(("threads", "chunk"), [(1, 110), (2, 2), (2, 5), (3, 7), (5, 13), (2, 33)])
def test_chunks_and_threads(native, weight_format, expected, threads, chunk):
    model = Model(CpuBackend(threads, native.name), weight_format)
    actual = [model.bits(chain(start, min(start + chunk, 110))) for start in range(0, 110, chunk)]
    np.testing.assert_array_equal(np.concatenate(actual), expected)


def test_beside_another_sequence(model, expected):
    other = Segment([3] * 21, range(21), 21, shared_table([0, 1]), logit_rows=2)
    actual = model.bits(other, chain(0, 40, shared_table([15, 9, 12])))
    np.testing.assert_array_equal(actual[2:], expected[:40])


@pytest.mark.parametrize("context", [1, 15, 60])
def test_as_a_path_through_a_tree(model, expected, context):
    random = np.random.default_rng(context)
    model.bits(chain(0, context))
    tokens, parents, positions, path = [], [], [], [-1]
    for position in range(context, context + 12):
        decoys = random.integers(70, size=random.integers(4)).tolist()
        for token in [*decoys, TOKENS[position]]:
            tokens.append(token)
            parents.append(path[-1])
            positions.append(position)
        path.append(len(tokens) - 1)
    actual = model.bits(Segment(tokens, positions, context + len(tokens), PAGES, parents, len(tokens)))
    np.testing.assert_array_equal(actual[path[1:]], expected[context : context + 12])


@pytest.mark.parametrize("window", [None, 1050])
@pytest.mark.parametrize(("threads", "kv_format"), [(2, "float16"), (3, "int8"), (7, "float16"), (7, "int8")])
def test_a_long_context_that_is_split_among_threads(native, threads, kv_format, window):
    """With one KV head, only a split of the context gives the other threads anything to do."""
    written, length, parents = 1060, 1111, [-1, 0, 0, 2]
    qkv = np.random.default_rng(0).standard_normal((length + len(parents), (3 + 2) * DIM), np.float32)

    def bits(ops):
        cache, pages = ops.new_cache(KvShape(1, 1, DIM, kv_format), 70), shared_table(range(69, -1, -1))
        attention = ops.new_attention(scale=0.2, rope=ROPE, query_norm=None, key_norm=None)
        earlier = SegmentBatch.of([Segment([0] * written, range(written), written, pages)])
        kv = ops.from_host(np.ascontiguousarray(qkv[:written, 3 * DIM :]))
        ops.write_kv(kv, ops.plan(cache, earlier, num_heads=3, sliding_window=window), 0, attention)
        prefill = Segment([0] * (length - 1 - written), range(written, length - 1), length - 1, pages)
        decode = Segment([0], [length - 1], length, pages)
        tree = Segment([0] * 4, [length, length + 1, length + 1, length + 2], len(qkv), pages, parents)
        results = []
        for segment, rows in zip(
            [prefill, decode, tree], np.split(qkv, [written, length - 1, length])[1:], strict=True
        ):
            plan = ops.plan(cache, SegmentBatch.of([segment]), num_heads=3, sliding_window=window)
            results.append(ops.to_host(ops.attend(ops.from_host(rows), plan, 0, attention)))
        return np.concatenate(results).view(np.uint32)

    np.testing.assert_array_equal(bits(CpuBackend(threads, native.name)), bits(CpuBackend(1, native.name)))
