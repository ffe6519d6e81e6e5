"""The descriptions of layers and of KV that a model gives to a back end."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch

# What joins a gate and its up projection. The first three give activation(gate) * up, and gelu_tanh is
# gelu_pytorch_tanh in transformers. clamped_swiglu gives gate * sigmoid(SWIGLU_ALPHA * gate) * (up + 1), once the gate
# is clamped to SWIGLU_LIMIT from above, and the up projection from both sides.
Activation = Literal["silu", "gelu_tanh", "sigmoid", "clamped_swiglu"]
SWIGLU_ALPHA, SWIGLU_LIMIT = 1.702, 7.0  # as in csrc/kernels/elementwise.h

NO_INPUT = -1  # marks a stored column that another rank multiplies


def default_attention_scale(head_dim: int) -> float:
    """Returns 1 / sqrt(head_dim), with each step rounded to float32. Rounding it otherwise would change logits."""
    return float(np.float32(1) / np.sqrt(np.float32(head_dim)))


@dataclass(frozen=True)
class LinearShape:
    """The size and storage of one weight matrix."""

    outputs: int
    inputs: int
    format: str  # one of WEIGHT_FORMATS or CODED_FORMATS, or one that `Traits` allows
    # If set, the matrix is gated: the first half of its outputs are gates, and the second half their up projections.
    activation: Activation | None = None
    # The input that each stored column multiplies, or NO_INPUT. Without this, column i multiplies input i. A coded
    # matrix needs it if GPTQ's act-order has shuffled its groups, or if a shard begins inside a block and keeps the
    # whole of that block.
    columns: NDArray[np.int32] | None = None
    # A gated matrix's second half, if that is stored differently. `format` and `columns` are then the first half's.
    up: LinearShape | None = None
    is_embedding: bool = False  # whether `embed` reads it
    is_lm_head: bool = False  # whether its results are logits

    @property
    def is_multiplied(self) -> bool:
        return self.is_lm_head or not self.is_embedding

    @property
    def stored_inputs(self) -> int:
        return self.inputs if self.columns is None else len(self.columns)


class LinearSource(NamedTuple):
    """The arguments of `ModelOps.new_linear`."""

    shape: LinearShape
    rows: Iterable[torch.Tensor]
    bias: torch.Tensor | None


@dataclass(frozen=True)
class Routing:
    """How a mixture of experts weighs its experts: by a softmax over the router's logits, then top-k."""

    active: int  # the number of experts for each token
    renormalizes: bool  # whether the chosen experts' weights are scaled to sum to one


@dataclass(frozen=True)
class KvShape:
    """The shape of one KV cache group: layers that store KV alike and share page numbers."""

    num_layers: int
    num_kv_heads: int
    head_dim: int
    format: str  # see kv_formats.py
    holds_inputs: bool = False  # Recurrent layers keep no keys and values, but one row of `head_dim` inputs a token.


@dataclass(frozen=True, kw_only=True)
class DeltaNetShape:
    """The sizes of a gated delta-net layer. Consecutive value heads share a key head."""

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    @property
    def num_channels(self) -> int:
        """The queries, keys and values, which go through the convolution."""
        return 2 * self.num_key_heads * self.key_dim + self.num_value_heads * self.value_dim

    @property
    def input_width(self) -> int:
        return self.num_channels + 2 * self.num_value_heads


@dataclass(frozen=True)
class Rope:
    """A rotary position embedding in the GPT-NeoX style, with any context scaling already in its frequencies."""

    # Radians per position, for each pair (i, i + len(frequencies)). The rest of a head is not rotated.
    frequencies: tuple[float, ...]
    scale: float = 1.0  # multiplies the cosines and sines, as YaRN's attention factor does
    # As in Llama 4, a query is multiplied by 1 + query_growth * ln(1 + position // query_interval).
    query_growth: float = 0.0
    query_interval: int = 1
