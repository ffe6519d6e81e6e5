"""An EAGLE-3 head's config and tensors, in the authors' layout or that of `speculators`, checked against its target."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from paceline.errors import ModelError
from paceline.models.config import ModelConfig, parse_config
from paceline.models.projections import Projection, attention_projections, mlp_projections

FORMAT_VERSION = 1
NESTED_LAYER = "transformer_layer_config"  # where `speculators` keeps what the authors have at the top
AUX_LAYERS_KEY = "eagle_aux_hidden_state_layer_ids"
_LAYER_KEYS = ["vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"]
_LAYER_KEYS += ["hidden_act", "rms_norm_eps", "max_position_embeddings", "partial_rotary_factor", "dtype"]
_LAYER_KEYS += ["torch_dtype", "rope_theta", "rope_scaling", "rope_parameters"]
_SPECPV_ROPE_KEYS = {"type", "factor", "original_max_position_embeddings"}
_SWITCHES = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
_UNUSED_TENSORS = ("t2d", "verifier_norm.weight", "verifier_lm_head.weight")

Shapes = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class Eagle3Config:
    layer: ModelConfig  # its `max_model_len` is how many tokens the head attends to
    prefix: str  # of the layer's tensors
    aux_layers: tuple[int, ...]  # the target's layers whose inputs are the features
    target_hidden_size: int
    draft_vocab_size: int
    # Where a head has no table of its own, it uses the target's.
    has_embedding: bool
    has_lm_head: bool
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False  # one for each feature
    norm_output: bool = False  # deeper steps get the state after the final norm

    @property
    def feature_width(self) -> int:
        return len(self.aux_layers) * self.target_hidden_size

    @property
    def tables(self) -> dict[str, Projection]:
        """The matrices outside the layer."""
        hidden_size = self.layer.hidden_size
        tables = {"fc": Projection({"fc": hidden_size}, self.feature_width)}
        if self.has_embedding:
            tables["embed_tokens"] = Projection({"embed_tokens": self.layer.vocab_size}, hidden_size)
        if self.has_lm_head:
            tables["lm_head"] = Projection({"lm_head": self.draft_vocab_size}, hidden_size)
        return tables

    @property
    def projections(self) -> list[tuple[str, Projection]]:
        """Every matrix, after the prefix of its tensors."""
        in_layer = attention_projections(self.layer, inputs=2 * self.layer.hidden_size) + mlp_projections(self.layer)
        return [("", table) for table in self.tables.values()] + [(self.prefix, one) for one in in_layer]

    @property
    def shapes(self) -> dict[str, list[int]]:
        """Of every floating-point tensor."""
        layer, shapes = self.layer, {}
        for prefix, projection in self.projections:
            for name, rows in projection.outputs.items():
                shapes[f"{prefix}{name}.weight"] = [rows, projection.inputs]
                shapes |= {f"{prefix}{name}.bias": [rows]} if projection.bias else {}
        in_layer = ("input_layernorm", "hidden_norm", "post_attention_layernorm")
        norms = dict.fromkeys(["norm", *(self.prefix + name for name in in_layer)], layer.hidden_size)
        if layer.qk_norm:
            norms |= {f"{self.prefix}self_attn.{name}": layer.head_dim for name in ("q_norm", "k_norm")}
        if self.norm_before_fc:
            norms["input_norm"] = self.feature_width
        if self.fc_norm:
            norms |= {f"fc_norm.{index}": self.target_hidden_size for index in range(len(self.aux_layers))}
        return shapes | {f"{name}.weight": [size] for name, size in norms.items()}


def default_aux_layers(layers: int) -> tuple[int, ...]:
    return tuple(sorted((min(2, layers), layers // 2, max(layers - 3, 0))))


def check_kind(name: str, stated: Mapping[str, Any]) -> None:
    """What can be refused before any weights are fetched."""
    kind = stated.get("speculators_model_type", "eagle3")
    eagle = stated.get("eagle_config")
    if kind != "eagle3" or (isinstance(eagle, dict) and eagle.get("use_aux_hidden_state") is False):
        found = f"a {kind!r} speculator" if kind != "eagle3" else "a head that reads no inner layers"
        raise ModelError(f"{name} is {found}; give an EAGLE-3 head or a draft model")
    ours = stated.get("paceline")
    if isinstance(ours, dict) and ours.get("version") != FORMAT_VERSION:
        raise ModelError(f"{name} has format version {ours.get('version')!r}, from a later release; upgrade Paceline")


def with_trained_rope_base(stated: dict[str, Any]) -> dict[str, Any]:
    """The code of SpecPV's heads ignores `rope_theta` under YaRN. It is known by the keys that it reads."""
    rope = stated.get("rope_scaling")
    is_theirs = isinstance(rope, dict) and rope.get("type") == "yarn" and rope.keys() <= _SPECPV_ROPE_KEYS
    return stated | {"rope_theta": 10_000.0} if is_theirs else stated


