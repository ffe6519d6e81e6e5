"""Weight matrices on the device: which kernels multiply each one, and how it is stored for them."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline.backends.coded_formats import BLOCK_FORMATS
from paceline.backends.cuda import humming
from paceline.backends.cuda.device import Device
from paceline.backends.cuda.kernels.common import FP8, MAX_FP8, MIN_SCALE
from paceline.backends.cuda.kernels.matmul import Matrix
from paceline.backends.shapes import Activation, LinearShape
from paceline.backends.weight_formats import FLOAT_DTYPES, decode_or_quantize, quantize_int8, storage_dtype

_LAUNCH_BYTES = 12 * 2**20  # A GPU reads about this much in the time that one more small product would take.
_DECODED_ELEMENTS = 2**24

Blocks = Iterable[Tensor]  # consecutive rows, as `ModelOps.new_linear` takes them


class Part(NamedTuple):
    """Some outputs of a weight, which one product computes."""

    matrix: Matrix | humming.HummingMatrix
    columns: Tensor | None  # LinearShape.columns, plus one: index 0 stands for a column of zeros before the inputs
    takes_cublas: bool  # for its large products, in fp8

    @property
    def input_dtype(self) -> torch.dtype:
        """The dtype that inputs are rounded to. bfloat16 holds every int8 exactly, and has the range of float32."""
        if isinstance(self.matrix, humming.HummingMatrix):
            return self.matrix.packing.dtype
        return FP8 if self.matrix.format == "fp8" else FLOAT_DTYPES.get(self.matrix.format, torch.bfloat16)


@dataclass(frozen=True)
class Weight:
    """This back end's Linear, and its Experts too."""

    parts: Sequence[Part]
    table: Matrix | None  # what `embed` reads, since only Humming's own kernels know its layout
    num_inputs: int
    num_experts: int  # zero for a dense matrix
    bias: Tensor | None  # with a row for each expert, if there are any
    activation: Activation | None
    is_lm_head: bool


class Stack(NamedTuple):
    """Matrices that read the same input, and that one product computes. Only Humming takes several."""

    shapes: Sequence[LinearShape]
    num_experts: int
    packing: humming.Packing | None  # None for our own layout
    takes_cublas: bool = False

    @property
    def num_bytes(self) -> int:
        """Of one expert."""
        own_bytes = sum(map(_own_bytes, self.shapes))
        return own_bytes if self.packing is None else self.packing.num_bytes + own_bytes * self.shapes[0].is_embedding


def stacks_for(device: Device, shapes: Sequence[LinearShape], num_experts: int = 0) -> list[Stack]:
    """Divides matrices that read the same input among products, on the assumption that Humming passes its checks.

    Neighbours in different formats, such as the K and V of a Q4_K_M file, share a product in the wider format, if
    reading that takes less time than a second launch would.
    """
    stacks: list[Stack] = []
    for shape in chain.from_iterable(map(_halves, shapes)):
        if shape.format == "fp8_rows" and not device.has_fp8:
            shape = replace(shape, format="fp8_g128")
        takes_humming = device.has_humming and shape.is_multiplied and shape.format != "fp8_rows"
        alone = Stack([shape], num_experts, humming.packing_for([shape], num_experts) if takes_humming else None)
        if stacks and stacks[-1].packing and alone.packing and _have_same_columns(stacks[-1].shapes[0], shape):
            both = [*stacks[-1].shapes, shape]
            joined = Stack(both, num_experts, humming.packing_for(both, num_experts))
            extra_bytes = joined.num_bytes - stacks[-1].num_bytes - alone.num_bytes
            if joined.packing and extra_bytes * max(num_experts, 1) <= _LAUNCH_BYTES:
                stacks[-1] = joined
                continue
        stacks.append(alone)
    return stacks


def pack(
    device: Device, shape: LinearShape, stacks: Sequence[Stack], matrices: Sequence[Blocks], bias: Tensor | None
) -> Weight:
    """Uploads each expert's rows block by block. They run through all the stacks, and no block lies in two matrices."""
    parts, table = [], None
    unread = [iter(blocks) for blocks in matrices]
    for shapes, _, packing, takes_cublas in stacks:
        blocks = _uploaded(
            device,
            shape.inputs,
            ((one.format, block) for rows in unread for one in shapes for block in _take(rows, one.outputs)),
        )
        matrix: Matrix | humming.HummingMatrix
        if packing is None or shape.is_embedding:
            table = matrix = _new_matrix(device, shapes[0], len(matrices))
            blocks = _filling(table, shapes[0].stored_inputs, blocks)
        if packing is None:
            deque(blocks, maxlen=0)
        else:
            matrix = humming.HummingMatrix(device, packing, blocks)
        columns = shapes[0].columns
        parts.append(Part(matrix, None if columns is None else device.upload(columns + 1), takes_cublas))
    bias = None if bias is None else bias.to(device.torch, torch.float32).contiguous()
    return Weight(parts, table, shape.inputs, stacks[0].num_experts, bias, shape.activation, shape.is_lm_head)


