"""What every back end must do, against direct float64 formulas."""

import itertools
from functools import partial

import numpy as np
import pytest
import torch

from paceline.backends.handles import SHORTLIST_TILE
from paceline.backends.host import HostBackend
from paceline.backends.program import Outputs, Rows
from paceline.backends.segments import Retrieval, Segment, SegmentBatch, ints, shared_table
from paceline.backends.shapes import KvShape, LinearShape, Rope, Routing, default_attention_scale
from paceline.backends.weight_formats import WEIGHT_FORMATS

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, dtype=np.float32)


def rms(x, weight):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weight


def activate(activation, x):
    function = {"silu": torch.nn.functional.silu, "gelu_tanh": partial(torch.nn.functional.gelu, approximate="tanh")}
    return function[activation](torch.from_numpy(x)).numpy()


def gated(activation, gate, up):
    if activation != "clamped_swiglu":
        return activate(activation, gate) * up
    return activate("silu", 1.702 * gate.clip(max=7)) / 1.702 * (up.clip(-7, 7) + 1)


def tolerance_of(backend, weight_format):
    """Tensor cores take the rows in the weights' type, where a CPU keeps them in float32."""
    rounding = {} if isinstance(backend, HostBackend) else {"float16": 2e-3, "bfloat16": 1.6e-2}
    return (rounding | {"int8": 0.025}).get(weight_format, 2e-6)


