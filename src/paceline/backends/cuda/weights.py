"""Weight matrices on the device, and products with them.

Inputs are rounded to a dtype that tensor cores can multiply with the weights, and products are summed in float32.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from paceline.backends.coded_formats import CODED_FORMATS, Decoded, unpack_bits
from paceline.backends.cuda.device import Device
from paceline.backends.cuda.kernels import fp8
from paceline.backends.cuda.kernels.elementwise import RmsNorm, gate, rms_norm
from paceline.backends.cuda.kernels.matmul import Groups, Matrix, matmul
from paceline.backends.protocol import Activation, LinearShape, Routing
from paceline.backends.weight_formats import (
    FLOAT_DTYPES,
    decode_or_quantize,
    dequantize_int8,
    quantize_int8,
    split_halves,
    storage_dtype,
)


class Part(NamedTuple):
    """A whole matrix, or one half of a gated matrix whose halves are stored differently."""

    matrix: Matrix
    columns: Tensor | None  # LinearShape.columns, plus one: index 0 stands for a column of zeros before the inputs

    @property
    def input_dtype(self) -> torch.dtype:
        """The dtype that inputs are rounded to. bfloat16 holds every int8 exactly, and has the range of float32."""
        return FLOAT_DTYPES.get(self.matrix.format, torch.bfloat16)


@dataclass(frozen=True)
class Weight:
    """This back end's Linear, and its Experts too."""

    parts: list[Part]
    num_inputs: int
    bias: Tensor | None
    activation: Activation | None

    @property
    def input_dtype(self) -> torch.dtype:
        return self.parts[0].input_dtype


def weight_bytes(shape: LinearShape) -> int:
    return sum(
        part.outputs * tensor.nbytes
        for part, _ in split_halves(shape)
        for tensor in _one_row(part.format, part.stored_inputs).values()
    )


def pack(device: Device, shape: LinearShape, matrices: Sequence[Iterable[Tensor]]) -> list[Part]:
    """Uploads matrices block by block, and stacks them."""
    parts = [_allocate(device, part, len(matrices)) for part, _ in split_halves(shape)]
    for index, blocks in enumerate(matrices):
        for (matrix, _), (_, part_blocks) in zip(parts, split_halves(shape, blocks), strict=True):
            first_row = index * matrix.outputs
            for block in part_blocks:
                for name, tensor in _encode(matrix.format, block.to(device.torch)).items():
                    getattr(matrix, name)[first_row : first_row + len(block)] = tensor
                first_row += len(block)
    return parts


def look_up(table: Weight, token_ids: Tensor) -> Tensor:
    matrix = table.parts[0].matrix
    rows = {
        name: field.index_select(0, token_ids) for name, field in matrix._asdict().items() if torch.is_tensor(field)
    }
    if matrix.format in FLOAT_DTYPES:
        return rows["values"].float()
    if matrix.format == "int8":
        return dequantize_int8(rows["values"], rows["scales"])
    if matrix.format == "fp8":
        return rows["values"].view(fp8.FP8).float() * rows["scales"]
    coded = CODED_FORMATS[matrix.format]
    codes = unpack_bits(rows["values"], 8 if coded.bits == 8 else 4)
    if "high_bits" in rows:
        codes = codes | unpack_bits(rows["high_bits"], coded.bits - 4) << 4
    decoded = Decoded(codes, rows["scales"], rows.get("mins"), rows.get("factors"))
    return coded.dequantize(decoded)[:, : table.num_inputs].contiguous()


