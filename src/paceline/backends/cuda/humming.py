"""The adapter for Humming, the vLLM project's kernels for products with quantized weights.

Humming multiplies 16-bit rows by scale * (code - zero). The scales, the zeros and the result have the rows' dtype.
It also takes MXFP4, whose codes are floats and whose scales are exponents.
It is imported where it is used, since a machine may lack it.
"""

import json
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import pairwise
from math import gcd
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from paceline.backends.coded_formats import BLOCK_FORMATS, ODD_LEVELS, CodedFormat, Decoded
from paceline.backends.cuda.device import Device
from paceline.backends.cuda.kernels.routing import Groups
from paceline.backends.shapes import LinearShape
from paceline.backends.weight_formats import INT8_CHUNK, decode_or_quantize, quantize_int8

# Each bucket of row counts has one kernel, which is tuned for its upper end. The last has no end.
# Left to itself, Humming compiles hundreds of kernels for one model.
_ROW_BUCKETS = (16, 32, 64, 128, 256, 384, 768, 2048)
_TUNED_ROWS = {768: 384}  # Humming's own tile for 768 rows wastes much of its work on fewer.
_ROWS_PER_EXPERT_BUCKETS = (0.25, 4, 32, 128)
_PADDED_OUTPUTS, _PADDED_INPUTS = 256, 128
_MAX_TMA_COLUMNS = 256
_PACKED_CODES = 32  # Codes are packed in runs of this many.
_MIN_BITS = 4  # Humming's kernels for narrower codes have not been tried on a GPU.
_MAX_BITS_WITH_ZEROS = 6  # bfloat16 cannot hold the difference of a wider code and its zero
_MAX_ZERO = 2**12  # A group whose zero would be larger has no more than one value in 16 bits.
_INT8 = CodedFormat(
    bits=8, block_inputs=INT8_CHUNK, block_bytes=0, split_block=NotImplemented, group_size=INT8_CHUNK, zero=128
)
# Without Stream-K, Humming's own tiles would leave multiprocessors idle. These were the fastest on an H100.
# They are listed by bucket, and by whether the matrix has fewer tiles of 64 outputs than the GPU has multiprocessors.
_TILE_FIELDS = "mma_type", "block_shape", "warp_shape", "num_stages", "num_ctas_per_sm"
_HOPPER_TILES = {
    (16, True): ("mma", (16, 64, 256), (16, 32, 64), 4, 1),
    (32, True): ("mma", (32, 64, 256), (32, 32, 64), 4, 1),
    (64, True): ("mma", (64, 64, 256), (64, 32, 64), 4, 1),
    (128, True): ("wgmma", (64, 128, 128), (64, 32, 64), 5, 1),
    (32, False): ("wgmma", (32, 128, 64), (32, 32, 64), 5, 2),
}


_CodeType = Literal["integer", "fp8", "mxfp4"]


class Packing(NamedTuple):
    """A matrix as Humming holds it. Matrices with the same packing share their kernels."""

    outputs: int  # of one expert
    inputs: int
    num_experts: int  # zero for a dense matrix
    bits: int
    code_type: _CodeType
    group_size: int
    has_zeros: bool  # without them, the middle code stands for zero
    dtype: torch.dtype

    @property
    def num_bytes(self) -> int:
        """Of one expert."""
        num_groups = _padded(self.outputs, _PADDED_OUTPUTS) * -(
            -_padded(self.inputs, _PADDED_INPUTS) // self.group_size
        )
        group_bytes = 1 if self.code_type == "mxfp4" else 2 * (1 + self.has_zeros)
        return _padded(self.outputs, 64) * self.inputs * self.bits // 8 + group_bytes * num_groups

    @property
    def weight_config(self) -> dict[str, Any]:
        if self.code_type == "mxfp4":
            return {"quant_method": "mxfp4"}
        return {
            "dtype": "float8e4m3" if self.code_type == "fp8" else f"uint{self.bits}",
            "group_size": self.group_size,
            "has_zero_point": self.has_zeros,
            "is_fp_zero_point": self.has_zeros,
        }

    @property
    def buckets(self) -> Sequence[int]:
        """For experts, the rows are the entries of `Groups`."""
        if not self.num_experts:
            return _ROW_BUCKETS
        return [max(1, round(rows * self.num_experts)) for rows in _ROWS_PER_EXPERT_BUCKETS]


