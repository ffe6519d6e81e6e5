"""The EAGLE-3 head in torch, unrolled over several draft tokens as in drafting (the paper's training-time test)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from paceline.models.eagle3_config import Eagle3Config

# These stay the target's, which has learned rare tokens better than a short run could.
FROZEN = ("embed_tokens.weight", "lm_head.weight")
# Training soon outgrows small random weights, whereas it would have to unlearn large ones.
_INITIAL_GAINS = {"fc": 0.1, "o_proj": 0.4, "down_proj": 0.0, "norm": 0.3}


@dataclass
class Network:
    """The differentiable forward pass of an EAGLE-3 head, as a function of `tensors`."""

    config: Eagle3Config
    tensors: dict[str, Tensor]  # by their exported names, always including the embedding and the LM head
    # The columns of the auxiliary hidden states differ by orders of magnitude, so they are multiplied by this scale
    # before `fc`. The export folds the scale into `fc.weight`.
    feature_scale: Tensor

    @property
    def parameters(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.tensors.items() if name not in FROZEN}

    def unroll(self, aux_hidden_states: Tensor, tokens: Tensor, start: int, depth: int) -> Iterator[Tensor]:
        """Yields the logits of the rows from `start` on, once for each level of the draft.

        Row t begins with the auxiliary hidden states of token t. At level k it takes token t + 1 + k as input, and has
        position t + k. It attends to the level-0 keys of rows 0 to t, and to its own keys from levels 1 to k.
        The rows before `start` only supply keys and values at level 0.
        """
        config = self.config
        prefix = config.prefix
        end = len(aux_hidden_states)
        cos, sin = self._rope_tables(end + depth, aux_hidden_states.device)
        causal_mask = aux_hidden_states.new_full((end - start, end), -math.inf, dtype=torch.float32).triu(start + 1)
        keys: list[Tensor] = []
        values: list[Tensor] = []
        state = self._fuse(aux_hidden_states)
        for level in range(depth):
            kv_start = 0 if level == 0 else start
            embedded = self.tensors["embed_tokens.weight"][tokens[kv_start + 1 + level : end + 1 + level]]
            normed = self._norm(state, prefix + "hidden_norm")
            inputs = torch.cat([self._norm(embedded, prefix + "input_layernorm"), normed], dim=1)
            positions = slice(kv_start + level, end + level)
            keys.append(_apply_rope(self._project_heads(inputs, "k"), cos[positions], sin[positions]))
            values.append(self._project_heads(inputs, "v"))

            inputs = inputs[start - kv_start :]
            residual = (normed if config.norm_before_residual else state)[start - kv_start :]
            positions = slice(start + level, end + level)
            queries = _apply_rope(self._project_heads(inputs, "q"), cos[positions], sin[positions])
            state = residual + self._linear(_attend(queries, keys, values, causal_mask), prefix + "self_attn.o_proj")
            state = state + self._mlp(self._norm(state, prefix + "post_attention_layernorm"))
            output = self._norm(state, "norm")
            yield self._linear(output, "lm_head")
            if config.norm_output:
                state = output

    def _fuse(self, aux_hidden_states: Tensor) -> Tensor:
        """Projects the auxiliary hidden states of several target layers to one hidden state."""
        if self.config.fc_norm:
            parts = aux_hidden_states.chunk(len(self.config.aux_layers), dim=1)
            aux_hidden_states = torch.cat(
                [self._norm(part, f"fc_norm.{index}") for index, part in enumerate(parts)], dim=1
            )
        if self.config.norm_before_fc:
            aux_hidden_states = self._norm(aux_hidden_states, "input_norm")
        return self._linear(aux_hidden_states * self.feature_scale, "fc").float()

    def _project_heads(self, inputs: Tensor, kind: str) -> Tensor:
        """Returns the "q", "k" or "v" projection, as [heads, rows, head_dim]."""
        name = f"{self.config.prefix}self_attn.{kind}"
        attention = self.config.attention
        heads = self._linear(inputs, f"{name}_proj").view(len(inputs), -1, attention.head_dim).transpose(0, 1)
        return self._norm(heads, f"{name}_norm") if attention.qk_norm and kind != "v" else heads

    def _mlp(self, inputs: Tensor) -> Tensor:
        name = f"{self.config.prefix}mlp"
        gate = self._linear(inputs, f"{name}.gate_proj")
        up = self._linear(inputs, f"{name}.up_proj")
        return self._linear(functional.silu(gate) * up, f"{name}.down_proj")

    def _linear(self, inputs: Tensor, name: str) -> Tensor:
        return functional.linear(inputs, self.tensors[f"{name}.weight"], self.tensors.get(f"{name}.bias"))

    def _norm(self, inputs: Tensor, name: str) -> Tensor:
        weight = self.tensors[f"{name}.weight"]
        return functional.rms_norm(inputs.float(), weight.shape, weight, self.config.decoder.norm_epsilon)

    def _rope_tables(self, num_positions: int, device: torch.device) -> tuple[Tensor, Tensor]:
        rope = self.config.attention.rope
        assert rope is not None
        angles = torch.arange(num_positions, device=device)[:, None] * torch.tensor(rope.frequencies, device=device)
        return angles.cos() * rope.scale, angles.sin() * rope.scale


def initial_tensors(config: Eagle3Config, target_norm: Tensor, seed: int) -> dict[str, Tensor]:
    """Returns the random starting value of every tensor that is not in `FROZEN`."""
    rng = torch.Generator().manual_seed(seed)
    attention, hidden_size = config.attention, config.decoder.hidden_size
    tensors = {}
    for name, shape in config.shapes.items():
        if name not in FROZEN:
            initial = torch.randn(shape, generator=rng) / math.sqrt(shape[1]) if shape[1:] else torch.ones(shape)
            tensors[name] = initial * _INITIAL_GAINS.get(name.split(".")[-2], 1.0)
    tensors["norm.weight"] *= target_norm.cpu()
    # The input token reaches the residual stream only through attention. So most attention heads start with their
    # query equal to their key, which makes a row attend to itself, and with values that carry only the embedding.
    num_self_attending = math.ceil(attention.num_kv_heads * 2 / 3)
    by_kv_head = (attention.num_kv_heads, -1, attention.head_dim, 2 * hidden_size)
    queries, keys, values = (tensors[f"{config.prefix}self_attn.{kind}_proj.weight"].view(by_kv_head) for kind in "qkv")
    queries[:num_self_attending] = keys[:num_self_attending]
    values[:num_self_attending, ..., hidden_size:] = 0
    return tensors


def _attend(queries: Tensor, keys: list[Tensor], values: list[Tensor], causal_mask: Tensor) -> Tensor:
    """Computes the attention that `Network.unroll` describes. `keys` and `values` have an entry for each level.

    A fused kernel would score the later levels' keys for every row, and then mask all but one of them.
    """
    kv_heads, length, head_dim = keys[0].shape
    grouped = torch.unflatten(queries / math.sqrt(head_dim), 0, (kv_heads, -1))  # [kv_heads, group, rows, head_dim]
    context_scores = (grouped.flatten(1, 2) @ keys[0].mT).view(*grouped.shape[:3], length)
    self_scores = [(grouped * key[:, None]).sum(-1, keepdim=True).to(context_scores.dtype) for key in keys[1:]]
    weights = torch.cat([context_scores + causal_mask.to(context_scores.dtype), *self_scores], dim=-1).softmax(-1)
    attended = (weights[..., :length].flatten(1, 2) @ values[0]).view(grouped.shape)
    for column, value in enumerate(values[1:], length):
        attended = attended + weights[..., column, None] * value[:, None]
    return attended.flatten(0, 1).transpose(0, 1).flatten(1)


def _apply_rope(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
