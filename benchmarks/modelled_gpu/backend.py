"""The CUDA back end over a modelled device.

Plans, layouts, graphs, and the host's side of the sampler, the seat table and the grower are the real code. A weight is
only its size, and an activation is a few columns with the right number of rows.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from benchmarks.made_up_tokens import MadeUpSamples
from benchmarks.modelled_gpu import kernels
from benchmarks.modelled_gpu.device import ModelledDevice
from benchmarks.modelled_gpu.kernels import FLOAT, Matrix, Weight, activations
from benchmarks.modelled_gpu.offload import ModelledMover, ModelledStore
from benchmarks.modelled_gpu.rounds import ModelledGrower, ModelledTable
from paceline.backends.cuda import backend as cuda
from paceline.backends.cuda import weights
from paceline.backends.cuda.kernels import common
from paceline.backends.cuda.libraries import Libraries
from paceline.backends.growth import DraftProgram
from paceline.backends.handles import Indices
from paceline.backends.sampling import Rankings, SampleBatch
from paceline.backends.shapes import KvShape, LinearShape
from paceline.backends.weight_formats import FLOAT_DTYPES

_LOGIT_TRANSFERS = 3  # A graph's result is copied once, and the sampler reads it.
_KEEP_LARGEST_KERNELS = 16  # an estimate for torch's radix selection, and the comparison after it
_samples_at = functools.cache(MadeUpSamples)  # They depend only on the acceptance, and are slow to draw.


class _TrustedLibraries(Libraries):
    """Every library is taken to pass its trials, which only a real GPU can run."""

    def check(self, stacks: Iterable[weights.Stack]) -> None:
        pass

    def has_cudnn(self, cache: Tensor, num_heads: int) -> bool:
        return True


class ModelledBackend(cuda.CudaBackend):
    _device: ModelledDevice
    drift = 0.0  # as in `MadeUpBackend`

    def __init__(self, device: ModelledDevice, acceptance: float, vocab_size: int) -> None:
        self._device = device
        self.name = f"Triton ({device.name})"
        self.traits = replace(cuda._TRAITS, has_fp8=device.has_fp8)
        self.device = device.torch
        self._vocab_size = vocab_size
        self._libraries = _TrustedLibraries(device, print)
        self._samples = _samples_at(acceptance)

    def new_seat_table(self, *sizes: int) -> ModelledTable:
        return ModelledTable(self._device, self._samples, lambda: self.drift, *sizes)

    def new_grower(self, model: DraftProgram) -> ModelledGrower:
        return ModelledGrower(self._device, self._samples, model, model.program(self))

    def sample(self, logits: Tensor, vocab_size: int, batch: SampleBatch, count: int, spread: float) -> Rankings:
        super().sample(logits, vocab_size, batch, count, spread)
        with self._device.host:
            return self._samples.rankings(batch, vocab_size, count, spread)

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

    def take_columns(self, x: Tensor, columns: range) -> Tensor:
        return self._launch(len(x), 2 * FLOAT * len(x) * len(columns))

    def scale(self, x: Tensor, factor: float, residual: Tensor | None = None) -> Tensor:
        """Only a block head's transition calls this, to add logits. Taking those from the block is counted here too."""
        return self._launch(len(x), 5 * FLOAT * len(x) * self._vocab_size)

    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        return self._launch(len(x))

    def keep_largest(self, x: Tensor, count: int) -> Tensor:
        for _ in range(_KEEP_LARGEST_KERNELS):
            self._launch(len(x), FLOAT * len(x) * self._vocab_size)
        return x

    def convolve(self, x: Tensor, *arguments: Any) -> Tensor:
        self._launch(len(x), call="triton")  # Its reader rounds it.
        return self._launch(len(x), call="triton")

    def linear(self, x: Tensor, weight: Any, norm: Any = None, residual: Tensor | None = None) -> Tensor:
        if num_rows := len(x):
            gpu = self._device.gpu
            for launch in kernels.linear(gpu, weight, num_rows, has_norm=norm is not None):
                self._device.launch(*launch)
            if weight.is_lm_head:
                self._device.occupy(kernels.elementwise(gpu, self._logit_bytes(num_rows)).seconds)
        return activations(num_rows)

    def mix_experts(self, *arguments: Any) -> Tensor:
        raise NotImplementedError("the modelled GPU has no mixtures of experts")

    def from_host(self, values: Any) -> Tensor:
        return self._launch(len(values))

    def _pack(self, shapes: Sequence[LinearShape], num_experts: int, matrices: Any, bias: Tensor | None) -> Any:
        parts = tuple(map(Matrix.of, weights.stacks_for(self._device, shapes, num_experts)))
        return Weight(parts, shapes[0].activation is not None, shapes[0].is_lm_head)

    def _launch(self, num_rows: int, num_bytes: int = 0, call: str = "torch") -> Tensor:
        self._device.launch(*kernels.elementwise(self._device.gpu, num_bytes, call))
        return activations(num_rows)

    def _logit_bytes(self, num_rows: int) -> int:
        return _LOGIT_TRANSFERS * FLOAT * num_rows * self._vocab_size
