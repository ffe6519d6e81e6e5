"""Reads a GGUF file's tensors under the names, and in the row order, of the checkpoint that it was converted from."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray

from paceline.backends.coded_formats import CODED_FORMATS
from paceline.backends.weight_formats import FLOAT_DTYPES
from paceline.errors import ModelError
from paceline.loader.gguf.header import GgufTensor
from paceline.loader.gguf.source import GgufSource
from paceline.loader.weights import FALLBACK_FORMAT, Quantized, StoredWeights
from paceline.models.registry import find_gguf_family
from paceline.models.spec import ModelSpec, MoeSpec

FLOAT_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
ROPE_FACTORS = "rope_freqs.weight"  # part of the config, and not a weight


@dataclass(frozen=True, kw_only=True)
class _View:
    """One tensor of the original checkpoint, as consecutive rows of a tensor in the file.

    It is less than all of them where GGUF stacks matrices, as it does a layer's experts. For a vector, read "values"
    for "rows".
    """

    tensor: GgufTensor
    shape: list[int]
    first_row: int = 0
    # For queries and keys whose rope pairs are adjacent rows in the file, and half a head apart in the original.
    interleaved_head_dim: int | None = None

    def stored_rows(self, rows: range) -> NDArray[np.int64]:
        """Where these rows are in the file's tensor."""
        indices = np.arange(rows.start, rows.stop, dtype=np.int64)
        if head_dim := self.interleaved_head_dim:
            half, pair = np.divmod(indices % head_dim, head_dim // 2)
            indices += 2 * pair + half - indices % head_dim
        return self.first_row + indices


class GgufWeights(StoredWeights):
    """A `TensorReader` over a GGUF model. Files are read and not mapped, so what was read does not stay in memory."""

    block_elements = 2**21  # dequantizing a block takes several times its size

    def __init__(self, source: GgufSource, spec: ModelSpec, needed: Mapping[str, list[int]]) -> None:
        """Raises ModelError unless the file has just the tensors that are `needed`, by their original names."""
        super().__init__(source.name)
        self._tensors = source.tensors
        _, mapping = find_gguf_family(source.name, source.get("general.architecture", str))
        self._views = dict(self._find_views(spec, needed, interleaves_rope=mapping.interleaves_rope))
        self.shapes = {name: view.shape for name, view in self._views.items()}
        used = {view.tensor.name for view in self._views.values()}
        for name, tensor in source.tensors.items():
            if name not in used and name != ROPE_FACTORS:
                raise ModelError(
                    f"{source.name} has the tensor {name}, which Paceline does not implement for this model; "
                    "give another file"
                )
            if not _can_dequantize(tensor.ggml_type):
                raise ModelError(
                    f"{name} of {source.name} has the type {tensor.ggml_type}, which Paceline cannot read; "
                    "give another quantization of the model, such as Q4_K_M"
                )
        for name, view in self._views.items():
            if len(view.shape) == 2 and (kind := view.tensor.ggml_type) not in FLOAT_TYPES:
                self.quantized[name] = Quantized(
                    kind, kind.lower() if kind.lower() in CODED_FORMATS else FALLBACK_FORMAT
                )

    def float_formats(self) -> dict[str, str]:
        """The format in the file of each matrix that is not quantized."""
        types = {name: view.tensor.ggml_type for name, view in self._views.items() if len(view.shape) == 2}
        return {name: FLOAT_TYPES[ggml_type] for name, ggml_type in types.items() if ggml_type in FLOAT_TYPES}

    def _read_coded(self, name: str, rows: range) -> torch.Tensor:
        """Returns rows of a matrix in the original's order, but still in the file's type, as [rows, bytes]."""
        view = self._views[name]
        stored_rows = view.stored_rows(rows)
        first = int(stored_rows.min())
        block = _read_rows(view.tensor, range(first, int(stored_rows.max()) + 1))
        return torch.from_numpy(block[stored_rows - first] if view.interleaved_head_dim else block)

    def _read(self, name: str, rows: slice) -> torch.Tensor:
        view = self._views[name]
        row_range = range(view.shape[0])[rows]
        if len(view.shape) == 1:
            return read_vector(view.tensor)[torch.from_numpy(view.stored_rows(row_range))]
        return _to_floats(self._read_coded(name, row_range).numpy(), view.tensor.ggml_type)

    def _find_views(
        self, spec: ModelSpec, needed: Mapping[str, list[int]], *, interleaves_rope: bool
    ) -> Iterator[tuple[str, _View]]:
        def whole(name: str, gguf_name: str) -> Iterator[tuple[str, _View]]:
            return stacked([name], gguf_name)

        def stacked(names: list[str], gguf_name: str, outer: tuple[int, ...] = ()) -> Iterator[tuple[str, _View]]:
            """The weights, and any biases, of `names`, which lie in this order in one tensor of the file."""
            for suffix in ".weight", ".bias":
                shapes = {name + suffix: needed[name + suffix] for name in names if name + suffix in needed}
                if not shapes:
                    continue
                num_rows = sum(shape[0] for shape in shapes.values()) // math.prod(outer)
                tensor = self._tensor(gguf_name + suffix, [*outer, num_rows, *next(iter(shapes.values()))[1:]])
                first_row = 0
                for name, shape in shapes.items():
                    yield name, _View(tensor=tensor, shape=shape, first_row=first_row)
                    first_row += shape[0]

        names = spec.names
        yield from whole(names.embedding, "token_embd")
        yield from whole(names.final_norm, "output_norm")
        yield from whole(names.lm_head, "output")
        for index, layer in enumerate(spec.layers):
            prefix = names.layer_prefix(index)
            block = f"blk.{index}."
            yield from whole(prefix + names.input_norm, block + "attn_norm")
            yield from whole(prefix + names.query_norm, block + "attn_q_norm")
            yield from whole(prefix + names.key_norm, block + "attn_k_norm")
            yield from whole(prefix + names.attention_output, block + "attn_output")
            yield from whole(prefix + names.mlp_norm, block + "ffn_norm")
            yield from whole(prefix + names.router, block + "ffn_gate_inp")

            qkv = {"attn_q": [names.query], "attn_k": [names.key], "attn_v": [names.value]}
            if f"{block}attn_qkv.weight" in self._tensors:
                qkv = {"attn_qkv": [names.query, names.key, names.value]}
            for gguf_name, parts in qkv.items():
                for name, view in stacked([prefix + part for part in parts], block + gguf_name):
                    if interleaves_rope and not name.startswith(prefix + names.value):
                        view = replace(view, interleaved_head_dim=layer.attention.head_dim)
                    yield name, view

            mlp = {"ffn_gate": [names.gate], "ffn_up": [names.up], "ffn_down": [names.down]}
            if f"{block}ffn_gate_up_exps.weight" in self._tensors:
                mlp = {"ffn_gate_up": [names.gate, names.up], "ffn_down": [names.down]}
            for gguf_name, parts in mlp.items():
                if isinstance(layer.mlp, MoeSpec):
                    experts = [f"{prefix}{names.experts}{number}." for number in range(layer.mlp.num_experts)]
                    matrices = [expert + part for expert in experts for part in parts]
                    yield from stacked(matrices, f"{block}{gguf_name}_exps", (len(experts),))
                else:
                    yield from stacked([prefix + names.mlp + part for part in parts], block + gguf_name)

    def _tensor(self, name: str, shape: list[int]) -> GgufTensor:
        if name not in self._tensors:
            raise ModelError(f"{self._model} lacks the tensor {name}; convert or download it again")
        if self._tensors[name].shape != shape:
            raise ModelError(
                f"{name} of {self._model} has the shape {self._tensors[name].shape} where its metadata needs {shape}; "
                "convert or download it again"
            )
        return self._tensors[name]


def read_vector(tensor: GgufTensor) -> torch.Tensor:
    if not _can_dequantize(tensor.ggml_type):
        raise ModelError(f"{tensor.name} of {tensor.path} has the type {tensor.ggml_type}, which Paceline cannot read")
    return _to_floats(_read_rows(tensor, range(1)), tensor.ggml_type)[0]


def _read_rows(tensor: GgufTensor, rows: range) -> NDArray[np.uint8]:
    block = np.empty((len(rows), tensor.row_bytes), np.uint8)
    try:
        with tensor.path.open("rb") as file:
            file.seek(tensor.offset + rows.start * tensor.row_bytes)
            num_bytes = file.readinto(block.data)
    except OSError as error:
        raise ModelError(f"{tensor.path} cannot be read ({error.strerror})") from error
    if num_bytes != block.size:
        raise ModelError(f"{tensor.path} was cut short while it was being loaded; download it again")
    return block


def _to_floats(raw_rows: NDArray[np.uint8], ggml_type: str) -> torch.Tensor:
    if ggml_type in FLOAT_TYPES:
        return torch.from_numpy(raw_rows).view(FLOAT_DTYPES[FLOAT_TYPES[ggml_type]])
    import gguf

    with np.errstate(all="ignore"):  # a damaged scale gives NaN, which `StoredWeights` reports
        return torch.from_numpy(gguf.dequantize(raw_rows, gguf.GGMLQuantizationType[ggml_type]))


@cache
def _can_dequantize(ggml_type: str) -> bool:
    import gguf

    _, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[ggml_type]]
    try:
        _to_floats(np.zeros((1, block_bytes), np.uint8), ggml_type)
    except NotImplementedError:
        return False
    return True
