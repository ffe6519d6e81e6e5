"""Matrices on the device, and products with them. Rows are rounded to a matrix's type, and summed in float32."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from paceline.backends import int8
from paceline.backends.cuda.device import Device
from paceline.backends.cuda.kernels.elementwise import RmsNorm, gate, rms_norm
from paceline.backends.cuda.kernels.matmul import Groups, matmul
from paceline.backends.protocol import Activation, LinearShape, Routing

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16, "int8": torch.int8}


@dataclass(frozen=True)
class Weight:
    values: Tensor  # [outputs, inputs], or such a matrix for each expert
    scales: Tensor | None  # of int8 values
    bias: Tensor | None
    activation: Activation | None

    @property
    def row_type(self) -> torch.dtype:
        """bfloat16 holds every int8 exactly, and any activation's range."""
        return self.values.dtype if self.scales is None else torch.bfloat16


def weight_bytes(shape: LinearShape) -> int:
    return shape.outputs * (shape.inputs * DTYPES[shape.format].itemsize + 4 * _chunks(shape))


def pack(device: Device, shape: LinearShape, matrices: Sequence[Iterable[Tensor]]) -> tuple[Tensor, Tensor | None]:
    values = device.empty(len(matrices), shape.outputs, shape.inputs, dtype=DTYPES[shape.format])
    scales = device.empty(len(matrices), shape.outputs, _chunks(shape)) if shape.format == "int8" else None
    for index, blocks in enumerate(matrices):
        rows = slice(0, 0)
        for block in blocks:
            rows = slice(rows.stop, rows.stop + len(block))
            if scales is None:
                values[index, rows] = block.to(device.torch)
            else:
                values[index, rows], scales[index, rows] = int8.quantize(block.to(device.torch))
    return values, scales


def look_up(table: Weight, token_ids: Tensor) -> Tensor:
    found = table.values.index_select(0, token_ids)
    return found.float() if table.scales is None else int8.restore(found, table.scales.index_select(0, token_ids))


def linear(device: Device, x: Tensor, weight: Weight, norm: RmsNorm | None, residual: Tensor | None) -> Tensor:
    """A gated result is of use only to the next matrix, so it is left in that one's type."""
    x = x.to(weight.row_type) if norm is None else rms_norm(x, norm, weight.row_type)
    if weight.scales is not None:
        y = matmul(x, weight.values, weight.scales)
    elif weight.activation:
        y = device.multiply(x, weight.values, None)
    else:
        y, residual = device.multiply(x, weight.values, residual), None
    if weight.bias is not None:
        y += weight.bias
    if weight.activation:
        y = gate(y, weight.activation, weight.row_type)
    return y if residual is None else residual + y


def mix_experts(x: Tensor, router_logits: Tensor, routing: Routing, gate_up: Weight, down: Weight) -> Tensor:
    """No shape depends on where the rows go, so the host need not wait to learn it."""
    best, chosen = router_logits.topk(routing.active)
    shares = best.softmax(1) if routing.renormalizes else router_logits.softmax(1).gather(1, chosen)
    experts, order = chosen.flatten().sort()
    groups = Groups(order, torch.searchsorted(experts, torch.arange(len(down.values) + 1, device=x.device)))
    assert gate_up.activation is not None
    projected = matmul(x.to(gate_up.row_type), gate_up.values, gate_up.scales, groups)
    inner = gate(projected, gate_up.activation, down.row_type)
    results = matmul(inner, down.values, down.scales, groups).view(*shares.shape, x.shape[1])
    return torch.bmm(shares[:, None], results).squeeze(1)


def _chunks(shape: LinearShape) -> int:
    return -(-shape.inputs // int8.CHUNK) if shape.format == "int8" else 0
