"""The CUDA back end's Activations: a tensor of any float dtype, or a result whose last step waits for its reader.

The reader knows which norm follows and which dtype it needs, so one kernel can do all three. The residual is float32.
"""

from dataclasses import dataclass, field
from typing import TypeAlias

import torch
from torch import Tensor

from paceline.backends.cuda.kernels.elementwise import (
    ExpertBiases,
    RmsNorm,
    Rounded,
    Update,
    add_and_norm,
    gate,
    rms_norm,
)
from paceline.backends.shapes import Activation


@dataclass(eq=False)
class Sum:
    """residual + update."""

    residual: Tensor | None
    update: Update | None  # None once it has been added to `residual`
    # Several matrices may read the same norm of it.
    _normed: dict[tuple[int, torch.dtype], Rounded] = field(default_factory=dict)

    def total(self) -> Tensor:
        if self.update:
            (self.residual, _), self.update = add_and_norm(self.residual, self.update, None, torch.float32), None
        assert self.residual is not None
        return self.residual

    def normed(self, norm: RmsNorm, dtype: torch.dtype) -> Rounded:
        if (key := (id(norm), dtype)) not in self._normed:
            normed = None
            if self.update and len(norm.weight) == self.update.values.shape[1]:
                (self.residual, normed), self.update = add_and_norm(self.residual, self.update, norm, dtype), None
            self._normed[key] = normed or rms_norm(self.total(), norm, dtype)
        return self._normed[key]


@dataclass(eq=False)
class Gated:
    """activation(gates, x)."""

    gates: Tensor
    x: Tensor
    activation: Activation
    biases: ExpertBiases | None = None  # of the gates and then of x


Values: TypeAlias = Tensor | Sum | Gated


def computed(x: Values) -> Tensor:
    """Returns the values in whichever dtype they have."""
    if isinstance(x, Gated):
        return rounded(x, None, x.x.dtype).values
    return x.total() if isinstance(x, Sum) else x


def in_float32(x: Values) -> Tensor:
    return rounded(x, None, torch.float32).values


def rounded(x: Values, norm: RmsNorm | None, dtype: torch.dtype) -> Rounded:
    """Returns rms_norm(x), or x if there is no norm, in `dtype`."""
    if isinstance(x, Sum) and norm:
        return x.normed(norm, dtype)
    if isinstance(x, Gated) and not norm:
        return gate(x.gates, x.x, x.activation, dtype, x.biases)
    values = computed(x)
    return Rounded(values) if not norm and values.dtype == dtype else rms_norm(values, norm, dtype)


def added(x: Values, residual: Values | None) -> Values:
    return x if residual is None else Sum(computed(residual), Update(computed(x)))
