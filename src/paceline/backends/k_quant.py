"""Quantizes weights to Q4_K or Q5_K, with no calibration. csrc/kernels/k_quant.h is the same search for the CPU.

A group of 32 weights has evenly spaced levels: weight = scale * code - min. Levels that just span the group are rarely
the best. So the search rounds the weights with several slightly wider and narrower spacings, fits a scale and a
minimum to each set of codes by least squares, and keeps the fit with the least error. Large weights count for more in
that error, since the model depends on them more.

The scales and minima are then stored in 6 bits, as multiples of two float16 factors. Each is rounded up or down,
whichever gives the least error.
"""

from collections.abc import Iterable
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional

from paceline.backends.coded_formats import SUPERBLOCK, Decoded

_GROUP_SIZE = 32
_MAX_FIELD = 63
_STRETCHES = (-0.75, -0.5, -0.25, 0, 0.25, 0.5, 0.75, 1)  # added to the number of steps that span a group

_Levels = tuple[Tensor, Tensor]  # the groups' scales and minima


def quantize_k(weight: Tensor, bits: int) -> Decoded:
    """Quantizes [outputs, inputs], with the inputs padded to whole superblocks."""
    padded = functional.pad(weight.float(), (0, -weight.shape[1] % SUPERBLOCK))
    groups = _Groups(padded.view(len(weight), -1, SUPERBLOCK // _GROUP_SIZE, _GROUP_SIZE), 2**bits - 1)
    scale, minimum = _least_error((levels, groups.error(*levels)) for levels in groups.fits())
    scale_factor, min_factor = (
        (wanted.amax(2, keepdim=True) / _MAX_FIELD).clamp(max=torch.finfo(torch.float16).max).half().float()
        for wanted in (scale, minimum)
    )
    corners = product(_neighbours(scale, scale_factor), _neighbours(minimum, min_factor))
    scale, minimum = _least_error(
        (fields, groups.error(fields[0] * scale_factor, fields[1] * min_factor)) for fields in corners
    )
    return Decoded(
        codes=groups.codes(scale * scale_factor, minimum * min_factor).flatten(1).to(torch.uint8),
        scales=scale.flatten(1).to(torch.int8),
        mins=minimum.flatten(1).to(torch.uint8),
        factors=torch.cat([scale_factor, min_factor], 2).squeeze(3).half(),
    )


class _Groups:
    """Weights whose last axis is a group. Whatever belongs to a whole group has a last axis of length one."""

    def __init__(self, values: Tensor, max_code: int) -> None:
        self._values = values
        self._max_code = max_code
        self._importance = values.square().mean(-1, keepdim=True).sqrt() + values.abs()

    def codes(self, scale: Tensor, minimum: Tensor) -> Tensor:
        return ((self._values + minimum) * _reciprocal(scale)).clamp_(0, self._max_code).round_()

    def error(self, scale: Tensor, minimum: Tensor) -> Tensor:
        return self._sum((scale * self.codes(scale, minimum) - minimum - self._values).square_())

    def fits(self) -> Iterable[_Levels]:
        low = self._values.amin(-1, keepdim=True).clamp(max=0)
        span = self._values.amax(-1, keepdim=True).clamp(min=0) - low
        yield span / self._max_code, -low
        inverse_total = _reciprocal(self._importance.sum(-1, keepdim=True))
        mean_value = self._sum(self._values) * inverse_total
        for stretch in _STRETCHES:
            codes = self.codes(span / (self._max_code + stretch), -low)
            code_sum = self._sum(codes)
            mean_code = code_sum * inverse_total
            covariance = self._sum(codes * self._values) - code_sum * mean_value
            scale = (covariance * _reciprocal(self._sum(codes * codes) - code_sum * mean_code)).clamp(min=0)
            yield scale, (scale * mean_code - mean_value).clamp(min=0)

    def _sum(self, terms: Tensor) -> Tensor:
        return (self._importance * terms).sum(-1, keepdim=True)


def _reciprocal(x: Tensor) -> Tensor:
    """A group of zeros has no spacing, and gets codes of zero."""
    return torch.where(x > 1e-18, 1 / x, 0)


def _neighbours(wanted: Tensor, factor: Tensor) -> list[Tensor]:
    """The 6-bit multiples of `factor` below and above what is wanted."""
    return [(wanted * _reciprocal(factor) + half).clamp(0, _MAX_FIELD).round() for half in (-0.5, 0.5)]


def _least_error(candidates: Iterable[tuple[_Levels, Tensor]]) -> _Levels:
    """Chooses among pairs of levels and their errors, for each group."""
    all_levels, errors = zip(*candidates, strict=True)
    best = torch.cat(errors, -1).argmin(-1, keepdim=True)
    scales, minima = zip(*all_levels, strict=True)
    return torch.cat(scales, -1).gather(-1, best), torch.cat(minima, -1).gather(-1, best)
