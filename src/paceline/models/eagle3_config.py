"""An EAGLE-3 head's config and tensors, in the authors' layout or that of `speculators`, checked against its target."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from paceline.backends.protocol import Linear, Norm
from paceline.errors import ModelError
from paceline.models.config import parse_config
from paceline.models.layers import DecoderLayer
from paceline.models.spec import AttentionSpec, LayerSpec, MlpSpec, ModelSpec
from paceline.models.weight_loader import Projection, WeightFormats, WeightInventory, WeightProvider

FORMAT_VERSION = 1
NESTED_LAYER = "transformer_layer_config"  # `speculators` keeps under this key what the authors have at the top
AUX_LAYERS_KEY = "eagle_aux_hidden_state_layer_ids"
_LAYER_KEYS = ["vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"]
_LAYER_KEYS += ["hidden_act", "rms_norm_eps", "max_position_embeddings", "partial_rotary_factor", "dtype"]
_LAYER_KEYS += ["torch_dtype", "rope_theta", "rope_scaling", "rope_parameters"]
_SPECPV_ROPE_KEYS = {"type", "factor", "original_max_position_embeddings", "finetuned"}
_SWITCHES = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
_UNUSED_TENSORS = ("t2d", "verifier_norm.weight", "verifier_lm_head.weight")

Shapes = Mapping[str, Sequence[int]]


@dataclass(frozen=True, kw_only=True)
class Eagle3Config:
    decoder: ModelSpec  # a Llama of one layer; its `max_model_len` is how many tokens the head attends to
    prefix: str  # of the layer's tensors
    aux_layers: tuple[int, ...]  # the target's layers whose input hidden states the head reads
    target_hidden_size: int
    draft_vocab_size: int
    # A head that lacks one of these two matrices uses the target's.
    has_embedding: bool
    has_lm_head: bool
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False  # whether the hidden states of each auxiliary layer have a norm of their own
    norm_output: bool = False  # whether deeper draft levels get the hidden states after the final norm

    @property
    def attention(self) -> AttentionSpec:
        return self.decoder.layers[0].attention

    @property
    def aux_width(self) -> int:
        """The width of the target's auxiliary hidden states, side by side."""
        return len(self.aux_layers) * self.target_hidden_size

    @property
    def shapes(self) -> dict[str, list[int]]:
        """The name and shape of every floating-point tensor."""
        return self.inventory(WeightFormats(self.decoder.dtype)).tensor_shapes()

    def inventory(self, formats: WeightFormats) -> WeightInventory:
        inventory = WeightInventory(formats)
        Eagle3Weights(self, inventory)
        return inventory


class Eagle3Weights:
    """The weights of an EAGLE-3 head. One that its config does not have is None."""

    def __init__(self, config: Eagle3Config, weights: WeightProvider) -> None:
        decoder, hidden_size = config.decoder, config.decoder.hidden_size

        def linear(name: str, num_outputs: int, num_inputs: int = hidden_size) -> Linear:
            return weights.linear(Projection.whole(name, num_outputs, num_inputs))

        def norm(name: str, size: int = hidden_size) -> Norm:
            return weights.norm(name, size, decoder.norm_epsilon)

        self.fc = linear("fc", hidden_size, config.aux_width)
        self.embedding = linear("embed_tokens", decoder.vocab_size) if config.has_embedding else None
        self.lm_head = linear("lm_head", config.draft_vocab_size) if config.has_lm_head else None
        # The attention reads the token's embedding and the hidden states side by side.
        self.layer = DecoderLayer(weights, decoder, 0, config.prefix, input_size=2 * hidden_size)
        self.hidden_norm = norm(config.prefix + "hidden_norm")
        self.final_norm = norm("norm")
        self.input_norm = norm("input_norm", config.aux_width) if config.norm_before_fc else None
        self.fc_norms = [
            norm(f"fc_norm.{index}", config.target_hidden_size) if config.fc_norm else None
            for index in range(len(config.aux_layers))
        ]


def is_draft_head(config_json: Mapping[str, Any]) -> bool:
    """Tells a draft head from a model. The authors' configs may name Llama, so a draft vocabulary is a sign too."""
    is_marked = "speculators_model_type" in config_json or "draft_vocab_size" in config_json
    return is_marked or "eagle3" in str(config_json.get("architectures")).lower()


