"""A head in training: new, or taken from one that exists, and what is published of it."""

import copy
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from paceline.loader.checkpoint import Checkpoint
from paceline.loader.eagle3_checkpoint import Eagle3Checkpoint
from paceline.loader.weights import StoredWeights
from paceline.models.config import ModelConfig, parse_config
from paceline.models.eagle3_config import (
    AUX_LAYERS_KEY,
    FORMAT_VERSION,
    NESTED_LAYER,
    Eagle3Config,
    default_aux_layers,
    parse_head,
)
from paceline.training.dataset import Dataset
from paceline.training.network import initial_tensors
from paceline.training.trainer import Teacher

_KV_WIDTH = 1024  # the new token passes through the values, so fewer KV heads than this would choke it
_ROPE_BASE = 10_000.0


@dataclass(frozen=True)
class TargetTables:
    embedding: Tensor
    teacher: Teacher

    @classmethod
    def read(cls, config: ModelConfig, weights: StoredWeights, device: torch.device) -> Self:
        def table(name: str) -> Tensor:
            return torch.cat(list(weights.matrix(f"{name}.weight", config.vocab_size, config.hidden_size))).to(device)

        embedding = table("model.embed_tokens")
        norm = weights.vector("model.norm.weight", config.hidden_size).float().to(device)
        lm_head = embedding if config.tied_embeddings else table("lm_head")
        return cls(embedding, Teacher(norm, config.norm_epsilon, lm_head))


@dataclass(frozen=True)
class Draft:
    stated: dict[str, Any]  # config.json
    tensors: dict[str, Tensor]  # as they are published, but with `fc` for scaled features
    token_ids: Tensor
    feature_scale: Tensor

    @classmethod
    def new(
        cls, target: Checkpoint, teacher: Teacher, dataset: Dataset, context: int, vocab_size: int | None, seed: int
    ) -> Self:
        token_ids = dataset.frequent_tokens(target.config.vocab_size, vocab_size)
        stated = _new_config(target.config, len(token_ids), context) | _mark(target)
        layer = parse_config("the new head", stated | {"architectures": None})
        config = Eagle3Config(
            layer, "midlayer.", tuple(stated[AUX_LAYERS_KEY]), layer.hidden_size, len(token_ids), False, True
        )
        tensors = initial_tensors(config, teacher.norm, seed) | {"lm_head.weight": teacher.lm_head[token_ids]}
        return cls(stated, tensors, token_ids, _feature_scale(config, dataset))

    @classmethod
    def from_head(cls, head: Eagle3Checkpoint, target: Checkpoint, dataset: Dataset, context: int) -> Self:
        tensors = {name: head.weights.whole(name).float() for name in head.config.shapes}
        scale = _feature_scale(head.config, dataset)
        tensors["fc.weight"] /= scale
        stated = _stretched(head.stated, head.config.layer, context) | _mark(target)
        return cls(stated, tensors, torch.from_numpy(head.token_ids).long(), scale)

    def to(self, device: torch.device) -> "Draft":
        tensors = {name: tensor.to(device) for name, tensor in self.tensors.items()}
        return Draft(self.stated, tensors, self.token_ids, self.feature_scale.to(device))

    def config(self, target: ModelConfig) -> Eagle3Config:
        shapes = {name: list(tensor.shape) for name, tensor in self.tensors.items()}
        return parse_head("in training", self.stated, shapes | {"d2t": [len(self.token_ids)]}, target)

    def published(self, config: Eagle3Config) -> dict[str, Tensor]:
        tensors = self.tensors | {"fc.weight": self.tensors["fc.weight"] * self.feature_scale}
        tensors = {name: tensor.detach().to(getattr(torch, config.layer.dtype)) for name, tensor in tensors.items()}
        in_draft = torch.zeros(config.layer.vocab_size, dtype=torch.bool).index_fill_(0, self.token_ids, True)
        return tensors | {"d2t": self.token_ids - torch.arange(len(self.token_ids)), "t2d": in_draft}


def _mark(target: Checkpoint) -> dict[str, Any]:
    """A local folder's path is the user's own business, and a head is often uploaded."""
    return {"paceline": {"version": FORMAT_VERSION, "target": target.source.name if target.source.on_hub else None}}


def _new_config(target: ModelConfig, draft_vocab_size: int, context: int) -> dict[str, Any]:
    least = min(target.heads, -(-_KV_WIDTH // target.head_dim))
    stated = {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "hidden_size": target.hidden_size,
        "intermediate_size": target.intermediate,
        "num_attention_heads": target.heads,
        "num_key_value_heads": next(count for count in range(least, target.heads + 1) if target.heads % count == 0),
        "head_dim": target.head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": target.norm_epsilon,
        "rope_theta": _ROPE_BASE,
        "max_position_embeddings": context,
        "vocab_size": target.vocab_size,
        "draft_vocab_size": draft_vocab_size,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
    }
    return stated | {AUX_LAYERS_KEY: list(default_aux_layers(target.layers))}


def _stretched(stated: dict[str, Any], layer: ModelConfig, context: int) -> dict[str, Any]:
    """With YaRN over the length that the head was first trained for, unless its rope is stretched in another way."""
    stated = copy.deepcopy(stated)
    if context > layer.max_model_len:
        section = stated.get(NESTED_LAYER, stated)
        key = "rope_parameters" if section.get("rope_parameters") else "rope_scaling"
        rope = section.get(key) or {}
        if rope.get("rope_type", rope.get("type", "default")) in ("default", "yarn"):
            original = rope.get("original_max_position_embeddings") or layer.max_model_len
            yarn = {"rope_type": "yarn", "factor": context / original, "original_max_position_embeddings": original}
            section[key] = yarn | ({"rope_theta": rope["rope_theta"]} if "rope_theta" in rope else {})
        section["max_position_embeddings"] = context
        for sliding in "sliding_window", "use_sliding_window", "layer_types":
            section.pop(sliding, None)
    return stated


def _feature_scale(config: Eagle3Config, dataset: Dataset) -> Tensor:
    if config.fc_norm or config.norm_before_fc:
        return torch.ones(config.feature_width)
    sizes = dataset.feature_sizes()[: config.feature_width]
    return 1 / (sizes + 1e-3 * sizes.median() + 1e-12)
