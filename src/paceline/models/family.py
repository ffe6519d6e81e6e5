"""The base class of a model family, which maps a transformers config to a `ModelSpec`."""

from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from paceline.backends.shapes import Activation, default_attention_scale
from paceline.models.layers import DecoderLayer
from paceline.models.rope import ROPE_TYPES, check_rope_parameters, make_rope, make_short_rope
from paceline.models.spec import AttentionSpec, LayerSpec, MlpSpec, ModelSpec, MoeSpec, TensorNames
from paceline.utils.checks import check_integer, check_number

ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "gelu_pytorch_tanh": "gelu_tanh"}  # by transformers' names
LAYER_TYPES = ("full_attention", "sliding_attention")
_MAX_SIZE = 2**23
_MAX_HEAD_DIM = 512  # the kernels' limit


class UnsupportedConfigError(Exception):
    """A config key has a value that would change the result, and that Paceline does not implement."""

    def __init__(self, key: str, value: object, supported: Iterable[object]) -> None:
        super().__init__(key)
        self.key = key
        self.value = value
        self.supported = ", ".join(map(str, supported))


class GgufFile(NamedTuple):
    """What a family may read of a GGUF file, to work out its config."""

    metadata: Mapping[str, Any]  # the keys under the architecture's name, without that name
    tensor_names: Set[str]
    vectors: Mapping[str, list[float]]  # those of `GgufMapping.config_tensors` that the file has


class GgufChange(NamedTuple):
    """How a tensor of a GGUF file differs from the checkpoint's."""

    rows: NDArray[np.int64] | None = None  # where the file has each of the checkpoint's rows
    columns: NDArray[np.int64] | None = None
    undo: Callable[[torch.Tensor], torch.Tensor] | None = None  # takes the stored values, and gives the checkpoint's


@dataclass(frozen=True, kw_only=True)
class GgufMapping:
    """What is particular to a family's GGUF files. The rules that all families share are in loader/gguf/."""

    architecture: str  # the value of general.architecture
    interleaves_rope: bool = False  # the converter reorders the rows of Q and K, to make each rope pair adjacent
    keys: Mapping[str, str] = field(default_factory=dict)  # further metadata keys, each with its key in config.json
    implied_config: Mapping[str, Any] = field(default_factory=dict)  # settings that hold for every such file
    # Takes the file and the config so far, and returns further settings. It reads `further_keys` and `config_tensors`.
    read_config: Callable[[GgufFile, Mapping[str, Any]], dict[str, Any]] = lambda file, config: {}
    further_keys: tuple[str, ...] = ()
    config_tensors: tuple[str, ...] = ()
    # Further tensors: the name in the file, and then the checkpoint's tensors that lie in it one after another.
    tensors: tuple[tuple[str, ...], ...] = ()
    layer_tensors: tuple[tuple[str, ...], ...] = ()
    changes: Callable[[LayerSpec], Mapping[str, GgufChange]] = lambda layer: {}  # by the checkpoint's names
    # Whether an added token of a SentencePiece vocabulary takes the whitespace after it, which GGUF does not record.
    strips_after: Callable[[str], bool] = lambda token: False