def _new_matrix(device: Device, shape: LinearShape, num_matrices: int) -> Matrix:
    tensors = {
        name: device.empty(num_matrices * shape.outputs, *row.shape[1:], dtype=row.dtype)
        for name, row in _one_row(shape.format, shape.stored_inputs).items()
    }
    return Matrix("fp8" if shape.format == "fp8_rows" else shape.format, shape.outputs, **tensors)


def _uploaded(device: Device, num_inputs: int, blocks: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Joins small blocks on the device, since each one takes dozens of launches to decode."""
    for (weight_format, _), run in groupby(blocks, lambda block: (block[0], block[1].dtype)):
        waiting: list[Tensor] = []
        for _, block in run:
            waiting.append(block.to(device.torch))
            if sum(map(len, waiting)) * num_inputs >= _DECODED_ELEMENTS:
                yield weight_format, torch.cat(waiting)
                waiting = []
        if waiting:
            yield weight_format, torch.cat(waiting)


def _filling(matrix: Matrix, num_inputs: int, blocks: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Passes the blocks on, after storing each in the matrix."""
    first_row = 0
    for weight_format, block in blocks:
        for name, tensor in _encode(weight_format, num_inputs, block).items():
            getattr(matrix, name)[first_row : first_row + len(block)] = tensor
        first_row += len(block)
        yield weight_format, block


def _take(blocks: Iterator[Tensor], num_rows: int) -> Iterator[Tensor]:
    while num_rows > 0 and (block := next(blocks, None)) is not None:
        num_rows -= len(block)
        yield block


def _halves(shape: LinearShape) -> list[LinearShape]:
    return [replace(shape, outputs=shape.outputs // 2, up=None), shape.up] if shape.up else [shape]


def _have_same_columns(first: LinearShape, second: LinearShape) -> bool:
    if first.columns is None or second.columns is None:
        return first.columns is second.columns
    return np.array_equal(first.columns, second.columns)


def _own_bytes(shape: LinearShape) -> int:
    return shape.outputs * sum(tensor.nbytes for tensor in _one_row(shape.format, shape.stored_inputs).values())


@cache
def _one_row(weight_format: str, num_inputs: int) -> dict[str, Tensor]:
    """A row of zeros, which shows the shape and dtype of each tensor of a matrix."""
    if coded := BLOCK_FORMATS.get(weight_format):
        return _encode(weight_format, num_inputs, torch.zeros(1, coded.row_bytes(num_inputs), dtype=torch.uint8))
    return _encode(weight_format, num_inputs, torch.zeros(1, num_inputs))


def _encode(weight_format: str, num_inputs: int, rows: Tensor) -> dict[str, Tensor]:
    """Returns these rows of each tensor of a `Matrix`, by the name of its field."""
    if quantize := {"int8": quantize_int8, "fp8": _quantize_fp8}.get(weight_format):
        return dict(zip(("values", "scales"), quantize(rows), strict=True))
    if weight_format not in BLOCK_FORMATS:
        return {"values": rows.to(storage_dtype(weight_format))}
    decoded = decode_or_quantize(weight_format, rows)
    if weight_format == "fp8_rows":
        return {"values": decoded.codes[:, :num_inputs], "scales": decoded.scales[:, :1]}
    bits, tensors = BLOCK_FORMATS[weight_format].bits, decoded._asdict()
    codes = tensors.pop("codes")
    low_bits = 1 << bits.bit_length() - 1  # the most that divide a byte
    tensors["values"] = codes if bits == 8 else _pack_bits(codes & 2**low_bits - 1, low_bits)
    tensors["high_bits"] = _pack_bits(codes >> low_bits, bits - low_bits) if bits > low_bits else None
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def _quantize_fp8(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Returns E4M3 values and a scale for each row. The values are bytes, since torch can do little with float8."""
    scales = (rows.float().abs().amax(1, keepdim=True) / MAX_FP8.value).clamp(min=MIN_SCALE.value)
    return (rows / scales).clamp(-MAX_FP8.value, MAX_FP8.value).to(FP8).view(torch.uint8), scales


def _pack_bits(values: Tensor, bits: int) -> Tensor:
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=values.device)
    return (torch.unflatten(values, 1, (-1, len(shifts))) << shifts).sum(2, dtype=torch.uint8)
