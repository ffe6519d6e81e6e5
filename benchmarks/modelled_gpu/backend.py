"""The CUDA back end over a modelled device.

Layouts, graphs, the sampler's host side and the growth of trees are the real code. A weight is only its size, and an
activation is one column with the right number of rows.
"""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchmarks.made_up_tokens import MadeUpBackend
from benchmarks.modelled_gpu.device import ModelledDevice
from paceline.backends.cuda import backend as cuda
from paceline.backends.cuda.kernels import common
from paceline.backends.cuda.layout import scoring_rows
from paceline.backends.cuda.plan import Plan
from paceline.backends.protocol import Indices, KvShape, LinearShape
from paceline.backends.weight_formats import FLOAT_DTYPES

# The product writes the logits. A graph's result is then copied twice, and the sampler reads it.
_LOGIT_TRANSFERS = 6
_ATTENTION_LAUNCHES = 2  # besides the main kernel's
_RETRIEVAL_LAUNCHES = 12  # of torch, to find the best blocks


class _Matrix(NamedTuple):
    num_bytes: int
    outputs: int
    inputs: int


class ModelledBackend(MadeUpBackend):
    _device: ModelledDevice

    def __init__(self, device: ModelledDevice, acceptance: float, vocab_size: int) -> None:
        self._device = device
        self.name = f"Triton ({device.name})"
        self.traits = cuda._TRAITS  # They have no fp8, whose products are not modelled.
        self.device = device.torch
        self._vocab_size = vocab_size
        self._layer_seconds = 0.0
        self.make_up_texts(acceptance)

    def aside(self) -> AbstractContextManager[None]:
        return self._device.host

    def new_linear(self, shape: LinearShape, rows: Iterable[Tensor], bias: Tensor | None = None) -> Any:
        return _Matrix(self.linear_bytes(shape), shape.outputs, shape.inputs)

    def new_experts(self, shape: LinearShape, matrices: Sequence[Iterable[Tensor]]) -> Any:
        return self.new_linear(shape, [])

    def new_cache(self, shape: KvShape, pages: int) -> Tensor:
        size = shape.num_layers, pages, shape.num_kv_heads, 2, common.PAGE.value, shape.head_dim
        return torch.empty(1, dtype=FLOAT_DTYPES[shape.format]).expand(size)

    def embed(self, table: Any, token_ids: Indices) -> Tensor:
        return self._launch(len(self._indices(token_ids)))

    def take_rows(self, x: Tensor, rows: Indices) -> Tensor:
        return self._launch(len(self._indices(rows)))

    def stack_rows(self, parts: Sequence[Tensor]) -> Tensor:
        return self._launch(sum(map(len, parts)))

    def join_columns(self, parts: Sequence[Tensor]) -> Tensor:
        return self._launch(len(parts[0]))

    def scatter_columns(self, x: Tensor, columns: Indices, width: int) -> Tensor:
        self._device.launch()
        return self._launch(len(x), self._logit_seconds(len(x)))

    def normalize(self, x: Tensor, norm: Any) -> Tensor:
        return x if norm is None else self._launch(len(x))

    def linear(self, x: Tensor, weight: Any, norm: Any = None, residual: Tensor | None = None) -> Tensor:
        num_rows = len(self.normalize(x, norm))
        seconds = self._device.gpu.seconds(weight.num_bytes, 2 * num_rows * weight.outputs * weight.inputs)
        if weight.outputs == self._vocab_size:
            seconds += self._logit_seconds(num_rows)
        return self._launch(num_rows, seconds if num_rows else 0.0)

    def mix_experts(self, *arguments: Any) -> Tensor:
        raise NotImplementedError("the modelled GPU has no mixtures of experts")

    def attend(self, qkv: Tensor, plan: Plan, layer: int, attention: Any) -> Tensor:
        plan.filled_layout()
        for _ in range(_ATTENTION_LAUNCHES):
            self._device.launch()
        self._device.launch(partial(self._attention_seconds, plan, layer))
        return qkv

    def chosen_blocks(self, plan: Plan, segment: int, layer: int) -> Any:
        """Scoring reads the keys once more, and the host then waits for the result."""
        num_layers, _, num_kv_heads, _, _, head_dim = plan.cache.shape
        if layer == 0:
            num_elements = num_layers * int(plan.segments.seq_lens[segment]) * head_dim
            num_flops = 2 * num_elements * plan.num_heads * len(scoring_rows(plan.segments)[segment])
            self._device.launch(self._device.gpu.seconds(num_elements * num_kv_heads * plan.cache.itemsize, num_flops))
            for _ in range(_RETRIEVAL_LAUNCHES):
                self._device.launch()
            self._device.synchronize()
        retrieval = plan.segments.retrievals[segment]
        return np.tile(np.arange(retrieval.count, dtype=np.int32) + retrieval.blocks.start, num_kv_heads)

    def from_host(self, values: Any) -> Tensor:
        return self._launch(len(values))

    def _launch(self, num_rows: int, seconds: float = 0.0) -> Tensor:
        self._device.launch(seconds)
        return _column(num_rows)

    def _logit_seconds(self, num_rows: int) -> float:
        return self._device.gpu.seconds(_LOGIT_TRANSFERS * 4 * num_rows * self._vocab_size, 0)

    def _attention_seconds(self, plan: Plan, layer: int) -> float:
        """Each segment's KV is read once. Every layer takes as long as the first."""
        if layer:
            return self._layer_seconds
        records = plan.layout.records.numpy().reshape(-1, common.FIELDS.value)
        num_rows, lengths = records[:, common.ROWS.value], records[:, common.LENGTH.value]
        _, _, num_kv_heads, _, _, head_dim = plan.cache.shape
        num_bytes = int(lengths.sum()) * 2 * num_kv_heads * head_dim * plan.cache.element_size()
        num_flops = 4 * plan.num_heads * head_dim * float(num_rows @ (lengths - (num_rows - 1) / 2).clip(0))
        self._layer_seconds = self._device.gpu.layer_seconds + self._device.gpu.seconds(num_bytes, num_flops)
        return self._layer_seconds


@cache
def _column(num_rows: int) -> Tensor:
    return torch.empty(num_rows, 1)
