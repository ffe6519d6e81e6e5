"""The adapters for Humming, cuBLAS and cuDNN: against stand-ins, or on a GPU against the libraries themselves."""

import numpy as np
import pytest
import torch

from paceline.backends.coded_formats import CODED_FORMATS, encode_groups
from paceline.backends.cuda import cublas, cudnn, graphs, humming
from paceline.backends.cuda.backend import CudaBackend
from paceline.backends.cuda.humming import HummingMatrix
from paceline.backends.cuda.kernels.common import INTERPRETED
from paceline.backends.program import Outputs, Rows
from paceline.backends.rounds.table import TextEnds
from paceline.backends.segments import PageTable, Segment, SegmentBatch, ints, shared_table
from paceline.backends.shapes import KvShape, LinearShape, LinearSource, Rope, Routing
from paceline.runner.profiling import bytes_per_pass
from tests.backends.test_coded_formats import assert_close, embedded, product, random_matrix
from tests.backends.test_conformance import activate, attend, attention, normal
from tests.checkpoints import MOE, write_checkpoint
from tests.cuda import stand_ins
from tests.engines import complete, endless, random_prompt, runtime_with

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore:overflow encountered")]
HUMMING_FORMATS = [
    *(name for name, coded in CODED_FORMATS.items() if not coded.table),
    "mxfp4",
    "iq3s",
    "int8",
    "fp8_g128",
]
SHORT_UNITS = {"_CONTEXT_UNIT": 32, "_MAX_UNITS": 4, "_ROW_UNIT": 16, "MIN_ROWS": 16, "MIN_SLOTS": 32}
needs_stand_ins = pytest.mark.skipif(not INTERPRETED, reason="it looks into the stand-ins")


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """The interpreter gets short units, since a prompt of thousands of tokens would take it minutes."""
    if not INTERPRETED:
        return None
    for name, value in SHORT_UNITS.items():
        monkeypatch.setattr(cudnn, name, value)
    return stand_ins.install(monkeypatch)


@pytest.fixture
def notices():
    return []


@pytest.fixture
def ops(notices):
    return CudaBackend(notify=notices.append)