def packing_for(parts: Sequence[LinearShape], num_experts: int) -> Packing | None:
    """Returns the narrowest packing that holds these matrices' codes one below another, if there is one."""
    formats = [coded for part in parts if (coded := _coded_format(part.format))]
    inputs, code_type = parts[0].stored_inputs, _code_type(parts[0])
    if code_type is None or any(_code_type(part) != code_type for part in parts) or inputs % _PACKED_CODES:
        return None
    bits = max(_MIN_BITS, *(coded.bits for coded in formats))
    has_zeros = any(coded.has_mins or coded.table == ODD_LEVELS for coded in formats)
    if has_zeros and bits > _MAX_BITS_WITH_ZEROS:
        return None
    return Packing(
        outputs=sum(part.outputs for part in parts),
        inputs=inputs,
        num_experts=num_experts,
        bits=bits,
        code_type=code_type,
        group_size=gcd(inputs, *(coded.group_size for coded in formats)),
        has_zeros=has_zeros,
        # In bfloat16, logits near 20 would be an eighth apart. They and their normed inputs are safe in float16.
        dtype=torch.float16 if parts[0].is_lm_head else torch.bfloat16,
    )


class HummingMatrix:
    """One matrix, or one for each expert."""

    def __init__(self, device: Device, packing: Packing, blocks: Iterable[tuple[str, Tensor]]) -> None:
        """`blocks` has consecutive rows as `ModelOps.new_linear` takes them, on the device, each with its format."""
        from humming.layer import HummingLayer
        from humming.tune import get_heuristics_config

        self.packing = packing
        with device.torch:
            self._layer = HummingLayer(
                shape_n=packing.outputs,
                shape_k=packing.inputs,
                weight_config=packing.weight_config,
                num_experts=packing.num_experts or None,
                pad_n_to_multiple=_PADDED_OUTPUTS,
                pad_k_to_multiple=_PADDED_INPUTS,
                torch_dtype=packing.dtype,
            )
        first_row = 0
        for weight_format, rows in blocks:
            for name, values in _tensors(packing, weight_format, rows).items():
                getattr(self._layer, name).flatten(0, -2)[first_row : first_row + len(rows)] = values
            first_row += len(rows)
        self._layer.transform()

        shape, gemm_type = self._layer.humming_config, "indexed" if packing.num_experts else "dense"
        self._configs = []
        for low, high in pairwise((0, *packing.buckets)):
            tuned_rows = high if packing.num_experts else _TUNED_ROWS.get(high, high)
            config = get_heuristics_config(shape, shape_m=tuned_rows, gemm_type=gemm_type)
            if config["block_shape"][1] > _MAX_TMA_COLUMNS:  # Humming would fail to launch, for a matrix with zeros.
                config = config | {"use_tma_bzp": False}
            self._configs.append(_repeatable(config, shape, range(low + 1, high + 1), device))
        bounds = 0, *packing.buckets[:-1], 2**30
        self._settings = {
            "tuning_config": json.dumps(list(zip(bounds, bounds[1:], self._configs, strict=False))),
            "compute_config": json.dumps({"gemm_type": gemm_type}),
        }

    def compile(self) -> None:
        """Compiles the kernels of all buckets, which the first product would otherwise do. Any thread may call it."""
        from humming.kernel.humming import HummingKernel

        HummingKernel.prepare_kernels(self._layer.humming_config.to_str(), **self._settings)

    def block_rows_for(self, num_entries: int) -> int:
        """Returns the size of the blocks that `multiply` needs of its groups."""
        return int(self._configs[bisect_left(self.packing.buckets[:-1], num_entries)]["block_shape"][0])

    def multiply(self, x: Tensor, groups: Groups | None = None) -> Tensor:
        """Does what `matmul` does."""
        if not len(x):
            return x.new_empty((0, self.packing.outputs))
        routing = groups and {
            "sorted_ids": groups.sorted_ids,
            "expert_ids": groups.expert_ids,
            "num_tokens_padded": groups.num_padded,
            "top_k": groups.num_entries // len(x),
        }
        result: Tensor = self._layer(x, **self._settings, **routing or {})
        return result