@pytest.mark.parametrize("weight_format", WEIGHT_FORMATS)
@pytest.mark.parametrize(("outputs", "inputs"), [(2, 1), (34, 31), (64, 256), (100, 577), (6, 1030)])
@pytest.mark.parametrize("fused", [False, True])
def test_linear(backend, weight_format, outputs, inputs, fused):
    stored = torch.from_numpy(normal(outputs, inputs) / inputs**0.5).to(DTYPES.get(weight_format, torch.float32))
    bias, gain = normal(outputs), normal(inputs, seed=1)
    shape = LinearShape(outputs, inputs, weight_format, "silu" if fused else None)
    weight = backend.new_linear(shape, stored.split(19), torch.from_numpy(bias) if fused else None)
    for rows in [*range(1, 15), 101] if isinstance(backend, HostBackend) else [1, 14, 17, 130]:  # each size of tile
        x, residual = normal(rows, inputs, seed=2), normal(rows, outputs // 2, seed=3)
        if fused:
            norm = backend.new_norm(torch.from_numpy(gain), 1e-5)
            actual = backend.linear(backend.from_host(x), weight, norm, backend.from_host(residual))
            gate, up = np.split(rms(x, gain) @ stored.double().numpy().T + bias, 2, axis=1)
            expected = residual + activate("silu", gate) * up
        else:
            residual = normal(rows, outputs, seed=3) / 10 if rows % 2 == 0 else None
            actual = backend.linear(
                backend.from_host(x), weight, None, None if rows % 2 else backend.from_host(residual)
            )
            expected = x @ stored.double().numpy().T + (0 if rows % 2 else residual)
        error = np.linalg.norm(backend.to_host(actual) - expected) / np.linalg.norm(expected)
        assert error < tolerance_of(backend, weight_format)


@pytest.mark.filterwarnings("ignore:overflow encountered")  # in Triton's interpreter
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh", "clamped_swiglu"])
def test_activations_over_their_whole_range(backend, activation):
    gates = np.concatenate([np.linspace(-12, 12, 97), [-1e15, -200, 200, 1e15]]).astype(np.float32)
    x = np.stack([gates, np.resize(np.float32([3, -9, 0.5, 8]), len(gates))], axis=1)
    weight = backend.new_linear(LinearShape(2, 2, "float32", activation), [torch.eye(2)])
    actual = backend.to_host(backend.linear(backend.from_host(x), weight))
    np.testing.assert_allclose(actual[:, 0], gated(activation, *x.T.astype(np.float64)), rtol=2e-6, atol=6e-6)


def test_clamping_hides_no_nan(backend):
    gates, ups = (backend.from_host(np.float32([row])) for row in ([np.nan, 1], [1, np.nan]))
    assert np.isnan(backend.to_host(backend.gate(gates, ups, "clamped_swiglu"))).all()


@pytest.mark.parametrize("weight_format", WEIGHT_FORMATS)
@pytest.mark.parametrize(
    ("rows", "experts", "routing", "activation", "has_biases"),
    [
        (1, 8, Routing(2, True), "silu", False),
        (41, 3, Routing(2, False), "gelu_tanh", False),
        (5, 4, Routing(3, True), "clamped_swiglu", True),
    ],
)
def test_each_row_gets_the_weighted_sum_of_its_likeliest_experts(
    backend, weight_format, rows, experts, routing, activation, has_biases
):
    def pack(outputs, inputs, activation):
        stored = torch.from_numpy(normal(experts, outputs, inputs) / inputs**0.5)
        stored = stored.to(DTYPES.get(weight_format, torch.float32))
        shape = LinearShape(outputs, inputs, weight_format, activation)
        biases = 5 * has_biases * normal(experts, outputs)
        packed = backend.new_experts(
            shape, [one.split(19) for one in stored], torch.tensor(biases) if has_biases else None
        )
        return packed, lambda expert, x: stored[expert].double().numpy() @ x + biases[expert]

    (gate_up, times_gate_up), (down, times_down) = pack(2 * 24, 40, activation), pack(40, 24, None)
    x, logits, residual = normal(rows, 40), normal(rows, experts), normal(rows, 40, seed=1)
    expected = np.zeros((rows, 40))
    for row, mass in enumerate(np.exp(logits.astype(np.float64))):
        chosen = np.argsort(mass)[-routing.active :]
        for expert in chosen:
            gate, up = np.split(times_gate_up(expert, x[row]), 2)
            share = mass[expert] / (mass[chosen] if routing.renormalizes else mass).sum()
            expected[row] += share * times_down(expert, gated(activation, gate, up))
    given = backend.from_host(x), backend.from_host(logits), routing, gate_up, down
    for actual in (
        backend.to_host(backend.mix_experts(*given)),
        backend.to_host(backend.mix_experts(*given, backend.from_host(residual))) - residual,
    ):
        assert np.linalg.norm(actual - expected) < tolerance_of(backend, weight_format) * np.linalg.norm(expected)


@pytest.mark.parametrize(("rows", "width"), [(0, 5), (1, 32), (7, 45)])
def test_rearranging_and_normalizing(backend, rows, width):
    x, beside, below, gain = normal(rows, width), normal(rows, 3), normal(2, width, seed=1), normal(width)
    given, places = backend.from_host(x), np.arange(width, dtype=np.int32)[::-1] * 2
    twice = backend.from_host(np.tile(x, 2))
    scattered = np.full((rows, 99), -np.inf)
    scattered[:, places] = x
    cases = [
        (backend.stack_rows([given, backend.from_host(below), given]), np.vstack([x, below, x])),
        (backend.join_columns([given, backend.from_host(beside), given]), np.hstack([x, beside, x])),
        (backend.scatter_columns(given, places, 99), scattered),
        (backend.normalize(given, backend.new_norm(torch.from_numpy(gain), 1e-5)), rms(x, gain)),
        (backend.normalize(given, None), x),
        (backend.normalize(twice, backend.new_norm(torch.from_numpy(gain), 1e-5), twice), np.tile(rms(x, gain) + x, 2)),
        (backend.take_columns(given, range(2, width - 1)), x[:, 2:-1]),
        (backend.scale(given, 0.5), x / 2),
        (backend.scale(given, 3.0, given), 4 * x),
        (backend.soft_cap(given, 0.5), np.tanh(2 * x) / 2),
        (backend.multiply(given, given), x * x),
        (backend.keep_largest(given, 3), np.where((-x).argsort(1).argsort(1) < 3, x, -np.inf)),
        (backend.gate(given, given, "silu"), activate("silu", x) * x),
        (
            backend.gate(backend.from_host(beside[:, :1].copy()), given, "sigmoid", given),
            x + x / (1 + np.exp(-beside[:, :1])),
        ),
    ]
    for actual, expected in cases:
        np.testing.assert_allclose(backend.to_host(actual), expected, rtol=1e-5, atol=1e-6)


def test_a_convolution_stops_at_the_start_of_its_segment(backend):
    x, changes, base, places = normal(7, 24), normal(7, 5 * 6), normal(1, 5 * 24), [0, 1, 2, 3, 0, 1, 2]
    cache = backend.new_cache(KvShape(1, 1, 16, "float32"), 1)
    plan = backend.plan(cache, SegmentBatch.of_one_page(0, 7, 2), num_heads=1)
    weights = base.reshape(5, 24) + changes.reshape(7, 5, 6).repeat(4, 2)
    expected = [sum(weights[i, 2 + t] * x[i - t] for t in range(min(places[i] + 1, 3))) for i in range(7)]
    found = backend.convolve(*map(backend.from_host, (x, changes, base)), range(2, 5), plan, backend.from_host(x))
    np.testing.assert_allclose(backend.to_host(found), x + expected, atol=1e-5)


def test_a_shortlist_computes_just_its_tiles(backend):
    stored, x = normal(3 * SHORTLIST_TILE + 5, 40), normal(3, 40)
    lm_head = backend.new_linear(LinearShape(len(stored), 40, "int8"), [torch.from_numpy(stored)])
    if (shortlist := backend.new_shortlist(lm_head)) is None:
        pytest.skip("this back end computes every logit")
    whole = backend.to_host(backend.linear(backend.from_host(x), lm_head))
    for tiles in [3, 1], [0], []:
        shortlist.keep(ints(tiles))
        expected = np.where(np.isin(np.arange(len(stored)) // SHORTLIST_TILE, tiles), whole, -np.inf)
        np.testing.assert_array_equal(backend.to_host(backend.linear(backend.from_host(x), shortlist)), expected)


def test_int8_sums_do_not_overflow_on_the_worst_inputs(backend):
    """Rows that are parallel to the weights, from one spike to all equal, reach the bounds on every lane."""
    patterns = [
        np.tile(np.arange(period) < width, 512 // period) for period in (4, 32, 256) for width in (1, 2, 3, 4, 8)
    ]
    rows = np.array([sign * pattern for pattern in patterns for sign in (1, -1)], dtype=np.float32)
    weight = backend.new_linear(LinearShape(len(rows), 512, "int8"), [torch.from_numpy(rows)])
    np.testing.assert_allclose(
        backend.to_host(backend.linear(backend.from_host(rows), weight)), rows @ rows.T, rtol=0.03
    )


def test_one_huge_activation_leaves_the_other_int8_blocks_precise(backend):
    x, stored = normal(1, 256), normal(16, 256)
    x[0, 0], stored[:, :32] = 2000, 0
    weight = backend.new_linear(LinearShape(16, 256, "int8"), [torch.from_numpy(stored)])
    np.testing.assert_allclose(backend.to_host(backend.linear(backend.from_host(x), weight)), x @ stored.T, atol=0.6)


@pytest.mark.parametrize(("source", "packed"), list(itertools.product(DTYPES, DTYPES)))
def test_embedding_rounds_as_torch_does(backend, source, packed):
    table = torch.from_numpy(normal(37, 300) * np.logspace(-9, 4, 300, dtype=np.float32)).to(DTYPES[source])
    weight = backend.new_linear(LinearShape(37, 300, packed, is_embedding=True), [table])
    ids = [36, 0, 16, 16]
    np.testing.assert_array_equal(backend.to_host(backend.embed(weight, ids)), table[ids].to(DTYPES[packed]).float())


def test_int8_embedding_is_within_half_a_step(backend):
    table = normal(20, 300)
    weight = backend.new_linear(LinearShape(20, 300, "int8", is_embedding=True), [torch.from_numpy(table)])
    np.testing.assert_allclose(backend.to_host(backend.embed(weight, range(20))), table, atol=0.018)


def test_a_part_of_an_embedding_gives_zeros_for_other_tokens(backend):
    table = normal(9, 20)
    weight = backend.new_linear(LinearShape(4, 20, "float32"), [torch.from_numpy(table[3:7])])
    actual = backend.to_host(backend.embed_part(weight, [2, 3, 6, 7], range(3, 7)))
    np.testing.assert_array_equal(actual, [np.zeros(20), table[3], table[6], np.zeros(20)])


def test_take_rows(backend):
    x = normal(5, 7)
    np.testing.assert_array_equal(backend.to_host(backend.take_rows(backend.from_host(x), [4, 0, 4])), x[[4, 0, 4]])
    assert backend.to_host(backend.take_rows(backend.from_host(x), [])).shape == (0, 7)


def attention(qkv, heads, kv_heads, seen, positions, rope, gains=None, scale=None, sinks=None):
    """The last of the rows `seen` attends to them all."""
    q, k, v = np.split(qkv.astype(np.float64).reshape(len(qkv), heads + 2 * kv_heads, -1), [heads, heads + kv_heads], 1)
    turn = 1 if rope is None else rope.scale * np.exp(1j * np.outer(positions, rope.frequencies))[:, None]
    if gains is not None:
        q, k = rms(q, gains[0]), rms(k, gains[1])
    q, k = ((first + 1j * second) * turn for first, second in (np.split(q, 2, -1), np.split(k, 2, -1)))
    outputs = []
    for head in range(heads):
        kv_head = head // (heads // kv_heads)
        weights = np.exp((k[seen, kv_head] @ q[seen[-1], head].conj()).real * (scale or v.shape[-1] ** -0.5))
        outputs.append(weights @ v[seen, kv_head] / (weights.sum() + (0 if sinks is None else np.exp(sinks[head]))))
    return np.concatenate(outputs)


def attend(backend, cache, heads, rope, segments, qkv, layer=0, norms=(None, None), window=None, dim=16, sinks=None):
    sinks = None if sinks is None else torch.tensor(sinks)
    settings = backend.new_attention(
        scale=default_attention_scale(dim), rope=rope, query_norm=norms[0], key_norm=norms[1], sinks=sinks
    )
    plan = backend.plan(cache, SegmentBatch.of(segments), num_heads=heads, sliding_window=window)
    return backend.to_host(backend.attend(backend.from_host(qkv), plan, layer, settings))


def visible_rows(context, parents):
    """For each row of a chain and the tree after it, the rows that it sees with no window."""
    seen = [list(range(row + 1)) for row in range(context)]
    for node, parent in enumerate(parents):
        seen.append([*seen[context + parent], context + node])
    return seen


@pytest.fixture(scope="module")
def known():
    """The results of slow formulas, which are the same for every back end."""
    return {}


@pytest.mark.parametrize(
    ("kv_format", "tolerance"), [("float32", 2e-5), ("float16", 4e-3), ("bfloat16", 3e-2), ("int8", 6e-2)]
)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "sinks"),
    [(2, 2, 64, None), (9, 3, 10, [3.0, -200.0, 0.0, 200.0, 5.0, 1.0, 4.0, -1.0, 2.0]), (7, 1, 80, None)],
)
def test_tree_attention_over_scattered_pages(backend, known, kv_format, tolerance, heads, kv_heads, dim, sinks):
    context, parents = 77, [-1, -1, 0, 1, 1, 4, -1, 5, 2]
    seen = visible_rows(context, parents)
    positions = [len(rows) - 1 for rows in seen]
    qkv, gains = normal(len(seen), (heads + 2 * kv_heads) * dim), 1 + normal(2, dim) / 10
    rope = Rope(tuple(np.logspace(0, -3, dim // 2).astype(np.float32).tolist()), 1.1)
    norms = [backend.new_norm(torch.from_numpy(gain), 1e-5) for gain in gains]
    cache, table = backend.new_cache(KvShape(2, kv_heads, dim, kv_format), 9), shared_table([8, 2, 5, 0, 7, 3])

    actual = []
    for start, end in [(0, 30), (30, 31), (31, 81), (81, 86)]:  # the last pass extends a tree that the third began
        segment = Segment([0] * (end - start), positions[start:end], end, table, parents[: max(0, end - context)])
        actual.extend(attend(backend, cache, heads, rope, [segment], qkv[start:end], 1, norms, dim=dim, sinks=sinks))
    if (case := (heads, kv_heads, dim)) not in known:
        known[case] = [attention(qkv, heads, kv_heads, rows, positions, rope, gains, sinks=sinks) for rows in seen]
    np.testing.assert_allclose(actual, known[case], atol=tolerance)


@pytest.mark.filterwarnings("ignore:All-NaN slice")  # in Triton's interpreter
@pytest.mark.parametrize("window", [1, 3, 21, 40])
def test_a_sliding_window_goes_by_depth_and_reads_no_page_behind_it(backend, window):
    """The tree is 5 deep, and a node's ancestors lie far apart. The last pass extends it."""
    context, parents = 60, [-1, -1, 0, 1, 1, 4, -1, 5, 2, 7, 3]
    seen = [rows[-window:] for rows in visible_rows(context, parents)]
    positions = [len(rows) - 1 for rows in visible_rows(context, parents)]
    qkv, rope = normal(len(seen), 4 * 16), Rope(tuple(np.logspace(0, -3, 8).tolist()))
    cache, pages = backend.new_cache(KvShape(1, 1, 16, "float32"), 6), [4, 2, 5, 0, 3]
    spoiled = 1  # a page of NaN, which stands in for every page behind the window
    attend(backend, cache, 2, None, [Segment([0] * 16, range(16), 16, shared_table([spoiled]))], np.nan * qkv[:16])

    actual = []
    for start, end in [(0, 45), (45, 46), (46, 66), (66, 71)]:
        behind = min(rows[0] for rows in seen[start:end]) // 16
        table = shared_table([spoiled] * behind + pages[behind:])
        segment = Segment([0] * (end - start), positions[start:end], end, table, parents[: max(0, end - context)])
        actual.extend(attend(backend, cache, 2, rope, [segment], qkv[start:end], window=window))
    np.testing.assert_allclose(actual, [attention(qkv, 2, 1, rows, positions, rope) for rows in seen], atol=2e-5)


@pytest.mark.parametrize("window", [None, 20])
def test_a_block_attends_both_ways_and_to_kv_that_was_only_written(backend, window):
    """Two requests share the pass. Each block has more queries than one tile holds."""
    heads, rope, size = 8, Rope(tuple(np.logspace(0, -3, 8).tolist())), 17
    gains, qkv = 1 + normal(2, 16) / 10, normal(70 + size, (heads + 2) * 16)
    query_norm, key_norm = (backend.new_norm(torch.from_numpy(gain), 1e-5) for gain in gains)
    settings = backend.new_attention(scale=0.25, rope=rope, query_norm=query_norm, key_norm=key_norm, is_causal=False)
    cache, tables = backend.new_cache(KvShape(1, 1, 16, "float32"), 9), {70: [4, 2, 5, 0, 3, 8], 9: [7, 1]}

    def plan(rows_of):
        rows = {context: rows_of(context) for context in tables}
        segments = [Segment([0] * len(own), own, own.stop, shared_table(tables[key])) for key, own in rows.items()]
        inputs = np.concatenate([qkv[own] for own in rows.values()])
        return inputs, backend.plan(cache, SegmentBatch.of(segments), num_heads=heads, sliding_window=window)

    inputs, texts = plan(range)
    backend.write_kv(backend.from_host(inputs[:, heads * 16 :].copy()), texts, 0, settings)
    inputs, blocks = plan(lambda context: range(context, context + size))
    actual = backend.to_host(backend.attend(backend.from_host(inputs), blocks, 0, settings))
    seen = [
        [*range(row + 1, context + size), *range(row + 1)[-(window or 999) :]]
        for context in tables
        for row in range(context, context + size)
    ]
    expected = [attention(qkv, heads, 1, rows, range(len(qkv)), rope, gains) for rows in seen]
    np.testing.assert_allclose(actual, expected, atol=2e-5)


@pytest.mark.parametrize(
    ("window", "extra", "message"),
    [
        (0, {}, "at least one token"),
        (8, {"retrieval": Retrieval(range(1), 1, 1)}, "neither a retrieval"),
        (8, {"source_layers": shared_table([0, 0])}, "nor source_layers"),
    ],
)
def test_a_sliding_window_refuses_what_it_cannot_do(backend, window, extra, message):
    cache = backend.new_cache(KvShape(1, 1, 16, "float32"), 2)
    with pytest.raises(ValueError, match=message):
        backend.plan(
            cache,
            SegmentBatch.of([Segment([0], [19], 20, shared_table([0, 1]), **extra)]),
            num_heads=1,
            sliding_window=window,
        )


def test_layers_that_share_a_plan_have_their_own_ropes_and_scales(backend):
    slow, fast = Rope((0.05,) * 8), Rope(tuple(np.logspace(0, -1, 8).tolist()), 1.2)
    layers = [(fast, 0.25), (None, 0.4), (slow, 0.1), (fast, 0.3)]
    settings = [backend.new_attention(scale=scale, rope=rope, query_norm=None, key_norm=None) for rope, scale in layers]
    qkv, cache = normal(8, 4 * 16), backend.new_cache(KvShape(len(layers), 1, 16, "float32"), 1)
    for start, end in (0, 4), (4, 8):  # as many rows at other positions, so that stale angles would show
        plan = backend.plan(
            cache, SegmentBatch.of([Segment([0] * 4, range(start, end), end, shared_table([0]))]), num_heads=2
        )
        for layer, (rope, scale) in enumerate(layers):
            actual = backend.to_host(backend.attend(backend.from_host(qkv[start:end]), plan, layer, settings[layer]))
            expected = [
                attention(qkv, 2, 1, list(range(row + 1)), range(8), rope, scale=scale) for row in range(start, end)
            ]
            np.testing.assert_allclose(actual, expected, atol=2e-5)


def test_a_runner_replays_passes_over_two_kv_cache_groups(backend):
    """The groups differ in their heads, windows, ropes and page tables. The token ids pick the rows of `qkv`."""
    groups = [(4, 1, None, Rope((0.3,) * 8), [0, 1]), (2, 2, 5, None, [2, 0])]
    qkv = normal(23, 6 * 16)
    table = backend.new_linear(LinearShape(*qkv.shape, "float32"), [torch.from_numpy(qkv)])
    caches = [backend.new_cache(KvShape(1, kv_heads, 16, "float32"), 3) for _, kv_heads, *_ in groups]
    settings = [backend.new_attention(scale=0.25, rope=rope, query_norm=None, key_norm=None) for *_, rope, _ in groups]
    runner, plans_run = backend.new_runner(), []

    def program(rows):
        plans_run.append(getattr(rows.plans[0], "layout", rows.plans))
        x = backend.embed(table, rows.token_ids)
        attended = [backend.attend(x, plan, 0, layer) for plan, layer in zip(rows.plans, settings, strict=True)]
        return Outputs([backend.take_rows(values, rows.logit_rows) for values in attended])

    for start, end in (0, 12), (12, 15), (15, 19), (19, 22):  # a GPU pads the last three to one size
        rows, plans = range(start, end), []
        for cache, (heads, _, window, _, pages) in zip(caches, groups, strict=True):
            segment = Segment(rows, rows, end, shared_table(pages), logit_rows=2)
            plans.append(backend.plan(cache, SegmentBatch.of([segment]), num_heads=heads, sliding_window=window))
        outputs = runner.run(program, Rows(ints(rows), SegmentBatch.of([segment]).logit_rows, plans)).of_logit_rows
        for actual, (heads, kv_heads, window, rope, _) in zip(outputs, groups, strict=True):
            seen = [list(range(row + 1))[-(window or end) :] for row in rows[-2:]]
            expected = [attention(qkv, heads, kv_heads, visible, range(23), rope) for visible in seen]
            np.testing.assert_allclose(backend.to_host(actual), expected, atol=2e-5)
    assert len(set(map(id, plans_run))) == {"reference": 4}.get(
        backend.name, 1 if isinstance(backend, HostBackend) else 2
    )


@pytest.mark.cuda
def test_a_prompt_that_takes_the_widest_tiles_of_a_gpu():
    from paceline.backends.cuda.backend import CudaBackend

    backend = CudaBackend()
    rows, heads, kv_heads, dim = (144, 4, 1, 16) if "interpreted" in backend.name else (1024, 32, 8, 128)
    qkv, rope = normal(rows, (heads + 2 * kv_heads) * dim), Rope((0.01,) * (dim // 2))
    cache, table = backend.new_cache(KvShape(1, kv_heads, dim, "bfloat16"), 64), shared_table(range(63, -1, -1))
    actual = attend(backend, cache, heads, rope, [Segment([0] * rows, range(rows), rows, table)], qkv, dim=dim)
    for row in 0, 31, 32, 100, rows - 1:
        expected = attention(qkv, heads, kv_heads, list(range(row + 1)), range(rows), rope)
        np.testing.assert_allclose(actual[row], expected, atol=3e-2)


@pytest.mark.cuda
@pytest.mark.parametrize(("kv_format", "tolerance"), [("bfloat16", 0.01), ("int8", 0.02), ("fp8", 0.08)])
@pytest.mark.parametrize(("rows", "sinks"), [(1, None), (9, [7.0, 0.0, 8.0, 6.0]), (40, None)])
def test_a_gpu_splits_a_long_context_among_programs(kv_format, tolerance, rows, sinks, monkeypatch):
    from paceline.backends.cuda.backend import CudaBackend

    monkeypatch.setattr("paceline.backends.cuda.layout._WAVE_SLOTS", 64)
    backend, length = CudaBackend(), 700
    if kv_format == "fp8" and not backend.traits.has_fp8:
        pytest.skip("this GPU has no fp8")
    qkv, table = normal(length, 6 * 32), shared_table(range(44)[::-1])
    cache = backend.new_cache(KvShape(1, 1, 32, kv_format), 44)
    settings = backend.new_attention(
        scale=0.2, rope=None, query_norm=None, key_norm=None, sinks=sinks and torch.tensor(sinks)
    )
    plans = [
        backend.plan(cache, SegmentBatch.of([Segment([0] * count, range(count), length, table)]), num_heads=4)
        for count in (length, rows)
    ]
    backend.write_kv(backend.from_host(qkv[:, 4 * 32 :]), plans[0], 0, settings)
    actual = backend.to_host(backend.attend(backend.from_host(qkv[-rows:]), plans[1], 0, settings))
    assert plans[1].layout.items[:, -1].max() > 1  # An item's last field is its context's number of splits.
    for row in 0, rows - 1:
        expected = attention(
            qkv, 4, 1, list(range(length - rows + row + 1)), range(length), None, scale=0.2, sinks=sinks
        )
        assert np.linalg.norm(actual[row] - expected) < tolerance * np.linalg.norm(expected)


def test_each_layer_and_kv_head_reads_its_own_page_table(backend):
    qkv, cache = normal(67, 6 * 16), backend.new_cache(KvShape(2, 2, 16, "float32"), 5)
    tables = np.array([[[0, 1, 4], [0, 3, 4]], [[2, 3, 4], [1, 2, 4]]], dtype=np.int32)
    for layer in range(2):
        attend(backend, cache, 2, None, [Segment([0] * 66, range(66), 66, shared_table(range(5)))], qkv[:66], layer)
        actual = attend(backend, cache, 2, None, [Segment([0], [66], 35, tables)], qkv[66:], layer)
        for head, pages in enumerate(tables[layer]):
            seen = [row for page in pages for row in range(page * 16, min(67, page * 16 + 16))]
            expected = attention(qkv, 2, 2, seen, range(67), None)
            np.testing.assert_allclose(actual.reshape(2, 16)[head], expected.reshape(2, 16)[head], atol=1e-5)


@pytest.mark.parametrize(("kv_format", "tolerance"), [("float32", 2e-5), ("float16", 2e-3), ("int8", 3e-2)])
def test_copied_slots_stand_in_for_the_originals(backend, kv_format, tolerance):
    qkv, cache, table = normal(21, 6 * 16), backend.new_cache(KvShape(1, 2, 16, kv_format), 2), shared_table([1, 0])
    attend(backend, cache, 2, None, [Segment([0] * 20, range(20), 20, table)], qkv[:20])
    backend.copy_slots(cache, ints([[31, 1, 3]]), ints([[30, 31, 0]]))  # rows 15, 17 and 19 to places 14, 15 and 16
    actual = attend(backend, cache, 2, None, [Segment([0], [17], 18, table)], qkv[20:])
    np.testing.assert_allclose(
        actual[0], attention(qkv, 2, 2, [*range(14), 15, 17, 19, 20], range(21), None), atol=tolerance
    )


def test_a_value_past_float16_does_not_spoil_its_sibling(backend):
    qkv, cache = normal(3, 3 * 16), backend.new_cache(KvShape(1, 1, 16, "float16"), 1)
    qkv[1, 32:] = 1e6
    actual = attend(backend, cache, 1, None, [Segment([0] * 3, [0, 1, 1], 3, shared_table([0]), [-1, -1])], qkv)
    np.testing.assert_allclose(actual[2], attention(qkv, 1, 1, [0, 2], range(3), None), atol=2e-3)


@pytest.mark.parametrize(("kv_format", "tolerance"), [("int8", 0.045), ("fp8", 0.2)])
def test_8_bit_kv_survives_an_outlier_channel_of_the_keys_and_values_of_every_size(backend, kv_format, tolerance):
    """Keys that were not rotated would have twice the error that is allowed."""
    if kv_format == "fp8" and not backend.traits.has_fp8:
        pytest.skip("this back end has no fp8")
    qkv = normal(100, 4 * 128)
    qkv[:, 2 * 128] += 40
    qkv[:, 3 * 128 :] *= 4.0 ** normal(100, 1)
    cache, segment = (
        backend.new_cache(KvShape(1, 1, 128, kv_format), 7),
        Segment([0] * 100, range(100), 100, shared_table(range(7))),
    )
    actual = attend(backend, cache, 2, None, [segment], qkv, dim=128)
    expected = np.array([attention(qkv, 2, 1, list(range(row + 1)), range(100), None) for row in range(100)])
    assert np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected)
