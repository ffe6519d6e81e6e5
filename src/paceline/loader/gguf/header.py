"""Parses the header of one GGUF file: its metadata, and where its tensors lie.

The `gguf` package has a reader too. It makes several arrays for each token, which takes many seconds for a large
vocabulary, and it trusts the counts in the file.
"""

import math
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from paceline.errors import ModelError

_MAGIC = b"GGUF"
_VERSIONS = (2, 3)  # they differ only in that version 3 may be big-endian
_DEFAULT_ALIGNMENT = 32
_MAX_DIMENSIONS = 4

# The types of metadata values, by their numbers in the file.
_NUMBER_TYPES = {
    0: "u1",
    1: "i1",
    2: "<u2",
    3: "<i2",
    4: "<u4",
    5: "<i4",
    6: "<f4",
    7: "?",
    10: "<u8",
    11: "<i8",
    12: "<f8",
}
_STRING = 8
_ARRAY = 9

_UINT32 = struct.Struct("<I")
_UINT64 = struct.Struct("<Q")
_MIN_KEY_BYTES = 13  # an empty name, a type and a value of one byte
_MIN_TENSOR_BYTES = 24  # an empty name, a count of dimensions, a type and an offset


@dataclass(frozen=True, kw_only=True)
class GgufTensor:
    """A tensor in a file. Each of its rows is a whole number of its type's blocks."""

    name: str
    shape: list[int]  # in torch's order, which is the reverse of the file's
    ggml_type: str  # such as Q4_K or F16
    path: Path
    offset: int  # from the start of the file
    row_bytes: int
    addend: float = 0.0  # what the converter should have added to each value of a vector

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]  # each value is a number, a boolean, a string or a list of one of those
    tensors: list[GgufTensor]


def has_gguf_magic(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(_MAGIC)) == _MAGIC
    except OSError as error:
        raise ModelError(f"{path} cannot be read ({error.strerror})") from error


def read_header(path: Path) -> Header:
    """Raises ModelError unless the file is long enough for all that its header lists."""
    if not has_gguf_magic(path):
        raise ModelError(f"{path} is not a GGUF file; download it again")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return _Parser(path, data).parse()