def _coded_format(weight_format: str) -> CodedFormat | None:
    return _INT8 if weight_format == "int8" else BLOCK_FORMATS.get(weight_format)


def _code_type(shape: LinearShape) -> _CodeType | None:
    """Returns None if Humming cannot hold the matrix's levels."""
    if shape.format == "mxfp4":
        return None if shape.is_lm_head else "mxfp4"  # Logits take float16, which lacks the range of its scales.
    if not (coded := _coded_format(shape.format)) or coded.table not in ((), ODD_LEVELS):
        return None
    return "fp8" if coded.is_fp8 else "integer"


def _tensors(packing: Packing, weight_format: str, rows: Tensor) -> dict[str, Tensor]:
    """Returns these rows of each of a layer's tensors. A code in more bits, or a group cut up, changes no weight."""
    from humming import ops

    coded = _coded_format(weight_format)
    assert coded
    if coded is _INT8:
        values, scales = quantize_int8(rows)
        decoded = Decoded(values.view(torch.uint8) ^ 128, scales)
    else:
        decoded = decode_or_quantize(weight_format, rows)

    def regrouped(by_group: Tensor) -> Tensor:
        repeated = by_group.repeat_interleave(coded.group_size // packing.group_size, 1)
        return repeated[:, : packing.inputs // packing.group_size]

    codes, tensors = decoded.codes[:, : packing.inputs], {}
    if packing.code_type == "mxfp4":
        return {"weight": codes[:, ::2] | codes[:, 1::2] << 4, "weight_scale": rows[:, :: coded.block_bytes]}
    scales, offsets = coded.scales_and_offsets(decoded)
    scales = regrouped(scales)
    if offsets is not None:
        offsets = regrouped(offsets)
        # Every weight of a flat group is -offset. It gets codes of zero, and a zero of one.
        is_flat = scales.abs() * _MAX_ZERO <= offsets.abs()
        codes = codes.masked_fill(is_flat.repeat_interleave(packing.group_size, 1), 0)
        scales = torch.where(is_flat, offsets, scales)
        tensors["zero_point"] = torch.where(scales == 0, 0, offsets / scales)
    elif coded.table == ODD_LEVELS:  # which are 2 * (code - 7.5)
        scales, tensors["zero_point"] = 2 * scales, torch.full_like(scales, 7.5)
    elif packing.has_zeros:
        tensors["zero_point"] = torch.full_like(scales, coded.zero)
    elif packing.code_type == "integer":
        codes = codes + (2 ** (packing.bits - 1) - coded.zero)
    return tensors | {"weight": ops.pack_weight(codes.contiguous(), packing.bits), "weight_scale": scales}


def _repeatable(config: dict[str, Any], shape: Any, bucket: range, device: Device) -> dict[str, Any]:
    """Changes Humming's choice of tiles so that a product gives the same bits each time.

    Humming cuts a tile's inputs into parts (Stream-K), and adds them atomically. The sum of two has no order.
    """
    config = config | {"use_stream_k": False}
    if shape.num_experts:
        return config
    rows, is_narrow = bucket[-1], shape.shape_n // 64 <= device.multiprocessors
    if device.is_hopper and shape.shape_k % 512 == 0 and (tiles := _HOPPER_TILES.get((rows, is_narrow))):
        config |= dict(zip(_TILE_FIELDS, tiles, strict=True)) | {"use_warp_spec": False, "use_tma": False}
        config |= {"num_sms": device.multiprocessors}
    # A few rows read each weight once, so the cache is better spent on everything else.
    config |= {"evict_weights_first": rows <= config["block_shape"][0] <= 64}
    tile_rows, tile_outputs, tile_inputs = config["block_shape"]
    num_tiles = -(-rows // tile_rows) * shape.shape_n // tile_outputs
    # With fewer tiles than planned, the programs would cut each into more than two parts.
    has_fixed_tiles = -(-bucket[0] // tile_rows) == -(-rows // tile_rows)
    if has_fixed_tiles and 2 * num_tiles <= device.multiprocessors and shape.shape_k % (8 * tile_inputs) == 0:
        config |= {"use_stream_k": True, "num_sms": 2 * num_tiles, "num_ctas_per_sm": 1}
    return config


def _padded(size: int, multiple: int) -> int:
    return size + -size % multiple
