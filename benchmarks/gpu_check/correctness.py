"""The checks that need real sizes, which the tests do not have."""

import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.dummy_models import Shape, write_model
from benchmarks.gpu_check.scale import Rows, Scale
from benchmarks.modelled_gpu.cases import build_on
from paceline.backends.cuda.backend import CudaBackend
from paceline.backends.protocol import KvShape, ProgramRunner
from paceline.backends.segments import Segment, SegmentBatch, pages_for, shared_table

_TOLERANCE = 0.02  # of a row's norm, which is a few roundings to bfloat16
_LAYERS = 4


def attention(scale: Scale) -> Rows:
    """Compares attention in bfloat16 with torch's, for a prefill and for trees on contexts that get split."""
    ops = CudaBackend()
    for shape in scale.medium, scale.large, scale.small:
        for tree_rows in 0, 4, min(60, scale.contexts[0] // 8):
            error = _attention_error(ops, shape, pages_for(scale.contexts[0]), scale.contexts[0], tree_rows)
            yield _checked(error, heads=shape["num_attention_heads"], tree_rows=tree_rows)


def last_pages(scale: Scale) -> Rows:
    """Attends in the last layer and pages of a pool that fills the GPU, where a 32-bit offset would overflow."""
    ops = CudaBackend()
    num_pages = int(scale.pool_share * ops.free_bytes(1)) // ops.page_bytes(_kv_shape(scale.medium))
    error = _attention_error(ops, scale.medium, max(num_pages, 8), min(scale.contexts[0], 128), 4)
    yield _checked(error, pool_gb=num_pages * ops.page_bytes(_kv_shape(scale.medium)) / 1e9)


def replay(scale: Scale) -> Rows:
    """Compares replayed passes with eager ones. A size's second batch has other tokens and segments than its first."""
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        model = write_model(Path(folder), scale.small)
        with closing(build_on(CudaBackend(), model, {**scale.options, "draft": "none"})) as runtime:
            runner = runtime.engine.runner
            recorded = runner._program_runner
            for num_rows in np.repeat(scale.pass_rows, 2).tolist():
                cuts = np.unique([0, *rng.integers(num_rows, size=num_rows // 4), num_rows])
                segments, first_page = [], 0
                for length in np.diff(cuts).tolist():
                    table = shared_table(range(first_page, first_page := first_page + pages_for(length)))
                    tokens = rng.integers(runner.vocab_size, size=length).tolist()
                    segments.append(Segment(tokens, range(length), length, table, logit_rows=length))
                results = []
                for runner._program_runner in recorded, ProgramRunner():
                    results.append(runner.forward(segments))
                yield _checked(_error(*results), tolerance=0.1, rows=num_rows)  # The roundings add up over the layers.


def _attention_error(ops: CudaBackend, shape: Shape, num_pages: int, length: int, tree_rows: int) -> float:
    """Prefills `length` rows into the pool's last pages. The last `tree_rows` are a tree, in a second pass."""
    heads, kv_heads, dim = shape["num_attention_heads"], shape["num_key_value_heads"], shape["head_dim"]
    cache = ops.new_cache(_kv_shape(shape), num_pages)
    table = shared_table(range(num_pages - 1, num_pages - 1 - pages_for(length), -1))
    settings = ops.new_attention(scale=dim**-0.5, rope=None, query_norm=None, key_norm=None)
    qkv = torch.randn(length, (heads + 2 * kv_heads) * dim, generator=torch.Generator().manual_seed(0))
    qkv = qkv.bfloat16().float().to(ops.device)
    start, parents = length - tree_rows, [(node - 1) // 2 for node in range(tree_rows)]
    for first, end in [(0, start), (start, length)][: 1 + bool(tree_rows)]:
        segment = Segment([0] * (end - first), range(first, end), end, table, parents if first else [])
        plan = ops.plan(cache, SegmentBatch.of([segment]), num_heads=heads)
        actual = ops.attend(qkv[first:end], plan, _LAYERS - 1, settings)

    num_checked = tree_rows or min(length, 256)
    is_visible = torch.arange(length) <= torch.arange(length - num_checked, length)[:, None]
    for node, parent in enumerate(parents):
        is_visible[node, start:] = is_visible[parent, start:] if parent >= 0 else False
        is_visible[node, start + node] = True
    queries, keys, values = qkv.view(length, -1, dim).transpose(0, 1).split([heads, kv_heads, kv_heads])
    expected = functional.scaled_dot_product_attention(
        queries[:, -num_checked:], keys, values, is_visible.to(ops.device), enable_gqa=True
    )
    return _error(actual[-num_checked:], expected.transpose(0, 1).flatten(1))


def _kv_shape(shape: Shape) -> KvShape:
    return KvShape(_LAYERS, shape["num_key_value_heads"], shape["head_dim"], "bfloat16")


def _error(actual: Tensor, expected: Tensor) -> float:
    return float(((actual.float() - expected).norm(dim=1) / expected.norm(dim=1)).max())


def _checked(error: float, tolerance: float = _TOLERANCE, **case: float) -> dict[str, float]:
    if not error < tolerance:
        raise AssertionError(f"the relative error is {error:.3g} for {case}")
    return case | {"relative_error": error}
