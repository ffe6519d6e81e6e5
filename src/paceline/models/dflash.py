"""The DFlash head (arXiv 2602.06036): a few decoder layers that draft a whole block of tokens in one pass.

A block is the text's last token, the *anchor*, followed by mask tokens. Its rows attend to each other and to the text.
The layers never run over the text: each projects its keys and values straight from the target's hidden states.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from paceline.backends.handles import Activations
from paceline.backends.program import Outputs, Rows
from paceline.backends.segments import SegmentBatch
from paceline.errors import ModelError, OptionError
from paceline.models.config import parse_config
from paceline.models.draft_head import (
    LAYER_KEYS,
    DraftHead,
    HeadConfig,
    HeadWeights,
    Shapes,
    layer_numbers,
    layer_settings,
    num_rows,
)
from paceline.models.layers import DecoderLayer, SelfAttention
from paceline.models.spec import ModelSpec
from paceline.models.weight_loader import WeightProvider
from paceline.utils.checks import check_integer

_KEYS = [*LAYER_KEYS, "num_hidden_layers", "head_dim", "attention_bias", "layer_types", "sliding_window"]
_MAX_BLOCK_SIZE = 64
# Later variants of DFlash describe their changes in `dflash_config`, and would draft badly without them.
_KNOWN_SETTINGS = {"block_size", "mask_token_id", "target_layer_ids", "num_target_layers", "causal"}


@dataclass(frozen=True, kw_only=True)
class DFlashConfig(HeadConfig):
    block_size: int  # the most rows of a block
    mask_token_id: int
    # Whether each row predicts the token after its position, as in a language model. Otherwise a mask predicts the
    # token in its own place, and the anchor predicts nothing.
    samples_from_anchor: bool

    @property
    def max_depth(self) -> int:
        return self.block_size - 1 + self.samples_from_anchor

    def block_rows(self, depth: int) -> int:
        """The rows of a block that drafts `depth` tokens."""
        return depth + 1 - self.samples_from_anchor

    def weights(self, provider: WeightProvider) -> "DFlashWeights":
        return DFlashWeights(self, provider)


class DFlashWeights(HeadWeights):
    def __init__(self, config: DFlashConfig, weights: WeightProvider) -> None:
        super().__init__(config, weights)
        decoder = config.decoder
        self.hidden_norm = decoder.norm(weights, "hidden_norm")
        self.layers = [DecoderLayer(weights, decoder, i, f"layers.{i}.") for i in range(len(decoder.layers))]


class DFlashModel(DraftHead):
    config: DFlashConfig
    _weights: DFlashWeights

    def fuse(self, aux_hidden_states: Sequence[Activations]) -> Activations:
        ops, weights = self.backend, self._weights
        return ops.normalize(ops.linear(ops.join_columns(aux_hidden_states), weights.fc), weights.hidden_norm)

    def prefill(self, segments: SegmentBatch, hidden_states: Activations) -> None:
        self._program_runner.run(self._write_kv, self.kv_cache.plan(segments), [hidden_states], "prefill")

    def expand(self, segments: SegmentBatch, hidden_states: Activations | None = None) -> Sequence[Activations]:
        """Runs a block for each segment. A block takes no hidden states, and its KV is of no use afterwards."""
        return self._program_runner.run(self._denoise, self.kv_cache.plan(segments), variant="block").of_logit_rows

    def _warm_up_pass(self, segments: SegmentBatch, hidden_states: Activations) -> None:
        self.prefill(replace(segments, num_logit_rows=0 * segments.num_logit_rows), hidden_states)
        if segments.num_logit_rows.any():
            self.expand(segments)

    def _write_kv(self, rows: Rows, hidden_states: Activations) -> Outputs:
        context = self._context(self.backend, rows)
        for layer in self._weights.layers:
            assert isinstance(layer.attention, SelfAttention)
            layer.attention.write_kv(context, hidden_states)
        return Outputs([])

    def _denoise(self, rows: Rows) -> Outputs:
        ops, weights, context = self.backend, self._weights, self._context(self.backend, rows)
        hidden_states = ops.embed(self._embedding, rows.token_ids)
        if not self.config.has_embedding and (scale := self._target.spec.embedding_scale) != 1:
            hidden_states = ops.scale(hidden_states, scale)
        for layer in weights.layers:
            hidden_states = layer.forward(context, hidden_states, None)
        return Outputs([self._logits(ops, ops.take_rows(hidden_states, rows.logit_rows), weights.final_norm)])


def is_dflash(config_json: Mapping[str, Any]) -> bool:
    if "speculators_model_type" in config_json:
        return bool(config_json["speculators_model_type"] == "dflash")
    return "dflash_config" in config_json or "dflash" in str(config_json.get("architectures")).lower()


def parse_dflash_config(name: str, config_json: Mapping[str, Any], shapes: Shapes, target: ModelSpec) -> DFlashConfig:
    """Reads the authors' layout, which has most settings under `dflash_config`, or that of `speculators`."""
    own = config_json.get("dflash_config") or {}
    if not isinstance(own, dict):
        raise ModelError(f"dflash_config of {name} is not a JSON object; correct config.json")
    for key in sorted(key for key in own.keys() - _KNOWN_SETTINGS if own[key]):
        raise ModelError(f"the head {name} has dflash_config.{key}, which Paceline does not implement")
    settings = {**own, **{key: value for key, value in config_json.items() if value is not None}}
    decoder = _parse_decoder(name, config_json, settings)
    try:
        block_size = check_integer("block_size", settings.get("block_size"), 2, _MAX_BLOCK_SIZE)
        mask_token_id = check_integer("mask_token_id", settings.get("mask_token_id"), 0, decoder.vocab_size - 1)
    except OptionError as error:
        raise ModelError(f"the config of {name} is not valid ({error}); correct config.json") from None
    config = DFlashConfig(
        decoder=decoder,
        aux_layers=_aux_layers(name, settings, len(decoder.layers), len(target.layers)),
        target_hidden_size=target.hidden_size,
        draft_vocab_size=num_rows(shapes, "lm_head.weight") or decoder.vocab_size,
        has_embedding="embed_tokens.weight" in shapes,
        has_lm_head="lm_head.weight" in shapes,
        block_size=block_size,
        mask_token_id=mask_token_id,
        samples_from_anchor=settings.get("sample_from_anchor") is True,
    )
    config.check(name, "a DFlash head; DFlash2 and DSpark are not supported", config_json, shapes, target)
    return config