def default_aux_layers(num_layers: int) -> tuple[int, ...]:
    """The paper's choice of an early, a middle and a late layer."""
    return tuple(sorted((min(2, num_layers), num_layers // 2, max(num_layers - 3, 0))))


def check_kind(name: str, config_json: Mapping[str, Any]) -> None:
    """Refuses what can be refused before any weights are downloaded."""
    kind = config_json.get("speculators_model_type", "eagle3")
    eagle = config_json.get("eagle_config")
    if kind != "eagle3" or (isinstance(eagle, dict) and eagle.get("use_aux_hidden_state") is False):
        what = f"a {kind!r} speculator" if kind != "eagle3" else "a head that reads no inner layers"
        raise ModelError(f"{name} is {what}; give an EAGLE-3 head or a draft model")
    ours = config_json.get("paceline")
    if isinstance(ours, dict) and ours.get("version") != FORMAT_VERSION:
        raise ModelError(f"{name} has format version {ours.get('version')!r}, from a later release; upgrade Paceline")


def with_trained_rope_base(config_json: dict[str, Any]) -> dict[str, Any]:
    """SpecPV's code ignores `rope_theta` under YaRN and uses 10,000. Its heads are known by their rope's keys."""
    rope = config_json.get("rope_scaling")
    is_specpv = isinstance(rope, dict) and rope.get("type") == "yarn" and rope.keys() <= _SPECPV_ROPE_KEYS
    return config_json | {"rope_theta": 10_000.0} if is_specpv else config_json


def parse_eagle3_config(name: str, config_json: Mapping[str, Any], shapes: Shapes, target: ModelSpec) -> Eagle3Config:
    """Published configs leave much out, so the tensors' names and shapes decide wherever they can."""
    prefix = "midlayer." if any(tensor.startswith("midlayer.") for tensor in shapes) else "layers.0."
    decoder = _parse_decoder(name, config_json.get(NESTED_LAYER, config_json), shapes, prefix)
    config = Eagle3Config(
        decoder=decoder,
        prefix=prefix,
        aux_layers=_parse_aux_layers(name, config_json, target),
        target_hidden_size=target.hidden_size,
        draft_vocab_size=_num_rows(shapes, "lm_head.weight") or decoder.vocab_size,
        has_embedding="embed_tokens.weight" in shapes,
        has_lm_head="lm_head.weight" in shapes,
        **{switch: config_json.get(switch) is True for switch in _SWITCHES},
    )
    if reason := _mismatch(config, config_json, target):
        raise ModelError(f"the head {name} does not fit this model: {reason}; give a head that was trained for it")
    _check_tensors(name, config, shapes)
    return config


def _check_tensors(name: str, config: Eagle3Config, shapes: Shapes) -> None:
    needed = config.shapes
    if config.draft_vocab_size != config.decoder.vocab_size:
        needed["d2t"] = [config.draft_vocab_size]
    for tensor, shape in needed.items():
        if list(shapes.get(tensor, ())) != shape:
            problem = f"has {tensor} in the shape {list(shapes[tensor])}" if tensor in shapes else f"lacks {tensor}"
            raise ModelError(f"the head {name} {problem}, where its config and this model need {shape}")
    for tensor in sorted(shapes.keys() - {*needed, "d2t", *_UNUSED_TENSORS}):
        if not tensor.endswith("inv_freq"):
            raise ModelError(f"the head {name} has {tensor}, which is no part of a one-layer EAGLE-3 head")


def _parse_decoder(name: str, section: object, shapes: Shapes, prefix: str) -> ModelSpec:
    if not isinstance(section, Mapping):
        raise ModelError(f"{NESTED_LAYER} of {name} is not a JSON object; correct config.json")
    settings = {key: section[key] for key in _LAYER_KEYS if section.get(key) is not None}
    num_heads = settings.get("num_attention_heads")
    query_width = _num_rows(shapes, f"{prefix}self_attn.q_proj.weight")
    if type(num_heads) is int and 0 < num_heads <= query_width:
        settings["head_dim"] = query_width // num_heads
    decoder = parse_config(name, settings | {"model_type": "llama", "num_hidden_layers": 1})
    (layer,) = decoder.layers
    if layer.mlp.activation != "silu":  # training knows no other
        raise ModelError(f"the head {name} has hidden_act {settings['hidden_act']!r}; Paceline supports silu in heads")
    attention = replace(
        layer.attention,
        qkv_bias=f"{prefix}self_attn.q_proj.bias" in shapes,
        output_bias=f"{prefix}self_attn.o_proj.bias" in shapes,
        qk_norm=f"{prefix}self_attn.q_norm.weight" in shapes,
    )
    mlp_bias = f"{prefix}mlp.up_proj.bias" in shapes
    mlp = MlpSpec(intermediate_size=layer.mlp.intermediate_size, activation="silu", bias=mlp_bias)
    # The drafter keeps a head within `max_model_len` by leaving pages out, which serves for a sliding window too.
    window, layer_types = section.get("sliding_window"), section.get("layer_types")
    if type(window) is int and window > 0 and isinstance(layer_types, list) and "sliding_attention" in layer_types:
        decoder = replace(decoder, max_model_len=min(decoder.max_model_len, window))
    return replace(decoder, layers=(LayerSpec(attention=attention, mlp=mlp),))


def _parse_aux_layers(name: str, config_json: Mapping[str, Any], target: ModelSpec) -> tuple[int, ...]:
    """At the top of a config the numbers name layers' inputs, as in vLLM. In SGLang's section they name outputs."""
    sglang_section = config_json.get("eagle_config")
    for section, shift in (config_json, 0), (sglang_section if isinstance(sglang_section, dict) else {}, 1):
        if numbers := section.get(AUX_LAYERS_KEY):
            if not (isinstance(numbers, list) and all(type(number) is int and number >= -shift for number in numbers)):
                raise ModelError(f"{AUX_LAYERS_KEY} of {name} is not a list of layers' numbers; correct config.json")
            return tuple(sorted(number + shift for number in numbers))
    return default_aux_layers(len(target.layers))


def _mismatch(config: Eagle3Config, config_json: Mapping[str, Any], target: ModelSpec) -> str | None:
    """Says why the head cannot draft for this target, if it cannot."""
    decoder = config.decoder
    if (width := config_json.get("target_hidden_size") or decoder.hidden_size) != target.hidden_size:
        return f"it reads hidden states of width {width!r}, and the model's are {target.hidden_size}"
    if decoder.vocab_size != target.vocab_size:
        return f"it is for a vocabulary of {decoder.vocab_size:,}, and the model's has {target.vocab_size:,}"
    if config.aux_layers[-1] > len(target.layers):
        return f"it reads layer {config.aux_layers[-1]}, and the model has {len(target.layers)}"
    if decoder.hidden_size != target.hidden_size and not (config.has_embedding and config.has_lm_head):
        return f"it borrows the model's embedding or LM head, whose width is not its own {decoder.hidden_size}"
    return None


def _num_rows(shapes: Shapes, tensor: str) -> int:
    """Zero if there is no such tensor."""
    return next(iter(shapes.get(tensor, ())), 0)
