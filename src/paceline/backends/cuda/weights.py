"""Weight matrices on the device, and products with them.

Inputs are rounded to a dtype that tensor cores can multiply with the weights, and products are summed in float32.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from paceline.backends.cuda.device import Device
from paceline.backends.cuda.kernels.elementwise import RmsNorm, gate, rms_norm
from paceline.backends.cuda.kernels.matmul import Groups, matmul
from paceline.backends.protocol import Activation, LinearShape, Routing
from paceline.backends.weight_formats import INT8_CHUNK, dequantize_int8, quantize_int8, storage_dtype


@dataclass(frozen=True)
class Weight:
    """This back end's Linear, and its Experts too."""

    values: Tensor  # [outputs, inputs], or such a matrix for each expert
    scales: Tensor | None  # [..., outputs, chunks] for int8 values; None for floating-point values
    bias: Tensor | None
    activation: Activation | None

    @property
    def input_dtype(self) -> torch.dtype:
        """The dtype that inputs are rounded to. bfloat16 holds every int8 exactly, and has the range of float32."""
        return self.values.dtype if self.scales is None else torch.bfloat16


def weight_bytes(shape: LinearShape) -> int:
    return shape.outputs * (shape.inputs * storage_dtype(shape.format).itemsize + 4 * _num_scales_per_output(shape))


def pack(device: Device, shape: LinearShape, matrices: Sequence[Iterable[Tensor]]) -> tuple[Tensor, Tensor | None]:
    """Uploads matrices block by block. Returns their stacked values, and their scales if they are quantized."""
    values = device.empty(len(matrices), shape.outputs, shape.inputs, dtype=storage_dtype(shape.format))
    scales = (
        device.empty(len(matrices), shape.outputs, _num_scales_per_output(shape)) if shape.format == "int8" else None
    )
    for index, blocks in enumerate(matrices):
        rows = slice(0, 0)
        for block in blocks:
            rows = slice(rows.stop, rows.stop + len(block))
            if scales is None:
                values[index, rows] = block.to(device.torch)
            else:
                values[index, rows], scales[index, rows] = quantize_int8(block.to(device.torch))
    return values, scales


def look_up(table: Weight, token_ids: Tensor) -> Tensor:
    values = table.values.index_select(0, token_ids)
    return values.float() if table.scales is None else dequantize_int8(values, table.scales.index_select(0, token_ids))


def linear(device: Device, x: Tensor, weight: Weight, norm: RmsNorm | None, residual: Tensor | None) -> Tensor:
    """Implements Backend.linear. Only another matrix reads a gated result, so that result stays in `input_dtype`."""
    x = x.to(weight.input_dtype) if norm is None else rms_norm(x, norm, weight.input_dtype)
    if weight.scales is not None:
        y = matmul(x, weight.values, weight.scales)
    elif weight.activation:
        y = device.multiply(x, weight.values, None)
    else:
        y = device.multiply(x, weight.values, residual)
        residual = None  # cuBLAS has added it
    if weight.bias is not None:
        y += weight.bias
    if weight.activation:
        y = gate(y, weight.activation, weight.input_dtype)
    return y if residual is None else residual + y


def mix_experts(x: Tensor, router_logits: Tensor, routing: Routing, gate_up: Weight, down: Weight) -> Tensor:
    """Implements Backend.mix_experts. No shape depends on the routing, so the host never waits for the router."""
    best, chosen = router_logits.topk(routing.active)
    expert_weights = best.softmax(1) if routing.renormalizes else router_logits.softmax(1).gather(1, chosen)
    experts, order = chosen.flatten().sort()
    groups = Groups(order, torch.searchsorted(experts, torch.arange(len(down.values) + 1, device=x.device)))
    assert gate_up.activation is not None
    projected = matmul(x.to(gate_up.input_dtype), gate_up.values, gate_up.scales, groups)
    inner = gate(projected, gate_up.activation, down.input_dtype)
    results = matmul(inner, down.values, down.scales, groups).view(*expert_weights.shape, x.shape[1])
    return torch.bmm(expert_weights[:, None], results).squeeze(1)


def _num_scales_per_output(shape: LinearShape) -> int:
    return -(-shape.inputs // INT8_CHUNK) if shape.format == "int8" else 0