def _parse_decoder(name: str, config_json: Mapping[str, Any], settings: Mapping[str, Any]) -> ModelSpec:
    """The layers are Qwen3's, whatever the target's family. As in vLLM, only those with a window are causal."""
    layer_json = layer_settings(name, config_json, _KEYS)
    decoder = parse_config(
        name, layer_json | {"model_type": "qwen3", "use_sliding_window": "layer_types" in layer_json}
    )
    is_causal = settings.get("is_causal", settings.get("causal"))
    if is_causal is None and settings.get("sliding_window_non_causal"):
        is_causal = False
    layers = []
    for index, layer in enumerate(decoder.layers):
        has_window = "layer_types" in layer_json and layer_json["layer_types"][index] == "sliding_attention"
        attention = replace(
            decoder.attention_layers[index], is_causal=has_window if is_causal is None else bool(is_causal)
        )
        layers.append(replace(layer, attention=replace(attention, takes_external_kv=True)))
    return replace(decoder, layers=tuple(layers))


def _aux_layers(name: str, settings: Mapping[str, Any], num_layers: int, num_target_layers: int) -> tuple[int, ...]:
    """`speculators` numbers the layers by their inputs, and the authors by their outputs."""
    if (stated := settings.get("num_target_layers", num_target_layers)) != num_target_layers:
        raise ModelError(
            f"the head {name} does not fit this model: it is for one of {stated!r} layers, and the model has "
            f"{num_target_layers}; give a head that was trained for it"
        )
    for key, shift in ("aux_hidden_state_layer_ids", 0), ("target_layer_ids", 1):
        if key in settings:
            return layer_numbers(name, key, settings[key], shift)
    if num_layers == 1:
        return (num_target_layers // 2 + 1,)
    # The authors' default is evenly spaced, from the second layer to the third from the end.
    return tuple(round(1 + i * (num_target_layers - 4) / (num_layers - 1)) + 1 for i in range(num_layers))
