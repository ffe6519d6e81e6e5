"""On the native back end a row's logits are the same bits however the work is arranged."""

import numpy as np
import pytest
import torch

from paceline.backends.cpu.backend import CpuBackend
from paceline.backends.protocol import KvShape, Rope, Routing, Segment, shared_table
from paceline.models.config import ModelConfig, MoeConfig
from paceline.models.decoder import Decoder
from paceline.models.layers import WeightLoader

ROPE = Rope(tuple(np.logspace(0, -3, 12).tolist()))
MOE = MoeConfig(layers=frozenset({1}), experts=5, intermediate=40, routing=Routing(3, True))
SIZES = 70, 288, 300, 2, 6, 2, 24, 256
CONFIG = ModelConfig("qwen3_moe", *SIZES, 1e-5, ROPE, "float32", False, True, False, False, True, MOE)
TOKENS = np.random.default_rng(0).integers(70, size=110).tolist()
PAGES = shared_table(range(8))


class RandomWeights:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def matrix(self, name, rows, columns, own):
        yield torch.randn(rows, columns, generator=self.generator) / columns**0.5

    def vector(self, name, size):
        return torch.randn(size, generator=self.generator)


class Model:
    def __init__(self, backend, weight_format):
        self.backend = backend
        self.decoder = Decoder(WeightLoader(CONFIG, backend, RandomWeights(), weight_format))
        self.cache = backend.new_cache(KvShape(2, 2, 24, "float16" if weight_format == "int8" else weight_format), 16)

    def bits(self, *segments):
        outputs = self.decoder.forward((), self.backend.attend, self.decoder.attention(self.cache, segments).rows)
        return self.backend.to_host(outputs.of_logit_rows[0]).view(np.uint32)


def chain(start, end, pages=PAGES):
    return Segment(TOKENS[start:end], range(start, end), end, pages, logit_rows=end - start)


@pytest.fixture(scope="module", params=["float32", "float16", "bfloat16", "int8"])
def weight_format(request):
    return request.param


@pytest.fixture(scope="module")
def expected(native, weight_format):
    model = Model(CpuBackend(1, native.name), weight_format)
    bits = np.concatenate([model.bits(chain(row, row + 1)) for row in range(len(TOKENS))])
    assert np.isfinite(bits.view(np.float32)).all()
    return bits


@pytest.mark.parametrize(("threads", "chunk"), [(1, 110), (2, 2), (2, 5), (3, 7), (5, 13), (2, 33)])
def test_chunks_and_threads(native, weight_format, expected, threads, chunk):
    model = Model(CpuBackend(threads, native.name), weight_format)
    actual = [model.bits(chain(start, min(start + chunk, 110))) for start in range(0, 110, chunk)]
    np.testing.assert_array_equal(np.concatenate(actual), expected)


def test_beside_another_sequence(native, weight_format, expected):
    other = Segment([3] * 21, range(21), 21, shared_table([0, 1]), logit_rows=2)
    actual = Model(native, weight_format).bits(other, chain(0, 40, shared_table([15, 9, 12])))
    np.testing.assert_array_equal(actual[2:], expected[:40])


@pytest.mark.parametrize("context", [1, 15, 60])
def test_as_a_path_through_a_tree(native, weight_format, expected, context):
    model, random = Model(native, weight_format), np.random.default_rng(context)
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
