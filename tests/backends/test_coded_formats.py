"""The coded formats on every back end. The `gguf` package says what the blocks of a ggml type stand for."""

from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch

from paceline.backends.coded_formats import CODED_FORMATS, encode_groups, encode_levels
from paceline.backends.host import HostBackend
from paceline.backends.reference import ReferenceBackend
from paceline.backends.shapes import NO_INPUT, LinearShape, Routing
from tests.backends.test_conformance import activate, normal

pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered")  # in Triton's interpreter
TOLERANCE = 0.012  # from rounding the activations: to int8 on a CPU, and to bfloat16 on a GPU
BITS_IN_MEMORY = {"q3_k": 3.625, "iq1": 3.625, "iq2": 3.625}  # for a weight, where that is not what its block takes


def random_matrix(weight_format, outputs, inputs, *, fill=None):
    """Returns rows of the format and the weights that they stand for. `fill` is a byte to repeat for every code."""
    coded, random = CODED_FORMATS[weight_format], np.random.default_rng([outputs, inputs])
    size = outputs, -(-inputs // coded.block_inputs)

    def integers(limit, *shape):
        values = random.integers(limit, size=(*size, *shape)) if fill is None else np.full((*size, *shape), fill)
        return (values % limit).astype(np.uint8)

    scales = (random.uniform(0.5, 1, (*size, 2)) * random.choice([-1, 1], (*size, 2)) / 2**coded.bits).astype("f2")
    if weight_format.startswith("w"):
        codes = integers(2**coded.bits, coded.group_size)
        zeros = random.integers(16, size=size, dtype=np.uint8) if coded.bits == 4 else np.full(size, 128, np.uint8)
        rows = encode_groups(weight_format, *map(torch.from_numpy, (codes, scales[..., 0], zeros))).numpy()
        weights = (codes - zeros[..., None].astype(float)) * scales[..., :1]
    elif weight_format.upper() not in gguf.GGMLQuantizationType.__members__:  # tests/loader has the types that it holds
        levels = np.array(coded.table, np.int8)[integers(2**coded.bits, 256)].reshape(-1, 256)
        group_scales = random.integers(1, 32, (len(levels), 256 // coded.group_size), dtype=np.uint8)
        factors = scales[..., 0].reshape(-1, 1).astype(np.float32) / 32
        blocks = encode_levels(weight_format, *map(torch.from_numpy, (levels, group_scales, factors)))
        rows = blocks.numpy().reshape(outputs, -1)
        weights = factors * group_scales.repeat(coded.group_size, 1) * levels
    else:
        blocks = integers(256, coded.block_bytes)
        for index, offset in enumerate(coded.float_offsets):
            stored = torch.from_numpy(scales[..., index, None].copy()).to(coded.float_dtype).view(torch.uint8)
            blocks[..., offset : offset + stored.shape[2]] = stored.numpy()
        rows = blocks.reshape(outputs, -1)
        weights = gguf.dequantize(rows, gguf.GGMLQuantizationType[weight_format.upper()])
    return torch.from_numpy(rows), weights.reshape(outputs, -1)[:, :inputs].astype(float)


def product(backend, x, weight):
    return backend.to_host(backend.linear(backend.from_host(x), weight))


def embedded(backend, table, num_rows):
    return backend.to_host(backend.embed(table, np.arange(num_rows, dtype=np.int32)))


def assert_close(actual, expected, tolerance=TOLERANCE):
    assert np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected)


@pytest.fixture(params=CODED_FORMATS)
def weight_format(request):
    return request.param


def test_no_weight_is_rounded_again(backend, weight_format):
    rows, weights = random_matrix(weight_format, 35, 353)
    table = backend.new_linear(LinearShape(35, 353, weight_format, is_embedding=True), rows.split(19))
    np.testing.assert_allclose(embedded(backend, table, 35), weights, rtol=1e-6, atol=1e-6)


def test_linear(backend, weight_format):
    """The inputs end inside a block, and the outputs inside a panel."""
    rows, weights = random_matrix(weight_format, 35, 600)
    weight = backend.new_linear(LinearShape(35, 600, weight_format), rows.split(19))
    x = normal(101, 600) * np.exp(normal(19).repeat(32)[:600])  # each block needs a scale of its own
    for num_rows in 1, 17:
        assert_close(product(backend, x[:num_rows], weight), x[:num_rows] @ weights.T)


def test_a_row_has_the_same_bits_in_any_batch(native, weight_format):
    weight = native.new_linear(LinearShape(35, 600, weight_format), [random_matrix(weight_format, 35, 600)[0]])
    x = normal(101, 600)
    expected = product(native, x, weight).view(np.uint32)
    for num_rows in range(1, 18):
        np.testing.assert_array_equal(product(native, x[-num_rows:], weight).view(np.uint32), expected[-num_rows:])


@pytest.mark.parametrize("fill", [0x00, 0x7F, 0x80, 0xFF])
def test_sums_do_not_overflow_on_the_worst_inputs(native, weight_format, fill):
    patterns = [
        np.tile(np.arange(period) < width, 256 // period) for period in (4, 32, 256) for width in (1, 2, 3, 4, 8)
    ]
    x = np.array([sign * pattern for pattern in patterns for sign in (1, -1)], dtype=np.float32)
    rows, weights = random_matrix(weight_format, 16, 256, fill=fill)
    actual = product(native, x, native.new_linear(LinearShape(16, 256, weight_format), [rows]))
    assert (abs(actual - x @ weights.T) <= 0.02 * abs(x) @ abs(weights).T + 1e-4).all()


@pytest.mark.parametrize(("gate_format", "up_format"), [("q4_k", "q4_k"), ("q5_0", "iq4_xs"), ("q6_k", "float32")])
def test_a_gate_and_its_up_projection(backend, gate_format, up_format):
    gate_rows, gates = random_matrix(gate_format, 20, 256)
    if up_format == "float32":
        up_rows = torch.from_numpy(ups := normal(20, 256))
    else:
        up_rows, ups = (matrix[1:] for matrix in random_matrix(up_format, 21, 256))
    up = None if up_format == gate_format else LinearShape(20, 256, up_format)
    shape = LinearShape(40, 256, gate_format, "silu", up=up)
    x, bias, residual = normal(3, 256), normal(40), normal(3, 20)
    weight = backend.new_linear(shape, [*gate_rows.split(7), *up_rows.split(7)], torch.from_numpy(bias))
    actual = backend.linear(backend.from_host(x), weight, None, backend.from_host(residual))
    expected = residual + activate("silu", x @ gates.T + bias[:20]) * (x @ ups.T + bias[20:])
    assert_close(backend.to_host(actual), expected, 2 * TOLERANCE)


def test_columns_may_be_shuffled_or_belong_to_another_rank(backend):
    rows, weights = random_matrix("w4_g32", 20, 96)
    columns = np.random.default_rng(0).permutation([*range(70), *[NO_INPUT] * 26]).astype(np.int32)
    x = normal(3, 70)
    actual = product(backend, x, backend.new_linear(LinearShape(20, 70, "w4_g32", columns=columns), [rows]))
    assert_close(actual, np.where(columns == NO_INPUT, 0, x[:, columns]) @ weights.T)


def test_experts(backend):
    (gate_up_rows, gate_ups), (down_rows, downs) = random_matrix("q4_k", 3 * 64, 256), random_matrix("q5_0", 768, 32)
    gate_up = backend.new_experts(LinearShape(64, 256, "q4_k", "silu"), [[rows] for rows in gate_up_rows.chunk(3)])
    down = backend.new_experts(LinearShape(256, 32, "q5_0"), [[rows] for rows in down_rows.chunk(3)])
    x, logits = normal(5, 256), normal(5, 3)
    expected = []
    for row, expert in zip(x, logits.argmax(1), strict=True):
        gates, ups = np.split(np.split(gate_ups, 3)[expert] @ row, 2)
        expected.append(np.split(downs, 3)[expert] @ (activate("silu", gates) * ups))
    actual = backend.mix_experts(backend.from_host(x), backend.from_host(logits), Routing(1, True), gate_up, down)
    assert_close(backend.to_host(actual), np.array(expected), 2 * TOLERANCE)


def test_the_width_of_gpt_oss_ends_inside_a_line_of_exponents(backend):
    rows, weights = random_matrix("mxfp4", 2 * 40, 2880)
    gate_up = backend.new_experts(LinearShape(40, 2880, "mxfp4", "silu"), [[half] for half in rows.chunk(2)])
    down = backend.new_experts(LinearShape(2880, 20, "float32"), [[torch.eye(2880, 20)]] * 2)
    x, logits = normal(2, 2880), np.eye(2, dtype=np.float32)
    gates, ups = np.einsum("ehoi,ei->heo", weights.reshape(2, 2, 20, 2880), x)
    actual = backend.mix_experts(backend.from_host(x), backend.from_host(logits), Routing(1, True), gate_up, down)
    assert_close(backend.to_host(actual)[:, :20], activate("silu", gates) * ups, 2 * TOLERANCE)


@pytest.mark.parametrize(("exponent", "is_finite"), [(0, True), (250, True), (253, False), (255, False)])
def test_an_exponent_that_makes_no_finite_weight_counts_as_damage(exponent, is_finite):
    rows, _ = random_matrix("mxfp4", 3, 64)
    rows[2, 17] = exponent
    assert CODED_FORMATS["mxfp4"].is_finite(rows) == is_finite


def test_the_planned_size_is_that_of_the_blocks(backend, weight_format):
    shape = LinearShape(64, 1024, weight_format, is_embedding=True)  # which no library holds in a layout of its own
    if isinstance(backend, ReferenceBackend):
        assert backend.linear_bytes(shape) == backend.linear_bytes(replace(shape, format="float32"))
    else:
        limit = 1.03 if isinstance(backend, HostBackend) else 1.2 if weight_format == "q2_k" else 1.07
        bits = BITS_IN_MEMORY.get(weight_format, CODED_FORMATS[weight_format].row_bytes(1024) / 128)
        assert 0.97 <= backend.linear_bytes(shape) * 8 / (64 * 1024 * bits) <= limit


@pytest.mark.parametrize(("weight_format", "baseline"), [("q4_k", "Q4_1"), ("q5_k", "Q5_1")])
def test_quantizing_is_as_close_as_a_type_that_takes_half_a_bit_more(backend, weight_format, baseline):
    weights = normal(21, 320) * np.logspace(-3, 1, 21, dtype=np.float32)[:, None]
    weights[3], weights[4, :32], weights[5] = 0, 0, abs(weights[5])
    shape, blocks = LinearShape(21, 320, weight_format, is_embedding=True), torch.from_numpy(weights).split(19)
    actual = embedded(backend, backend.new_linear(shape, blocks), 21)
    ggml_type = gguf.GGMLQuantizationType[baseline]
    errors, baseline_errors = (
        np.linalg.norm(rounded - weights, axis=1) / (np.linalg.norm(weights, axis=1) + 1e-9)
        for rounded in (actual, gguf.dequantize(gguf.quantize(weights, ggml_type), ggml_type))
    )
    assert errors.mean() < baseline_errors.mean()
    assert not actual[3].any()
    # A near tie between two fits may fall either way, so the errors are compared and not the values.
    reference = ReferenceBackend()
    reference_errors = np.linalg.norm(embedded(reference, reference.new_linear(shape, blocks), 21) - weights, axis=1)
    np.testing.assert_allclose(np.linalg.norm(actual - weights, axis=1), reference_errors, rtol=0.02)
