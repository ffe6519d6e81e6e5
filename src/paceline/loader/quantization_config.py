"""Reads a checkpoint's `quantization_config`, and refuses a method or a setting that Paceline does not implement.

The config is not trusted to say which matrices are quantized, or to how many bits. The tensors show that.
"""

import reprlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from paceline.errors import ModelError

_METHODS = ("awq", "compressed-tensors", "fp8", "gptq", "mxfp4")
_COMPRESSED_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mixed-precision",
    "dense",
)


@dataclass(frozen=True, kw_only=True)
class QuantizationConfig:
    method: str
    min_bits: int  # of any weight
    group_sizes: tuple[int, ...]  # every size of a group, and side of a block, that the config names
    zeros_are_one_less: bool = False  # the original GPTQ format stores each zero point minus one
    is_symmetric: bool = False  # GPTQ's `sym`, which settings for single layers may override
    quantizes_activations: bool = True  # False where the config says that they stay in 16 bits

    def smallest_formats(self, matrices: Iterable[str]) -> dict[str, str]:
        """A lower bound on what those of the layers' matrices take that are quantized, for use before the download."""
        if self.method == "mxfp4":
            return {name: "mxfp4" for name in matrices if ".experts." in name}
        return dict.fromkeys(matrices, "w4_g128" if self.min_bits <= 4 else "w8_g128")


def parse_quantization_config(name: str, config_json: Mapping[str, Any]) -> QuantizationConfig | None:
    """`name` is the model's. Older compressed-tensors checkpoints call the section compression_config."""
    section = config_json.get("quantization_config") or config_json.get("compression_config")
    if not section and isinstance(text_config := config_json.get("text_config"), Mapping):
        section = text_config.get("quantization_config")
    return _Parser(name).parse(section) if section else None


class _Parser:
    def __init__(self, name: str) -> None:
        self._name = name

    def parse(self, section: Any) -> QuantizationConfig:
        section = self._object("quantization_config", section)
        method = self._choice(section, "quant_method", _METHODS)
        if method == "compressed-tensors":
            schemes = list(self._weight_schemes(section))
            bits = [self._choice(scheme, "num_bits", range(2, 9), default=8) for scheme in schemes]
            sizes = [size for scheme in schemes for size in self._sizes(scheme, "group_size", "block_structure")]
            groups = self._object("config_groups", section.get("config_groups")).values()
            return QuantizationConfig(
                method=method,
                min_bits=min(bits, default=8),
                group_sizes=tuple(sizes),
                quantizes_activations=all(group and group.get("input_activations") for group in groups),
            )
        if method == "mxfp4":
            return QuantizationConfig(method=method, min_bits=4, group_sizes=())
        if method == "fp8":
            sizes = self._sizes(section, "weight_block_size")
            return QuantizationConfig(method=method, min_bits=8, group_sizes=tuple(sizes))

        # Each of these packings has tensors of the same names and a different meaning.
        packings = ("gemm",) if method == "awq" else ("gptq", "gptq_v2")
        packing_keys = [key for key in ("checkpoint_format", "format", "version") if isinstance(section.get(key), str)]
        named = [self._choice({key: section[key].lower()}, key, packings) for key in packing_keys]
        self._choice(section, "is_marlin_format", (False,), default=False)
        self._choice(section, "pack_dtype", ("int32",), default="int32")
        if section.get("backend") == "llm-awq":
            self._refuse("backend", "llm-awq", "autoawq")
        return QuantizationConfig(
            method=method,
            min_bits=self._choice(section, "bits", (4,) if method == "awq" else (2, 3, 4, 8), default=4),
            group_sizes=tuple(self._sizes(section, "group_size")),
            zeros_are_one_less=method == "gptq" and "gptq_v2" not in named,
            is_symmetric=method == "gptq" and self._choice(section, "sym", (True, False), default=True),
        )

    def _weight_schemes(self, section: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
        self._choice(section, "format", _COMPRESSED_FORMATS, default="dense")
        self._choice(self._object("sparsity_config", section.get("sparsity_config")), "format", ("dense",), "dense")
        # A transform rotates the activations at run time, so the weights alone would give a wrong answer.
        if transforms := self._object("transform_config", section.get("transform_config")):
            self._refuse("transform_config", transforms, "none")
        for group_name, group in self._object("config_groups", section.get("config_groups")).items():
            scheme = self._object(group_name, group)
            self._choice(scheme, "format", _COMPRESSED_FORMATS, default="dense")
            if weights := self._object("weights", scheme.get("weights")):
                self._choice(weights, "strategy", ("tensor", "channel", "group", "block"), default="tensor")
                if self._choice(weights, "type", ("int", "float"), default="int") == "float":
                    self._choice(weights, "num_bits", (8,), default=8)
                yield weights

    def _sizes(self, section: Mapping[str, Any], *keys: str) -> list[int]:
        """A size of -1 means a whole row, which the shape of the scales shows too."""
        values = [section.get(key) for key in keys]
        sizes = [size for value in values for size in (value if isinstance(value, list) else [value])]
        return [size for size in sizes if isinstance(size, int) and size > 0]

    def _object(self, key: str, value: Any) -> Mapping[str, Any]:
        if not isinstance(value, Mapping | None):
            self._refuse(key, value, "a JSON object")
        return value or {}

    def _choice(self, section: Mapping[str, Any], key: str, choices: Any, default: Any = None) -> Any:
        value = default if section.get(key) is None else section[key]
        if value not in list(choices):
            self._refuse(key, value, ", ".join(map(str, choices)))
        return value

    def _refuse(self, key: str, value: Any, supported: str) -> NoReturn:
        raise ModelError(
            f"{self._name} has {key} {reprlib.repr(value)} in its quantization_config, where Paceline supports "
            f"{supported}; give another quantization of the model, or the unquantized one with quantization int4"
        )
