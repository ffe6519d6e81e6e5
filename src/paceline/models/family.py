"""The base class of a model family, which maps a transformers config to a `ModelSpec`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

from paceline.backends.protocol import Activation, Rope, default_attention_scale
from paceline.models.layers import DecoderLayer
from paceline.models.rope import ROPE_TYPES, check_rope_parameters, make_rope
from paceline.models.spec import AttentionSpec, LayerSpec, MlpSpec, ModelSpec, MoeSpec, TensorNames
from paceline.utils.checks import check_integer, check_number

ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "gelu_pytorch_tanh": "gelu_tanh"}  # by transformers' names
LAYER_TYPES = ("full_attention", "sliding_attention")
_MAX_SIZE = 2**23
_MAX_HEAD_DIM = 256  # the kernels' limit


class UnsupportedConfigError(Exception):
    """A config key has a value that would change the result, and that Paceline does not implement."""

    def __init__(self, key: str, value: object, supported: Iterable[object]) -> None:
        super().__init__(key)
        self.key = key
        self.value = value
        self.supported = ", ".join(map(str, supported))


@dataclass(frozen=True, kw_only=True)
class GgufMapping:
    """What is particular to a family's GGUF files. The rules that all families share are in loader/gguf/."""

    architecture: str  # the value of general.architecture
    interleaves_rope: bool = False  # the converter reorders the rows of Q and K, to make each rope pair adjacent
    keys: Mapping[str, str] = field(default_factory=dict)  # further metadata keys, each with its key in config.json
    implied_config: Mapping[str, Any] = field(default_factory=dict)  # settings that hold for every such file


class Family:
    """Describes a plain decoder: grouped-query attention with rope, a gated MLP, and RMSNorm before each.

    A family overrides what differs. `attention` and `mlp` describe one layer, `names` maps the checkpoint's tensors,
    and `layer_class` computes a layer.
    """

    architecture: ClassVar[str]  # the class name under `architectures` in config.json
    gguf: ClassVar[GgufMapping]  # not inherited: a family that does not set it has no GGUF files
    names: ClassVar[TensorNames] = TensorNames()
    layer_class: ClassVar[type[DecoderLayer]] = DecoderLayer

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
            layers=tuple(
                LayerSpec(attention=self.attention(index), mlp=self.mlp(index)) for index in range(num_layers)
            ),
            max_model_len=self.max_model_len,
            norm_epsilon=check_number("rms_norm_eps", self.config.rms_norm_eps, 0, 1),
            dtype=dtype if dtype in ("bfloat16", "float16") else "float32",
            tied_embeddings=self.config.tie_word_embeddings,
            names=self.names,
            layer_class=self.layer_class,
        )

    def attention(self, index: int) -> AttentionSpec:
        """Describes the attention of layer `index`."""
        num_heads = self.size("num_attention_heads", 1024)
        num_kv_heads = self.size("num_key_value_heads", 1024)
        if num_heads % num_kv_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        return AttentionSpec(
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            head_dim=self.head_dim,
            scale=default_attention_scale(self.head_dim),
            rope=self.rope,
        )

    def mlp(self, index: int) -> MlpSpec | MoeSpec:
        """Describes the MLP of layer `index`."""
        return MlpSpec(intermediate_size=self.size("intermediate_size"), activation=self.activation)

    def size(self, key: str, maximum: int = _MAX_SIZE) -> int:
        """Reads a positive integer from the config."""
        return check_integer(key, getattr(self.config, key), 1, maximum)

    def per_layer(self, key: str, index: int) -> Any:
        """Reads one layer's entry from a list in the config."""
        entries = getattr(self.config, key)
        if index >= len(entries):
            raise ValueError(f"{key} must have an entry for each layer, and has {len(entries)}")
        return entries[index]

    def sliding_window(self, index: int) -> int | None:
        """The window of layer `index`, for a family whose config has `layer_types`."""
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
    def head_dim(self) -> int:
        default = self.size("hidden_size") // self.size("num_attention_heads")
        head_dim = check_integer("head_dim", getattr(self.config, "head_dim", None) or default, 2, _MAX_HEAD_DIM)
        if head_dim % 2:
            raise ValueError("head_dim must be even")
        return head_dim

    @cached_property
    def activation(self) -> Activation:
        if self.config.hidden_act not in ACTIVATIONS:
            raise UnsupportedConfigError("hidden_act", self.config.hidden_act, ACTIVATIONS)
        return ACTIVATIONS[self.config.hidden_act]

    @cached_property
    def rope(self) -> Rope:
        return make_rope(self.head_dim, self._rope_parameters)

    @cached_property
    def max_model_len(self) -> int:
        length = self.size("max_position_embeddings", 2**27)
        rope = self._rope_parameters
        if rope["rope_type"] == "yarn":
            return max(length, int(rope["original_max_position_embeddings"] * rope["factor"]))
        return length

    @cached_property
    def _rope_parameters(self) -> dict[str, Any]:
        rope = dict(self.config.rope_parameters)
        if rope.get("rope_type") not in ROPE_TYPES:
            raise UnsupportedConfigError("rope_type", rope.get("rope_type"), ROPE_TYPES)
        if rope.get("partial_rotary_factor") not in (None, 1):
            raise UnsupportedConfigError("partial_rotary_factor", rope["partial_rotary_factor"], [1])
        if rope["rope_type"] == "yarn" and not rope.get("factor"):
            rope["factor"] = self.config.max_position_embeddings / rope["original_max_position_embeddings"]
        check_rope_parameters(rope)
        return rope
