"""The CUDA back end over a modelled device.

Plans, layouts, graphs, the sampler's host side and the growth of trees are the real code. A weight is only its size,
and an activation is one column with the right number of rows.
"""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from benchmarks.made_up_tokens import MadeUpBackend
from benchmarks.modelled_gpu import kernels
from benchmarks.modelled_gpu.device import ModelledDevice
from benchmarks.modelled_gpu.kernels import FLOAT, Matrix, Weight, hollow
from benchmarks.modelled_gpu.offload import ModelledMover, ModelledStore
from paceline.backends.cuda import backend as cuda
from paceline.backends.cuda import weights
from paceline.backends.cuda.kernels import common
from paceline.backends.cuda.libraries import Libraries
from paceline.backends.handles import Indices
from paceline.backends.shapes import KvShape, LinearShape
from paceline.backends.weight_formats import FLOAT_DTYPES

_LOGIT_TRANSFERS = 5  # A graph's result is copied twice, and the sampler reads it.


class _TrustedLibraries(Libraries):
    """Every library is taken to pass its trials, which only a real GPU can run."""

    def check(self, stacks: Iterable[weights.Stack]) -> None:
        pass

    def has_cudnn(self, cache: Tensor, num_heads: int) -> bool:
        return True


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
        self._libraries = _TrustedLibraries(device, print)
        self._aside = nullcontext() if times_made_up_drafts else device.host
        self.make_up_texts(acceptance)

    def aside(self) -> AbstractContextManager[None]:
        return self._aside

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

    def normalize(self, x: Tensor, norm: Any, residual: Tensor | None = None) -> Tensor:
        return x if norm is None else self._launch(len(x), 2 * FLOAT * len(x) * len(norm.weight), "triton")

    def linear(self, x: Tensor, weight: Any, norm: Any = None, residual: Tensor | None = None) -> Tensor:
        if num_rows := len(x):
            gpu = self._device.gpu
            for launch in kernels.linear(gpu, weight, num_rows, has_norm=norm is not None):
                self._device.launch(*launch)
            if weight.is_lm_head:
                self._device.occupy(kernels.elementwise(gpu, self._logit_bytes(num_rows)).seconds)
        return hollow(num_rows, 1)

    def mix_experts(self, *arguments: Any) -> Tensor:
        raise NotImplementedError("the modelled GPU has no mixtures of experts")

    def from_host(self, values: Any) -> Tensor:
        return self._launch(len(values))

    def _pack(self, shapes: Sequence[LinearShape], num_experts: int, matrices: Any, bias: Tensor | None) -> Any:
        parts = tuple(map(Matrix.of, weights.stacks_for(self._device, shapes, num_experts)))
        return Weight(parts, shapes[0].activation is not None, shapes[0].is_lm_head)

    def _launch(self, num_rows: int, num_bytes: int = 0, call: str = "torch") -> Tensor:
        self._device.launch(*kernels.elementwise(self._device.gpu, num_bytes, call))
        return hollow(num_rows, 1)

    def _logit_bytes(self, num_rows: int) -> int:
        return _LOGIT_TRANSFERS * FLOAT * num_rows * self._vocab_size
