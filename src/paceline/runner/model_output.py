"""What a forward pass returns. The engine's stages name it, and most of them need no torch."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from paceline.backends.handles import Activations
from paceline.kv_cache.partial.protocol import Blocks


class ModelOutput(NamedTuple):
    logits: Activations
    aux_hidden_states: Sequence[Activations]
    # Takes a segment's index, and waits for its blocks: [num_layers, KV heads of all ranks, count].
    retrieved_blocks: Callable[[int], Blocks]
