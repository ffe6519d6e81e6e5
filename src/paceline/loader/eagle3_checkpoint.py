"""An EAGLE-3 head before its weights are packed."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from paceline.backends.protocol import Backend, KvShape
from paceline.errors import ModelError
from paceline.loader.checkpoint import Checkpoint
from paceline.loader.source import ModelSource
from paceline.loader.weights import StoredWeights, open_any_weights
from paceline.models.eagle3_config import Eagle3Config, check_kind, parse_head, with_trained_rope_base


@dataclass(frozen=True)
class Eagle3Checkpoint:
    source: ModelSource
    stated: dict[str, Any]  # config.json
    config: Eagle3Config
    weights: StoredWeights
    token_ids: NDArray[np.int32]  # the target's, for each of the head's logits
    weight_format: str
    kv_shape: KvShape

    @classmethod
    def open(
        cls, source: ModelSource, target: Checkpoint, *, quantization: str, dtype: str, quiet: bool = False
    ) -> Self:
        stated = with_trained_rope_base(source.read_json("config.json") or {})
        check_kind(source.name, stated)
        weights = open_any_weights(source, quiet=quiet)
        config = parse_head(source.name, stated, weights.shapes, target.config)
        layer = config.layer
        weight_format = quantization if quantization != "none" else layer.dtype if dtype == "auto" else dtype
        kv_shape = KvShape(1, layer.kv_heads, layer.head_dim, target.kv_shape.format)
        return cls(source, stated, config, weights, _token_ids(source.name, config, weights), weight_format, kv_shape)

    def weight_bytes(self, backend: Backend) -> int:
        return sum(backend.linear_bytes(one.shape(self.weight_format)) for _, one in self.config.projections)


def _token_ids(name: str, config: Eagle3Config, weights: StoredWeights) -> NDArray[np.int32]:
    ids = torch.arange(config.draft_vocab_size)
    if config.draft_vocab_size != config.layer.vocab_size:
        ids += weights.whole("d2t").long()
    if ids.min() < 0 or ids.max() >= config.layer.vocab_size or len(set(ids.tolist())) < len(ids):
        raise ModelError(f"d2t of the head {name} does not map its tokens to distinct ones of the model; it is damaged")
    return ids.int().numpy()