class _Parser:
    """Checks each count and length against the bytes that are left, before it allocates anything."""

    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path = path
        self._data = data
        self._position = len(_MAGIC)

    def parse(self) -> Header:
        self._check_version(self._integer(_UINT32))
        num_tensors = self._count("tensors", _MIN_TENSOR_BYTES)
        metadata: dict[str, Any] = {}
        for _ in range(self._count("metadata keys", _MIN_KEY_BYTES)):
            key = self._string()
            if key in metadata:
                raise self._damaged(f"it has the key {key[:80]!r} twice")
            metadata[key] = self._value(key)
        entries = [self._tensor_entry() for _ in range(num_tensors)]

        alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
            raise self._damaged("general.alignment is not a power of two")
        data_start = self._position + -self._position % alignment
        tensors = [self._tensor(name, shape, type_id, data_start + offset) for name, shape, type_id, offset in entries]
        self._check_extents(tensors)
        return Header(metadata, tensors)

    def _check_version(self, version: int) -> None:
        if int.from_bytes(version.to_bytes(4, "little"), "big") in _VERSIONS:
            raise ModelError(f"{self._path} is a big-endian GGUF file; give a little-endian one")
        if version not in _VERSIONS:
            raise ModelError(f"{self._path} has GGUF version {version}; Paceline reads versions 2 and 3")

    def _value(self, key: str) -> Any:
        value_type = self._integer(_UINT32)
        if value_type == _STRING:
            return self._string()
        if value_type != _ARRAY:
            number = self._numbers(self._dtype(key, value_type), 1)[0]
            # The shortest decimal that gives this float32 is what the model's author wrote: 0.6, not 0.60000002.
            return float(str(number)) if number.dtype == np.float32 else number.item()
        item_type = self._integer(_UINT32)
        if item_type == _STRING:
            return [self._string() for _ in range(self._count(f"items in {key[:80]!r}", _UINT64.size))]
        dtype = self._dtype(key, item_type)
        items = self._numbers(dtype, self._count(f"items in {key[:80]!r}", dtype.itemsize))
        # A list of booleans becomes one of 0 and 1, which is how config.json marks layers.
        return (items.astype(int) if dtype.kind == "b" else items).tolist()

    def _dtype(self, key: str, value_type: int) -> np.dtype[Any]:
        if value_type not in _NUMBER_TYPES:
            raise self._damaged(f"the key {key[:80]!r} has the unknown value type {value_type}")
        return np.dtype(_NUMBER_TYPES[value_type])

    def _tensor_entry(self) -> tuple[str, list[int], int, int]:
        """Returns a tensor's name, shape, type number and offset within the data."""
        name = self._string()
        num_dimensions = self._integer(_UINT32)
        if not name.isprintable() or len(name) > 256:
            raise self._damaged(f"a tensor has the name {name[:80]!r}")
        if not 1 <= num_dimensions <= _MAX_DIMENSIONS:
            raise self._damaged(f"the tensor {name} has {num_dimensions:,} dimensions")
        shape = [self._integer(_UINT64) for _ in range(num_dimensions)][::-1]
        return name, shape, self._integer(_UINT32), self._integer(_UINT64)

    def _tensor(self, name: str, shape: list[int], type_id: int, offset: int) -> GgufTensor:
        import gguf

        try:
            ggml_type = gguf.GGMLQuantizationType(type_id)
        except ValueError:
            raise ModelError(
                f"{name} of {self._path} has the unknown ggml type {type_id}; "
                "give another quantization of the model, such as Q4_K_M"
            ) from None
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
        if shape[-1] % block_size or 0 in shape:
            raise self._damaged(f"the tensor {name} has the shape {shape}, which {ggml_type.name} cannot hold")
        row_bytes = shape[-1] // block_size * block_bytes
        return GgufTensor(
            name=name, shape=shape, ggml_type=ggml_type.name, path=self._path, offset=offset, row_bytes=row_bytes
        )

    def _check_extents(self, tensors: list[GgufTensor]) -> None:
        """Tensors may not overlap, so that a small file cannot stand for a large model."""
        end = 0
        for tensor in sorted(tensors, key=lambda tensor: tensor.offset):
            if tensor.offset < end:
                raise self._damaged(f"the tensor {tensor.name} overlaps another")
            end = tensor.offset + tensor.num_bytes
        if end > len(self._data):
            raise self._cut_short(f"its tensors end at byte {end:,}")

    def _count(self, what: str, min_item_bytes: int) -> int:
        count = self._integer(_UINT64)
        if count * min_item_bytes > len(self._data) - self._position:
            raise self._cut_short(f"its header lists {count:,} {what}")
        return count

    def _integer(self, layout: struct.Struct) -> int:
        value: int = layout.unpack(self._take(layout.size))[0]
        return value

    def _numbers(self, dtype: np.dtype[Any], count: int) -> np.ndarray[Any, Any]:
        return np.frombuffer(self._take(count * dtype.itemsize), dtype)

    def _string(self) -> str:
        return self._take(self._integer(_UINT64)).decode(errors="replace")

    def _take(self, num_bytes: int) -> bytes:
        start = self._position
        self._position += num_bytes
        if self._position > len(self._data):
            raise self._cut_short(f"its header reaches byte {self._position:,}")
        return self._data[start : self._position]

    def _cut_short(self, cause: str) -> ModelError:
        return ModelError(
            f"{self._path} is cut short or damaged: it has {len(self._data):,} bytes, but {cause}; download it again"
        )

    def _damaged(self, cause: str) -> ModelError:
        return ModelError(f"{self._path} is damaged: {cause}; download it again")