def linear(device: Device, x: Tensor, weight: Weight, norm: RmsNorm | None, residual: Tensor | None) -> Tensor:
    """Implements Backend.linear. Only another matrix reads a gated result, so that result stays in `input_dtype`."""
    x = x.to(weight.input_dtype) if norm is None else rms_norm(x, norm, weight.input_dtype)
    matrix, columns = weight.parts[0]
    if matrix.format not in FLOAT_DTYPES or columns is not None or len(weight.parts) > 1:
        y = _multiply(device, x, weight)
    elif weight.activation:
        y = device.multiply(x, matrix.values, None)
    else:
        y = device.multiply(x, matrix.values, residual)
        residual = None  # cuBLAS has added it
    if weight.bias is not None:
        y += weight.bias
    if weight.activation:
        y = gate(y, weight.activation, weight.input_dtype)
    return y if residual is None else residual + y


def mix_experts(
    device: Device,
    x: Tensor,
    router_logits: Tensor,
    routing: Routing,
    gate_up: Weight,
    down: Weight,
    expert_scales: Tensor | None,
) -> Tensor:
    """Implements Backend.mix_experts. No shape depends on the routing, so the host never waits for the router."""
    best, chosen = router_logits.topk(routing.active)
    expert_weights = best.softmax(1) if routing.renormalizes else router_logits.softmax(1).gather(1, chosen)
    if expert_scales is not None:
        expert_weights *= expert_scales[0, chosen]
    experts, order = chosen.flatten().sort()
    groups = Groups(order, torch.searchsorted(experts, torch.arange(router_logits.shape[1] + 1, device=x.device)))
    assert gate_up.activation is not None
    inner = gate(_multiply(device, x, gate_up, groups), gate_up.activation, down.input_dtype)
    results = _multiply(device, inner, down, groups).view(*expert_weights.shape, x.shape[1])
    return torch.bmm(expert_weights[:, None], results).squeeze(1)


def _multiply(device: Device, x: Tensor, weight: Weight, groups: Groups | None = None) -> Tensor:
    results = []
    for part in weight.parts:
        inputs = x.to(part.input_dtype)
        if part.columns is not None:
            inputs = functional.pad(inputs, (1, 0)).index_select(1, part.columns)
        results.append(matmul(inputs, part.matrix, device.multiprocessors, groups))
    return results[0] if len(results) == 1 else torch.cat(results, 1)


def _allocate(device: Device, shape: LinearShape, num_matrices: int) -> Part:
    tensors = {
        name: device.empty(num_matrices * shape.outputs, *row.shape[1:], dtype=row.dtype)
        for name, row in _one_row(shape.format, shape.stored_inputs).items()
    }
    columns = None if shape.columns is None else device.upload(shape.columns + 1)
    return Part(Matrix(shape.format, shape.outputs, **tensors), columns)


@cache
def _one_row(weight_format: str, num_inputs: int) -> dict[str, Tensor]:
    """A row of zeros, which shows the shape and dtype of each tensor of a matrix."""
    if coded := CODED_FORMATS.get(weight_format):
        return _encode(weight_format, torch.zeros(1, coded.row_bytes(num_inputs), dtype=torch.uint8))
    return _encode(weight_format, torch.zeros(1, num_inputs))


def _encode(weight_format: str, rows: Tensor) -> dict[str, Tensor]:
    """Returns these rows of each tensor of a `Matrix`, by the name of its field."""
    if quantize := {"int8": quantize_int8, "fp8": fp8.quantize_weights}.get(weight_format):
        return dict(zip(("values", "scales"), quantize(rows), strict=True))
    if weight_format not in CODED_FORMATS:
        return {"values": rows.to(storage_dtype(weight_format))}
    bits = CODED_FORMATS[weight_format].bits
    tensors = decode_or_quantize(weight_format, rows)._asdict()
    codes = tensors.pop("codes")
    tensors["values"] = codes if bits == 8 else _pack_bits(codes & 15, 4)
    tensors["high_bits"] = _pack_bits(codes >> 4, bits - 4) if bits in (5, 6) else None
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def _pack_bits(values: Tensor, bits: int) -> Tensor:
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=values.device)
    return (torch.unflatten(values, 1, (-1, len(shifts))) << shifts).sum(2, dtype=torch.uint8)