def matrix_in(weight_format, outputs, inputs):
    """Returns rows as a loader gives them, and the weights that they stand for."""
    if weight_format in CODED_FORMATS:
        return random_matrix(weight_format, outputs, inputs)
    weights = normal(outputs, inputs)
    if not weight_format.startswith("fp8_"):
        return torch.from_numpy(weights), weights
    values = torch.from_numpy(50 * weights).to(torch.float8_e4m3fn).view(outputs, -1, 128)
    scales = torch.from_numpy(np.exp(normal(outputs, 1 if weight_format == "fp8_rows" else inputs // 128)) / 900)
    scales = scales.expand(values.shape[:2])
    rows = encode_groups(weight_format, values.view(torch.uint8), scales, torch.zeros_like(scales, dtype=torch.uint8))
    return rows, (values.float() * scales[..., None]).flatten(1).numpy()


def takes_humming(weight):
    return [isinstance(part.matrix, HummingMatrix) for part in weight.parts]


@pytest.mark.parametrize("weight_format", HUMMING_FORMATS)
def test_each_format_goes_through_humming_and_gives_the_same_bits_each_time(ops, notices, weight_format):
    """The inputs end inside a block, and the outputs inside a tile."""
    inputs = 640 if weight_format == "fp8_g128" else 576
    rows, weights = matrix_in(weight_format, 72, inputs)
    weight = ops.new_linear(LinearShape(72, inputs, weight_format), rows.split(19))
    assert (takes_humming(weight), notices) == ([True], [])
    for num_rows in 0, 1, 17, 300:
        x = normal(num_rows, inputs)
        actual = product(ops, x, weight)
        assert actual.shape == (num_rows, 72)
        assert np.linalg.norm(actual - x @ weights.T) <= 0.012 * np.linalg.norm(x @ weights.T)
        np.testing.assert_array_equal(actual, product(ops, x, weight))


@pytest.mark.parametrize("weight_format", ["q4_k", "q4_1"])
def test_a_group_with_a_scale_of_zero_keeps_its_minimum(ops, weight_format):
    rows, _ = random_matrix(weight_format, 8, 256)
    rows[::2, :2] = 0
    coded, x = CODED_FORMATS[weight_format], normal(3, 256)
    weight = ops.new_linear(LinearShape(8, 256, weight_format), [rows])
    assert_close(product(ops, x, weight)[:, ::2], x @ coded.dequantize(coded.decode(rows)).numpy()[::2].T)


@pytest.mark.parametrize(
    ("formats", "expected"),
    [
        (["q4_k", "q6_k"], [True]),
        (["q5_0", "q8_0"], [True]),
        (["iq2", "iq3s", "q6_k"], [False, True]),
        (["q2_k", "q3_k", "q5_1"], [True]),
        (["q4_k", "q8_0"], [True, True]),
        (["mxfp4", "q4_0"], [True, True]),
        (["iq4_xs", "q5_k", "q4_0", "float32"], [False, True, False]),
    ],
)
def test_neighbours_in_different_formats_share_a_product_if_one_format_holds_both(ops, formats, expected):
    matrices, x = [matrix_in(name, 24 + 8 * index, 256) for index, name in enumerate(formats)], normal(3, 256)
    shapes = [LinearShape(len(rows), 256, name) for name, (rows, _) in zip(formats, matrices, strict=True)]
    sources = [
        LinearSource(shape, rows.split(7), torch.ones(len(rows)))
        for shape, (rows, _) in zip(shapes, matrices, strict=True)
    ]
    (weight,) = ops.new_linears(sources)
    assert takes_humming(weight) == expected
    actual = np.split(product(ops, x, weight), np.cumsum([shape.outputs for shape in shapes[:-1]]), axis=1)
    for outputs, (_, weights) in zip(actual, matrices, strict=True):
        assert_close(outputs, x @ weights.T + 1)


@pytest.mark.parametrize("weight_format", ["q4_k", "q6_k", "mxfp4", "int8"])
def test_the_planned_size_is_that_of_hummings_tensors(ops, weight_format):
    shape = LinearShape(200, 512, weight_format)
    (part,) = ops.new_linear(shape, [matrix_in(weight_format, 200, 512)[0]]).parts
    assert ops.linear_bytes(shape) == sum(tensor.nbytes for tensor in part.matrix._layer.parameters())


def test_a_large_matrix_is_not_widened_for_a_small_one(ops):
    def num_bytes(outputs):
        shapes = [LinearShape(outputs, 4096, "q4_k"), LinearShape(1024, 4096, "q6_k")]
        return ops.linears_bytes(shapes) - sum(map(ops.linear_bytes, shapes))

    assert 0 < num_bytes(5120) < 10 * 2**20
    assert num_bytes(20480) == 0


def test_a_tied_embedding_is_looked_up_exactly_and_gives_fine_logits(ops):
    (rows, weights), x = random_matrix("q6_k", 40, 256), normal(2, 256)
    shape = LinearShape(40, 256, "q6_k", is_embedding=True, is_lm_head=True)
    weight = ops.new_linear(shape, rows.split(19))
    assert takes_humming(weight) == [True]
    np.testing.assert_allclose(embedded(ops, weight, 40), weights, rtol=1e-6)
    assert_close(product(ops, x, weight), x @ weights.T, 1e-3)
    alone = [LinearShape(40, 256, "q6_k", **{role: True}) for role in ("is_embedding", "is_lm_head")]
    assert ops.linear_bytes(shape) == sum(map(ops.linear_bytes, alone))


@pytest.mark.parametrize(("num_rows", "down_format"), [(1, "q5_0"), (9, "mxfp4"), (150, "q5_0")])
def test_experts(ops, notices, num_rows, down_format):
    gate_up_rows, gate_ups = random_matrix("q4_k", 5 * 128, 256)
    down_rows, downs = random_matrix(down_format, 1280, 64)
    gate_up = ops.new_experts(LinearShape(128, 256, "q4_k", "silu"), [rows.split(50) for rows in gate_up_rows.chunk(5)])
    down = ops.new_experts(LinearShape(256, 64, down_format), [[rows] for rows in down_rows.chunk(5)])
    assert (takes_humming(gate_up), takes_humming(down), notices) == ([True], [True], [])
    x, logits, expected = normal(num_rows, 256), normal(num_rows, 5), np.zeros((num_rows, 256))
    for row, mass in enumerate(np.exp(logits)):
        for expert in mass.argsort()[-2:]:
            gates, ups = np.split(np.split(gate_ups, 5)[expert] @ x[row], 2)
            expected[row] += mass[expert] / mass.sum() * np.split(downs, 5)[expert] @ (activate("silu", gates) * ups)
    actual = ops.mix_experts(ops.from_host(x), ops.from_host(logits), Routing(2, False), gate_up, down)
    assert_close(ops.to_host(actual), expected, 0.024)


@pytest.mark.parametrize(("outputs", "inputs"), [(4096, 4096), (6144, 4096), (28672, 4096), (1024, 3072), (2560, 9728)])
@pytest.mark.parametrize("tile_rows", [96, 128, 176])
def test_no_count_of_rows_makes_humming_add_atomically_on_an_h100(ops, outputs, inputs, tile_rows, monkeypatch):
    monkeypatch.setattr(ops._device, "multiprocessors", 132)
    shape = stand_ins.SimpleNamespace(shape_n=outputs, shape_k=inputs, num_experts=0)
    for low, high in zip((0, *humming._ROW_BUCKETS), humming._ROW_BUCKETS, strict=False):
        chosen = {"block_shape": (min(tile_rows, high), 256, 64), "use_stream_k": True}
        config = humming._repeatable(chosen, shape, range(low + 1, high + 1), ops._device)
        last = 4 * high if high == humming._ROW_BUCKETS[-1] else high
        assert all(stand_ins.is_repeatable(config, rows, shape) for rows in range(low + 1, last + 1, 7))


@pytest.mark.parametrize("fault", ["a wrong row", "a failed build"])
def test_a_library_that_fails_its_trial_gives_way_to_our_kernel_with_a_warning(ops, notices, monkeypatch, fault):
    multiply = HummingMatrix.multiply

    def wrong_in_one_bucket(matrix, x, groups=None):
        result = multiply(matrix, x, groups)
        result[-1] *= 1.1 if 64 < len(x) <= 128 else 1
        return result

    def fail(matrix):
        raise RuntimeError("NVRTC failed\nwith a long log")

    monkeypatch.setattr(HummingMatrix, *(("compile", fail) if "build" in fault else ("multiply", wrong_in_one_bucket)))
    (rows, weights), x = random_matrix("q4_0", 32, 64), normal(70, 64)
    ops.prepare_linears([([LinearShape(32, 64, "q4_0")], 0)])
    (notice,) = notices
    assert notice.startswith("Warning: Humming cannot take some q4_0 matrices")
    assert ("(NVRTC failed)" if "build" in fault else "off by 10%") in notice
    assert "times as long" in notice
    weight = ops.new_linear(LinearShape(32, 64, "q4_0"), [rows])
    assert (takes_humming(weight), notices) == ([False], [notice])
    assert_close(product(ops, x, weight), x @ weights.T)
    assert ops.linear_bytes(LinearShape(32, 64, "q4_0")) == rows.nbytes


@pytest.mark.parametrize(
    ("shape", "is_installed", "cause"),
    [
        (LinearShape(8, 64, "iq4_nl"), True, "no kernel for iq4_nl"),
        (LinearShape(8, 40, "int8"), True, "with 40 inputs"),
        (LinearShape(8, 64, "int8"), False, "need Humming, from Paceline's extra `cuda`"),
        (LinearShape(8, 40, "fp8"), True, "8 by 40 are not multiples of 16"),
    ],
)
def test_a_user_is_told_once_what_no_library_takes_and_what_that_costs(ops, notices, shape, is_installed, cause):
    ops._device.has_humming = is_installed
    for _ in range(2):
        (part,) = ops.new_linear(shape, []).parts
    assert not isinstance(part.matrix, HummingMatrix)
    assert not part.takes_cublas
    (notice,) = notices
    assert cause in notice
    assert "times as long" in notice


def test_an_fp8_checkpoints_rows_keep_their_values_and_large_products_go_through_cublas(ops, notices, monkeypatch):
    if not ops.traits.has_fp8:
        pytest.skip("this GPU has no fp8")
    rows, weights = matrix_in("fp8_rows", 48, 256)
    weight = ops.new_linear(LinearShape(48, 256, "fp8_rows"), rows.split(19))
    np.testing.assert_allclose(embedded(ops, weight, 48), weights, rtol=1e-6)
    taken, multiply = [], cublas.multiply_fp8
    monkeypatch.setattr(cublas, "multiply_fp8", lambda x, matrix: taken.append(len(x.values)) or multiply(x, matrix))
    x = normal(130, 256)
    large, small = product(ops, x, weight), product(ops, x[:5], weight)
    assert (taken, notices) == ([130], [])
    assert_close(large[:5], small, 0.008)
    assert_close(large, x @ weights.T, 0.04)


def test_an_fp8_lm_head_gives_fine_logits_for_any_number_of_rows(ops):
    """cuBLAS would round them to bfloat16."""
    if not ops.traits.has_fp8:
        pytest.skip("this GPU has no fp8")
    weight = ops.new_linear(LinearShape(64, 64, "fp8", is_lm_head=True), [matrix_in("fp8", 64, 64)[0]])
    x = normal(cublas.MIN_ROWS, 64)
    assert_close(product(ops, x, weight)[:5], product(ops, x[:5], weight), 5e-4)


def test_a_gpu_without_fp8_still_keeps_an_fp8_checkpoint_in_fp8(ops):
    ops._device.has_fp8 = False
    (rows, weights), x = matrix_in("fp8_rows", 48, 256), normal(3, 256)
    for ops._device.has_humming in True, False:
        weight = ops.new_linear(LinearShape(48, 256, "fp8_rows"), [rows])
        assert takes_humming(weight) == [ops._device.has_humming]
        assert_close(product(ops, x, weight), x @ weights.T)


@pytest.mark.parametrize(
    ("kv_format", "tolerance", "sinks"), [("bfloat16", 3e-2, [9.0, 0.0, 5.0, 3.0]), ("int8", 6e-2, None)]
)
def test_long_chunks_go_through_cudnn_beside_other_segments(ops, notices, monkeypatch, kv_format, tolerance, sinks):
    unit, heads, dim, taken, chunk_attention = cudnn._CONTEXT_UNIT, 4, 64, [], cudnn.attend
    ends = [unit, 3 * unit + 5, 4 * unit - 3, 4 * unit - 1]
    qkv, rope = normal(ends[-1], (heads + 2) * dim), Rope((0.01,) * (dim // 2))
    num_pages = 4 * unit // 16
    cache, table = ops.new_cache(KvShape(2, 1, dim, kv_format), num_pages + 1), shared_table(range(num_pages, 0, -1))
    assert ops._libraries.has_cudnn(cache, heads), notices
    monkeypatch.setattr(cudnn, "attend", lambda *given: taken.append(given[3].seq_len) or chunk_attention(*given))
    for start, end in zip([0, *ends], ends, strict=False):
        segments = [
            Segment([0] * 3, range(3), 3, shared_table([0])),
            Segment([0] * (end - start), range(start, end), end, table),
        ]
        actual = attend(
            ops, cache, heads, rope, segments, np.vstack([qkv[:3], qkv[start:end]]), 1, dim=dim, sinks=sinks
        )
        for place, row in (2, 2), (3, start), (-1, end - 1):
            expected = attention(qkv[: row + 1], heads, 1, list(range(row + 1)), range(row + 1), rope, sinks=sinks)
            np.testing.assert_allclose(actual[place], expected, atol=tolerance)
    assert taken == ends[:3]


def test_a_long_chunk_goes_through_cudnn_before_segments_that_the_device_completes(ops, monkeypatch):
    monkeypatch.setattr(graphs, "MAX_ROWS", 0)
    length, dim, taken, chunk_attention = cudnn._CONTEXT_UNIT, 64, [], cudnn.attend
    num_pages, qkv = length // 16, normal(length + 3, 3 * dim)
    cache, zero = ops.new_cache(KvShape(1, 1, dim, "bfloat16"), num_pages + 1), ints([0])
    assert ops._libraries.has_cudnn(cache, 1)
    monkeypatch.setattr(cudnn, "attend", lambda *given: taken.append(given[3].seq_len) or chunk_attention(*given))
    seats = ops.new_seat_table(1, 16, 9)
    seats.seat(0, [1, 2], 16, set())
    texts = TextEnds(zero, zero + 3, [PageTable(shared_table([num_pages]))], zero + 3, zero + 3)  # It is one shorter.
    prompt = SegmentBatch.of([Segment([0] * length, range(length), length, shared_table(range(num_pages)))])
    segments = prompt + seats.new_token_segments(texts, zero, 9, has_logits=True)
    settings = ops.new_attention(scale=0.2, rope=None, query_norm=None, key_norm=None)

    def program(rows, x):
        return Outputs([ops.take_rows(ops.attend(x, rows.plans[0], 0, settings), rows.logit_rows)])

    rows = Rows(segments.token_ids, segments.logit_rows, [ops.plan(cache, segments, num_heads=1)])
    actual = ops.to_host(ops.new_runner().run(program, rows, [ops.from_host(qkv)]).of_logit_rows[0])
    for found, own in zip(actual, (qkv[:length], qkv[length:-1]), strict=True):
        expected = attention(own, 1, 1, list(range(len(own))), range(len(own)), None, scale=0.2)
        np.testing.assert_allclose(found, expected, atol=3e-2)
    assert taken == [length]


@needs_stand_ins
def test_cudnn_meets_few_pairs_of_lengths_whatever_the_chunks(ops, calls):
    cache, table = ops.new_cache(KvShape(1, 1, 16, "bfloat16"), 32).zero_(), shared_table(range(32))
    for end in range(40, 512, 29):
        num_rows = 17 + end % 16
        attend(ops, cache, 1, None, [Segment([0] * num_rows, range(num_rows), end, table)], normal(num_rows, 48))
    lengths = {(query.shape[2], key.shape[2]) for query, key, *_ in calls.cudnn}
    assert lengths == {(32, 32), (48, 48), (64, 64), (32, 64), (32, 128)}


@needs_stand_ins
def test_attention_that_cudnn_gets_wrong_stays_with_our_kernel(ops, notices, monkeypatch):
    def never_causal(*arguments, scale):
        return stand_ins.cudnn_attention(*arguments[:6], False, False, scale=scale)

    monkeypatch.setattr(torch, "_scaled_dot_product_cudnn_attention", never_causal)
    qkv, cache = normal(40, 48), ops.new_cache(KvShape(1, 1, 16, "bfloat16"), 3)
    actual = attend(ops, cache, 1, None, [Segment([0] * 40, range(40), 40, shared_table(range(3)))], qkv)
    np.testing.assert_allclose(actual[5], attention(qkv, 1, 1, list(range(6)), range(40), None), atol=3e-2)
    (notice,) = notices
    assert notice.startswith("Warning: cuDNN cannot take attention heads of 16 (its result is off by")


def test_a_pass_reads_one_copy_of_a_tied_embedding(tmp_path):
    def bytes_read(is_tied):
        model = write_checkpoint(tmp_path / str(is_tied), tie_word_embeddings=is_tied, num_hidden_layers=1)
        return bytes_per_pass(runtime_with(model, draft="none", device="cuda", quantization="int8").engine.runner, 0)

    assert bytes_read(True) == bytes_read(False)


@needs_stand_ins
def test_a_model_is_checked_before_it_loads_and_scores_a_prompt_as_the_reference_does(tmp_path, calls, monkeypatch):
    model = write_checkpoint(tmp_path, **MOE | {"moe_intermediate_size": 32}, num_hidden_layers=1)
    compiled_at_loading, new_norm = [], CudaBackend.new_norm
    monkeypatch.setattr(
        CudaBackend, "new_norm", lambda *given: compiled_at_loading.append(len(calls.compiled)) or new_norm(*given)
    )

    def logprobs(**options):
        runtime = runtime_with(model, draft="none", quantization="int4", **options)
        (result,) = complete(runtime, [random_prompt(12)], [endless(1, prompt_logprobs=0)])
        return [entry.logprob for entry in result.prompt_logprobs if entry]

    np.testing.assert_allclose(logprobs(device="cuda"), logprobs(backend="reference"), atol=0.05)
    assert set(compiled_at_loading) == {len(calls.compiled)} == {5}
