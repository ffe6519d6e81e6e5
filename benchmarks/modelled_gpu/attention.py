"""Stand-ins for the kernels of attention. The back end's own plan decides which are launched, and on what."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch
from torch import Tensor

from benchmarks.modelled_gpu import constants, kernels
from benchmarks.modelled_gpu.constants import Kernel
from benchmarks.modelled_gpu.kernels import HALF, hollow
from paceline.backends.cuda import cudnn, plan
from paceline.backends.cuda.kernels.attention import Attended
from paceline.backends.cuda.layout import Layout
from paceline.backends.segments import Retrieval

if TYPE_CHECKING:
    from benchmarks.modelled_gpu.device import ModelledDevice

_CHOOSING_LAUNCHES = 9  # of torch, in `best_blocks`


@contextmanager
def modelled_attention(running_device: Callable[[], "ModelledDevice"]) -> Iterator[None]:
    stand_ins = _StandIns(running_device)
    with (
        mock.patch.multiple(
            plan,
            rotate_and_write=stand_ins.rotate_and_write,
            attend=stand_ins.attend,
            score_by_weights=stand_ins.score_by_weights,
            best_blocks=stand_ins.best_blocks,
        ),
        mock.patch.multiple(
            cudnn, gather=stand_ins.gather, _attention=stand_ins.cudnn_attention, merge_into=stand_ins.merge_into
        ),
    ):
        yield


class _StandIns:
    """Queries and their results are [rows, heads, 0], so that slicing and padding them costs nothing."""

    def __init__(self, running_device: Callable[[], "ModelledDevice"]) -> None:
        self._device = running_device
        self._layer_seconds: dict[object, float] = {}
        self._head_dim = 0  # of the KV that was last gathered

    def rotate_and_write(self, qkv: Tensor, num_heads: int, cache: Tensor, *settings: Any) -> Tensor:
        _, _, kv_heads, _, _, head_dim = cache.shape
        self._launch(constants.ROPE, 2 * HALF * len(qkv) * (num_heads + 2 * kv_heads) * head_dim)
        return hollow(len(qkv), num_heads, 0)

    def attend(
        self, queries: Tensor, cache: Tensor, layout: Layout, layer: int, attention: Any, num_items: int, weighs: bool
    ) -> Attended:
        if layout.size.kept_rows:
            raise NotImplementedError("the modelled GPU has no scores by summaries")
        if num_items:
            self._launch_in_layer(layer, kernels.attention_seconds, cache, queries.shape[1], layout, num_items)
            self._device().launch("triton", 0.0)  # merges the splits, whose time is counted above
        return Attended(queries, queries)

    def score_by_weights(self, log_sums: Tensor, layout: Layout, layer: int, kv_heads: int) -> None:
        self._launch_in_layer(layer, kernels.weighing_seconds, log_sums.shape[1], layout)

    def best_blocks(self, retrieval: Retrieval, scores: Tensor) -> Tensor:
        device = self._device()
        for _ in range(_CHOOSING_LAUNCHES):
            device.launch("torch", constants.CHOOSING * device.gpu.kernel_seconds / _CHOOSING_LAUNCHES)
        with device.host:
            return (torch.arange(retrieval.count) + retrieval.blocks.start).repeat(len(scores), 1)

    def gather(self, cache: Tensor, layout: Layout, segment: int, layer: int, slots: range) -> Tensor:
        _, _, kv_heads, _, _, self._head_dim = cache.shape
        kv = hollow(2, len(slots), kv_heads, self._head_dim)
        self._launch(constants.ELEMENTWISE, (cache.itemsize + HALF) * kv.numel())
        return kv

    def cudnn_attention(self, queries: Tensor, kv: Tensor, scale: float, *, is_causal: bool) -> Attended:
        num_rows, heads, _ = queries.shape
        num_flops = (2 if is_causal else 4) * num_rows * heads * kv.shape[1] * self._head_dim
        self._launch(constants.CUDNN, HALF * kv.numel(), num_flops, "torch")
        return Attended(queries, queries)

    def merge_into(self, whole: Attended, part: Attended, to_base2: float, *, is_first: bool) -> None:
        num_rows, heads, _ = whole.values.shape
        self._launch(constants.ELEMENTWISE, (2 if is_first else 3) * HALF * num_rows * heads * self._head_dim)

    def _launch(self, kernel: Kernel, num_bytes: int, num_flops: int = 0, call: str = "triton") -> None:
        device = self._device()
        device.launch(call, kernels.seconds(device.gpu, kernel, num_bytes, num_flops))

    def _launch_in_layer(self, layer: int, seconds: Callable[..., float], *arguments: Any) -> None:
        """The time depends on what the layout holds at each replay. Every layer takes as long as the first."""
        device = self._device()
        compute = partial(seconds, device.gpu, *arguments)

        def duration() -> float:
            if layer == 0:
                self._layer_seconds[seconds] = compute()
            return self._layer_seconds[seconds]

        device.launch("triton", duration)
