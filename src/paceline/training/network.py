"""The head in torch, unrolled over several steps as it will be when it drafts (EAGLE-3's training-time test)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from paceline.models.eagle3_config import Eagle3Config

FROZEN = ("embed_tokens.weight", "lm_head.weight")  # the target's tables know rare tokens better than a short run can
# A random start that is small is soon outgrown, where a large one would have to be unlearned.
_INITIAL_GAINS = {"fc": 0.1, "o_proj": 0.4, "down_proj": 0.0, "norm": 0.3}


@dataclass
class Network:
    config: Eagle3Config
    tensors: dict[str, Tensor]  # by their published names, with both tables
    # Features differ in size by orders of magnitude, so `fc` is trained on scaled ones. The scale is folded in later.
    feature_scale: Tensor

    @property
    def trained(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.tensors.items() if name not in FROZEN}

    def unroll(self, features: Tensor, tokens: Tensor, first: int, steps: int) -> Iterator[Tensor]:
        """Each step's logits for the rows from `first` on; those before give only keys and values.

        Row t has the feature of token t. In step k it takes token t + 1 + k and sits at position t + k. It sees step
        0's keys up to its own, and its own keys from the later steps.
        """
        config, layer, end = self.config, self.config.prefix, len(features)
        cos, sin = self._angles(end + steps, features.device)
        unseen = features.new_full((end - first, end), -math.inf, dtype=torch.float32).triu(first + 1)
        keys, values, state, start = [], [], self._fuse(features), 0
        for step in range(steps):
            embedded = self.tensors["embed_tokens.weight"][tokens[start + 1 + step : end + 1 + step]]
            normed = self._norm(state, layer + "hidden_norm")
            inputs = torch.cat([self._norm(embedded, layer + "input_layernorm"), normed], dim=1)
            keys.append(
                _rotate(self._heads(inputs, "k"), cos[start + step : end + step], sin[start + step : end + step])
            )
            values.append(self._heads(inputs, "v"))
            inputs, state = inputs[first - start :], (normed if config.norm_before_residual else state)[first - start :]
            queries = _rotate(self._heads(inputs, "q"), cos[first + step : end + step], sin[first + step : end + step])
            state = state + self._linear(_attend(queries, keys, values, unseen), layer + "self_attn.o_proj")
            state = state + self._mlp(self._norm(state, layer + "post_attention_layernorm"))
            output = self._norm(state, "norm")
            yield self._linear(output, "lm_head")
            state, start = output if config.norm_output else state, first

    def _fuse(self, features: Tensor) -> Tensor:
        if self.config.fc_norm:
            parts = features.chunk(len(self.config.aux_layers), dim=1)
            features = torch.cat([self._norm(part, f"fc_norm.{index}") for index, part in enumerate(parts)], dim=1)
        if self.config.norm_before_fc:
            features = self._norm(features, "input_norm")
        return self._linear(features * self.feature_scale, "fc").float()

    def _heads(self, inputs: Tensor, kind: str) -> Tensor:
        """[heads, rows, head_dim]"""
        name, layer = f"{self.config.prefix}self_attn.{kind}", self.config.layer
        heads = self._linear(inputs, f"{name}_proj").view(len(inputs), -1, layer.head_dim).transpose(0, 1)
        return self._norm(heads, f"{name}_norm") if layer.qk_norm and kind != "v" else heads

    def _mlp(self, inputs: Tensor) -> Tensor:
        name = f"{self.config.prefix}mlp"
        gate, up = self._linear(inputs, f"{name}.gate_proj"), self._linear(inputs, f"{name}.up_proj")
        return self._linear(functional.silu(gate) * up, f"{name}.down_proj")

    def _linear(self, inputs: Tensor, name: str) -> Tensor:
        return functional.linear(inputs, self.tensors[f"{name}.weight"], self.tensors.get(f"{name}.bias"))

    def _norm(self, inputs: Tensor, name: str) -> Tensor:
        weight = self.tensors[f"{name}.weight"]
        return functional.rms_norm(inputs.float(), weight.shape, weight, self.config.layer.norm_epsilon)

    def _angles(self, positions: int, device: torch.device) -> tuple[Tensor, Tensor]:
        rope = self.config.layer.rope
        angles = torch.arange(positions, device=device)[:, None] * torch.tensor(rope.frequencies, device=device)
        return angles.cos() * rope.scale, angles.sin() * rope.scale


def initial_tensors(config: Eagle3Config, target_norm: Tensor, seed: int) -> dict[str, Tensor]:
    """All but the tables."""
    chance, layer, tensors = torch.Generator().manual_seed(seed), config.layer, {}
    for name, shape in config.shapes.items():
        if name not in FROZEN:
            start = torch.randn(shape, generator=chance) / math.sqrt(shape[1]) if shape[1:] else torch.ones(shape)
            tensors[name] = start * _INITIAL_GAINS.get(name.split(".")[-2], 1.0)
    tensors["norm.weight"] *= target_norm.cpu()
    # The new token reaches the state only through attention, so most heads start out passing on their own row's.
    by_kv_head, selfish = (layer.kv_heads, -1, layer.head_dim, 2 * layer.hidden_size), math.ceil(layer.kv_heads * 2 / 3)
    queries, keys, values = (tensors[f"{config.prefix}self_attn.{one}_proj.weight"].view(by_kv_head) for one in "qkv")
    queries[:selfish] = keys[:selfish]
    values[:selfish, ..., layer.hidden_size :] = 0
    return tensors


def _attend(queries: Tensor, keys: list[Tensor], values: list[Tensor], unseen: Tensor) -> Tensor:
    """Spelled out, since a fused kernel would score the later steps' keys for every row and then mask all but one."""
    kv_heads, length, head_dim = keys[0].shape
    grouped = torch.unflatten(queries / math.sqrt(head_dim), 0, (kv_heads, -1))  # [kv_heads, group, rows, head_dim]
    earlier = (grouped.flatten(1, 2) @ keys[0].mT).view(*grouped.shape[:3], length)
    own = [(grouped * key[:, None]).sum(-1, keepdim=True).to(earlier.dtype) for key in keys[1:]]
    weights = torch.cat([earlier + unseen.to(earlier.dtype), *own], dim=-1).softmax(-1)
    attended = (weights[..., :length].flatten(1, 2) @ values[0]).view(grouped.shape)
    for column, value in enumerate(values[1:], length):
        attended = attended + weights[..., column, None] * value[:, None]
    return attended.flatten(0, 1).transpose(0, 1).flatten(1)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