def parse_head(name: str, stated: Mapping[str, Any], shapes: Shapes, target: ModelConfig) -> Eagle3Config:
    """The tensors decide wherever they can, since published configs leave much out."""
    prefix = "midlayer." if any(tensor.startswith("midlayer.") for tensor in shapes) else "layers.0."
    layer = _parse_layer(name, stated.get(NESTED_LAYER, stated), shapes, prefix)
    config = Eagle3Config(
        layer,
        prefix,
        _parse_aux_layers(name, stated, target),
        target.hidden_size,
        _rows(shapes, "lm_head.weight") or layer.vocab_size,
        "embed_tokens.weight" in shapes,
        "lm_head.weight" in shapes,
        **{switch: stated.get(switch) is True for switch in _SWITCHES},
    )
    if reason := _misfit(config, stated, target):
        raise ModelError(f"the head {name} does not fit this model: {reason}; give a head that was trained for it")
    needed = config.shapes | ({"d2t": [config.draft_vocab_size]} if config.draft_vocab_size != layer.vocab_size else {})
    for tensor, shape in needed.items():
        if list(shapes.get(tensor, ())) != shape:
            found = f"has {tensor} in the shape {list(shapes[tensor])}" if tensor in shapes else f"lacks {tensor}"
            raise ModelError(f"the head {name} {found}, where its config and this model need {shape}")
    for tensor in sorted(shapes.keys() - {*needed, "d2t", *_UNUSED_TENSORS}):
        if not tensor.endswith("inv_freq"):
            raise ModelError(f"the head {name} has {tensor}, which is no part of a one-layer EAGLE-3 head")
    return config


def _parse_layer(name: str, stated: object, shapes: Shapes, prefix: str) -> ModelConfig:
    if not isinstance(stated, Mapping):
        raise ModelError(f"{NESTED_LAYER} of {name} is not a JSON object; correct config.json")
    settings = {key: stated[key] for key in _LAYER_KEYS if stated.get(key) is not None}
    heads, queries = settings.get("num_attention_heads"), _rows(shapes, f"{prefix}self_attn.q_proj.weight")
    if type(heads) is int and 0 < heads <= queries:
        settings["head_dim"] = queries // heads
    layer = parse_config(name, settings | {"model_type": "llama", "num_hidden_layers": 1})
    window, kinds = stated.get("sliding_window"), stated.get("layer_types")
    slides = type(window) is int and window > 0 and isinstance(kinds, list) and "sliding_attention" in kinds
    return replace(
        layer,
        max_model_len=min(layer.max_model_len, stated["sliding_window"]) if slides else layer.max_model_len,
        qkv_bias=f"{prefix}self_attn.q_proj.bias" in shapes,
        output_bias=f"{prefix}self_attn.o_proj.bias" in shapes,
        mlp_bias=f"{prefix}mlp.up_proj.bias" in shapes,
        qk_norm=f"{prefix}self_attn.q_norm.weight" in shapes,
    )


def _parse_aux_layers(name: str, stated: Mapping[str, Any], target: ModelConfig) -> tuple[int, ...]:
    """At the top of a config the numbers name layers' inputs, as vLLM reads them; in SGLang's section, outputs."""
    section = stated.get("eagle_config")
    for numbers, shift in (
        (stated.get(AUX_LAYERS_KEY), 0),
        (section.get(AUX_LAYERS_KEY) if isinstance(section, dict) else None, 1),
    ):
        if numbers:
            if not (isinstance(numbers, list) and all(type(one) is int and one + shift >= 0 for one in numbers)):
                raise ModelError(f"{AUX_LAYERS_KEY} of {name} is not a list of layers' numbers; correct config.json")
            return tuple(sorted(number + shift for number in numbers))
    return default_aux_layers(target.layers)


def _misfit(config: Eagle3Config, stated: Mapping[str, Any], target: ModelConfig) -> str | None:
    layer = config.layer
    if (width := stated.get("target_hidden_size") or layer.hidden_size) != target.hidden_size:
        return f"it reads features of width {width!r}, and the model's are {target.hidden_size}"
    if layer.vocab_size != target.vocab_size:
        return f"it is for a vocabulary of {layer.vocab_size:,}, and the model's has {target.vocab_size:,}"
    if config.aux_layers[-1] > target.layers:
        return f"it reads layer {config.aux_layers[-1]}, and the model has {target.layers}"
    if layer.hidden_size != target.hidden_size and not (config.has_embedding and config.has_lm_head):
        return f"it borrows the model's tables, whose width is not its own {layer.hidden_size}"
    return None


def _rows(shapes: Shapes, tensor: str) -> int:
    return next(iter(shapes.get(tensor, ())), 0)
