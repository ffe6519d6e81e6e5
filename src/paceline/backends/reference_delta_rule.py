"""The reference back end's gated delta rule."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from paceline.backends.segments import NO_STATE, PAGE_TOKENS, Recurrence, Segment
from paceline.backends.shapes import DeltaNetShape


@dataclass(frozen=True)
class DeltaNet:
    shape: DeltaNetShape
    conv: Tensor  # [channels, conv_width]
    decay_rates: Tensor
    decay_biases: Tensor

    def run(self, x: Tensor, segment: Segment, recurrence: Recurrence, cache: Tensor, states: Tensor) -> Tensor:
        """Implements `ModelOps.delta_rule` for one segment. `cache` and `states` have only this layer's part."""
        first_row, tree_start = segment.seq_len - len(x), segment.seq_len - len(segment.parents)

        def inputs_of(slot: int) -> Tensor:
            return cache[segment.pages[0, 0, slot // PAGE_TOKENS], 0, 0, slot % PAGE_TOKENS]

        def before(slot: int) -> int:
            return slot - 1 if slot < tree_start else tree_start + segment.parents[slot - tree_start]

        largest = torch.finfo(cache.dtype).max
        for slot, row in enumerate(x, first_row):
            inputs_of(slot).copy_(row.clamp(-largest, largest))
        start = min(recurrence.start, first_row, tree_start)
        after = {start - 1: torch.zeros_like(states[0]) if recurrence.source == NO_STATE else states[recurrence.source]}
        outputs = []
        for slot in range(start, segment.seq_len):
            taps = [slot]
            while len(taps) < self.shape.conv_width and before(taps[0]) >= 0:
                taps.insert(0, before(taps[0]))
            after[slot], output = self._step(after[before(slot)], torch.stack(list(map(inputs_of, taps))).float())
            outputs.append(output)
            if slot < tree_start:
                del after[slot - 1]
                if slot + 1 in recurrence.saves:
                    states[recurrence.saves[slot + 1]] = after[slot]
        return torch.stack(outputs[-len(x) :])

    def _step(self, state: Tensor, recent: Tensor) -> tuple[Tensor, Tensor]:
        """`recent` has the inputs of the token and of those just before it, the oldest first."""
        shape, channels = self.shape, len(self.conv)
        mixed = functional.silu((recent[:, :channels] * self.conv.T[-len(recent) :]).sum(0))
        key_width = shape.num_key_heads * shape.key_dim
        pairs = mixed[: 2 * key_width].view(2, shape.num_key_heads, shape.key_dim)
        pairs = pairs * torch.rsqrt(pairs.square().sum(-1, keepdim=True) + 1e-6)
        query, key = pairs.repeat_interleave(shape.num_value_heads // shape.num_key_heads, 1)[..., None]
        value = mixed[2 * key_width :].view(shape.num_value_heads, 1, shape.value_dim)
        beta, time = recent[-1, channels:].chunk(2)
        state = state * torch.exp(-self.decay_rates * functional.softplus(time + self.decay_biases))[:, None, None]
        state = state + key * (value - key.mT @ state) * beta.sigmoid()[:, None, None]
        return state, (query.mT @ state).flatten() * shape.key_dim**-0.5