class Family:
    """Describes a plain decoder: grouped-query attention with rope, a gated MLP, and RMSNorm before each.

    A family overrides what differs. `attention` and `mlp` describe one layer, `names` maps the checkpoint's tensors,
    and `layer_class` computes a layer.
    """

    architecture: ClassVar[str]  # the class name under `architectures` in config.json
    gguf: ClassVar[GgufMapping]  # not inherited: a family that does not set it has no GGUF files
    names: ClassVar[TensorNames] = TensorNames()
    layer_class: ClassVar[type[DecoderLayer]] = DecoderLayer
    further_keys: ClassVar[tuple[str, ...]] = ()  # that the family implements, though its config class lacks them
    activation_key: ClassVar[str] = "hidden_act"

    def __init__(self, config: Any) -> None:
        """`config` is transformers' config object, which has filled in the defaults."""
        self.config = config

    def describe(self) -> ModelSpec:
        num_layers = self.size("num_hidden_layers", 1024)
        dtype = str(self.config.dtype).removeprefix("torch.")
        return ModelSpec(
            model_type=self.config.model_type,
            vocab_size=self.size("vocab_size"),
            hidden_size=self.size("hidden_size"),
            layers=tuple(map(self.layer, range(num_layers))),
            max_model_len=self.max_model_len,
            norm_epsilon=check_number("rms_norm_eps", self.config.rms_norm_eps, 0, 1),
            dtype=dtype if dtype in ("bfloat16", "float16") else "float32",
            tied_embeddings=self.config.tie_word_embeddings,
            names=self.names,
            layer_class=self.layer_class,
        )

    def layer(self, index: int) -> LayerSpec:
        return LayerSpec(attention=self.attention(index), mlp=self.mlp(index))

    def layer_config(self, index: int) -> Any:
        """The config that has the head sizes of layer `index`."""
        return self.config

    def attention(self, index: int) -> AttentionSpec:
        """Describes the attention of layer `index`."""
        config = self.layer_config(index)
        num_heads = self.size("num_attention_heads", 1024)
        num_kv_heads = check_integer("num_key_value_heads", config.num_key_value_heads, 1, 1024)
        if num_heads % num_kv_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        head_dim = getattr(config, "head_dim", None) or self.size("hidden_size") // num_heads
        if check_integer("head_dim", head_dim, 2, _MAX_HEAD_DIM) % 2:
            raise ValueError("head_dim must be even")
        rope = self._checked_rope_parameters(index)
        return AttentionSpec(
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            scale=default_attention_scale(head_dim),
            rope=make_rope(head_dim, rope),
            short_rope=make_short_rope(head_dim, rope),
        )

    def mlp(self, index: int) -> MlpSpec | MoeSpec:
        """Describes the MLP of layer `index`."""
        return MlpSpec(intermediate_size=self.size("intermediate_size"), activation=self.activation)

    def size(self, key: str, maximum: int = _MAX_SIZE) -> int:
        """Reads a positive integer from the config."""
        return check_integer(key, getattr(self.config, key), 1, maximum)

    def require(self, key: str, *supported: object) -> None:
        """Refuses any other value of a key. None stands for a key that is left out."""
        if (value := getattr(self.config, key, None)) not in supported:
            raise UnsupportedConfigError(key, value, supported)

    def per_layer(self, key: str, index: int) -> Any:
        """Reads one layer's entry from a list in the config."""
        entries = getattr(self.config, key)
        if index >= len(entries):
            raise ValueError(f"{key} must have an entry for each layer, and has {len(entries)}")
        return entries[index]

    def sliding_window(self, index: int) -> int | None:
        """The window of layer `index`. If the config has no `layer_types`, any window applies to every layer."""
        if getattr(self.config, "layer_types", None) is None:
            return None if self.config.sliding_window is None else self.window_size
        layer_type = self.per_layer("layer_types", index)
        if layer_type not in LAYER_TYPES:
            raise UnsupportedConfigError("layer_types", layer_type, LAYER_TYPES)
        return self.window_size if layer_type == "sliding_attention" else None

    @cached_property
    def window_size(self) -> int | None:
        """The config's `sliding_window`, or None if the whole context fits in it."""
        window = self.size("sliding_window", 2**31)
        return window if window < self.max_model_len else None

    @cached_property
    def activation(self) -> Activation:
        self.require(self.activation_key, *ACTIVATIONS)
        return ACTIVATIONS[getattr(self.config, self.activation_key)]

    @cached_property
    def max_model_len(self) -> int:
        length = self.size("max_position_embeddings", 2**27)
        rope = self._checked_rope_parameters(self.size("num_hidden_layers", 1024) - 1)
        if rope["rope_type"] == "yarn":
            return max(length, int(rope["original_max_position_embeddings"] * rope["factor"]))
        return length

    def rope_parameters(self, index: int) -> dict[str, Any]:
        """Returns a copy of the `rope_parameters` of layer `index`."""
        return dict(self.config.rope_parameters)

    def _checked_rope_parameters(self, index: int) -> dict[str, Any]:
        rope = self.rope_parameters(index)
        if rope.get("rope_type") not in ROPE_TYPES:
            raise UnsupportedConfigError("rope_type", rope.get("rope_type"), ROPE_TYPES)
        may_be_partial = "partial_rotary_factor" in self.further_keys or rope["rope_type"] == "proportional"
        if not may_be_partial and rope.get("partial_rotary_factor") not in (None, 1):
            raise UnsupportedConfigError("partial_rotary_factor", rope["partial_rotary_factor"], [1])
        if rope["rope_type"] in ("yarn", "longrope") and not rope.get("factor"):
            rope["factor"] = self.config.max_position_embeddings / rope["original_max_position_embeddings"]
        check_rope_parameters(rope)
        return rope
