"""The CUDA back end over a modelled device.

Layouts, graphs, the sampler's host side and the growth of trees are the real code. A weight is only its size, and an
activation is one column with the right number of rows.
"""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.made_up_tokens import MadeUpBackend
from benchmarks.modelled_gpu import kernels
from benchmarks.modelled_gpu.constants import PRODUCTS, SCORING
from benchmarks.modelled_gpu.device import ModelledDevice
from benchmarks.modelled_gpu.kernels import FLOAT, HALF, Matrix
from benchmarks.modelled_gpu.offload import ModelledMover, ModelledStore
from paceline.backends.cuda import backend as cuda
from paceline.backends.cuda import weights
from paceline.backends.cuda.kernels import common
from paceline.backends.cuda.plan import Plan
from paceline.backends.protocol import Indices, KvShape, LinearShape
from paceline.backends.weight_formats import FLOAT_DTYPES

_LOGIT_TRANSFERS = 5  # A graph's result is copied twice, and the sampler reads it.
_SCORING_LAUNCHES = 3  # of torch, with which a layer keeps the queries of a refresh
_RETRIEVAL_LAUNCHES = 12  # of torch, to find the best blocks


def matrix_of(shape: LinearShape) -> Matrix:
    if shape.format not in PRODUCTS:
        raise NotImplementedError(f"the modelled GPU has no product in {shape.format}, only in {', '.join(PRODUCTS)}")
    return Matrix(shape.format, shape.outputs, shape.inputs, weights.weight_bytes(shape), shape.activation is not None)


class ModelledBackend(MadeUpBackend):
    _device: ModelledDevice

    def __init__(
        self, device: ModelledDevice, acceptance: float, vocab_size: int, *, times_made_up_drafts: bool = False
    ) -> None:
        """Making up drafts takes the host's time on a real GPU, so a comparison with one must count that time too."""
        self._device = device
        self.name = f"Triton ({device.name})"
        self.traits = replace(cuda._TRAITS, has_fp8=device.has_fp8)
        self.device = device.torch
        self._vocab_size = vocab_size
        self._layer_seconds = 0.0
        self._aside = nullcontext() if times_made_up_drafts else device.host
        self.make_up_texts(acceptance)

    def aside(self) -> AbstractContextManager[None]:
        return self._aside

    def new_linear(self, shape: LinearShape, rows: Iterable[Tensor], bias: Tensor | None = None) -> Any:
        return matrix_of(shape)

    def new_experts(self, shape: LinearShape, matrices: Sequence[Iterable[Tensor]]) -> Any:
        return self.new_linear(shape, [])

    def new_cache(self, shape: KvShape, pages: int) -> Tensor:
        size = shape.num_layers, pages, shape.num_kv_heads, 2, common.PAGE.value, shape.head_dim
        return torch.empty(1, dtype=FLOAT_DTYPES[shape.format]).expand(size)

    def new_store(self, place: str) -> Any:
        return ModelledStore()

    def new_mover(self, cache: Tensor, store: Any) -> Any:
        return ModelledMover(self._device, cache)

    def embed(self, table: Any, token_ids: Indices) -> Tensor:
        return self._launch(len(self._indices(token_ids)))

    def take_rows(self, x: Tensor, rows: Indices) -> Tensor:
        return self._launch(len(self._indices(rows)))

    def stack_rows(self, parts: Sequence[Tensor]) -> Tensor:
        return self._launch(sum(map(len, parts)))

    def join_columns(self, parts: Sequence[Tensor]) -> Tensor:
        return self._launch(len(parts[0]))

    def scatter_columns(self, x: Tensor, columns: Indices, width: int) -> Tensor:
        self._launch(len(x))
        return self._launch(len(x), self._logit_bytes(len(x)))

    def normalize(self, x: Tensor, norm: Any) -> Tensor:
        return x if norm is None else self._launch(len(x), 2 * FLOAT * len(x) * len(norm.weight), "triton")

    def linear(self, x: Tensor, weight: Any, norm: Any = None, residual: Tensor | None = None) -> Tensor:
        if num_rows := len(x):
            gpu = self._device.gpu
            for launch in kernels.linear(
                gpu, weight, num_rows, has_norm=norm is not None, has_residual=residual is not None
            ):
                self._device.launch(*launch)
            if weight.outputs == self._vocab_size:
                self._device.occupy(kernels.elementwise(gpu, self._logit_bytes(num_rows)).seconds)
        return _column(num_rows)

    def mix_experts(self, *arguments: Any) -> Tensor:
        raise NotImplementedError("the modelled GPU has no mixtures of experts")

    def attend(self, qkv: Tensor, plan: Plan, layer: int, attention: Any) -> Tensor:
        plan.filled_layout()
        _, _, num_kv_heads, _, _, head_dim = plan.cache.shape
        num_values = len(qkv) * (plan.num_heads + 2 * num_kv_heads) * head_dim
        self._launch(len(qkv), (FLOAT + HALF) * num_values, "triton")  # rotates, and writes the KV
        self._device.launch("triton", partial(self._attention_seconds, plan, layer))
        self._device.launch("triton", 0.0)  # merges the splits, whose time is counted above
        for _ in range(_SCORING_LAUNCHES if plan.scoring_queries else 0):
            self._device.launch("torch")
        return qkv

    def chosen_blocks(self, plan: Plan, segment: int, layer: int) -> Any:
        """Scoring reads the keys once more, and the host then waits for the result."""
        num_layers, _, num_kv_heads, _, _, head_dim = plan.cache.shape
        if layer == 0:
            num_elements = num_layers * int(plan.segments.seq_lens[segment]) * head_dim
            num_bytes = num_elements * num_kv_heads * plan.cache.itemsize
            self._device.launch("triton", kernels.seconds(self._device.gpu, SCORING, num_bytes))
            for _ in range(_RETRIEVAL_LAUNCHES):
                self._device.launch("torch")
            self._device.synchronize()
        retrieval = plan.segments.retrievals[segment]
        return np.tile(np.arange(retrieval.count, dtype=np.int32) + retrieval.blocks.start, num_kv_heads)

    def from_host(self, values: Any) -> Tensor:
        return self._launch(len(values))

    def _launch(self, num_rows: int, num_bytes: int = 0, call: str = "torch") -> Tensor:
        self._device.launch(*kernels.elementwise(self._device.gpu, num_bytes, call))
        return _column(num_rows)

    def _logit_bytes(self, num_rows: int) -> int:
        return _LOGIT_TRANSFERS * FLOAT * num_rows * self._vocab_size

    def _attention_seconds(self, plan: Plan, layer: int) -> float:
        """Every layer takes as long as the first."""
        if layer:
            return self._layer_seconds
        records = plan.layout.records.numpy().reshape(-1, common.FIELDS.value)
        num_rows, lengths = records[:, common.ROWS.value], records[:, common.LENGTH.value]
        self._layer_seconds = kernels.attention_seconds(
            self._device.gpu, plan.cache, plan.num_heads, plan.layout.size.tile_pairs, num_rows, lengths
        )
        return self._layer_seconds


@cache
def _column(num_rows: int) -> Tensor:
    return torch.empty(num_rows, 1)
