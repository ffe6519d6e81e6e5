"""Sampling on the device. Only the winners come back."""

import math
from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from paceline.backends.cuda.device import Device
from paceline.backends.cuda.kernels.sampling import noisy_scores
from paceline.backends.protocol import Ranking, SampleSpec

_SPREADS = 10  # how far behind the winner a token may be


def sample(
    device: Device, logits: Tensor, vocab_size: int, sample_specs: Sequence[SampleSpec], count: int, spread: float
) -> list[Ranking]:
    rows: Sequence[int] = [sample_spec.row for sample_spec in sample_specs]
    floors, is_filtered = None, any(map(_is_filtered, sample_specs))
    if is_filtered or any(
        sample_spec.bias or sample_spec.repeated or sample_spec.penalties or sample_spec.allowed
        for sample_spec in sample_specs
    ):
        logits, rows = (
            _edited(device, logits[:, :vocab_size][device.upload(np.array(rows))], sample_specs),
            range(len(sample_specs)),
        )
        floors = _floors(device, logits, sample_specs) if is_filtered else None
    settings = [
        (row, sample_spec.temperature, sample_spec.noise_key % 2**32, sample_spec.noise_key >> 32)
        for row, sample_spec in zip(rows, sample_specs, strict=True)
    ]
    scores = noisy_scores(logits, vocab_size, device.upload(np.array(settings, np.float64)), floors)
    if spread == 0:
        best, tokens = scores.max(1, keepdim=True)
        shares = best - best + 1  # NaN where the winner is not finite
    else:
        best, tokens = scores.topk(min(count, vocab_size))
        mass = torch.nn.functional.threshold((scores - best[:, :1]) / spread, -_SPREADS, -math.inf).exp_()
        shares = mass.gather(1, tokens) / mass.sum(1, keepdim=True)
    found = device.download(torch.stack([tokens, shares], dim=2)).tolist()  # a token is exact in float32
    return [[(int(token), share) for token, share in ranking if share > 0] for ranking in found]


def _is_filtered(sample_spec: SampleSpec) -> bool:
    return sample_spec.temperature > 0 and (sample_spec.top_k > 0 or sample_spec.top_p < 1 or sample_spec.min_p > 0)


def _edited(device: Device, logits: Tensor, sample_specs: Sequence[SampleSpec]) -> Tensor:
    """Changes `logits`, which has a row for each draw."""
    flat, vocab_size = logits.view(-1), logits.shape[1]

    def places(tokens: Sequence[Iterable[int]]) -> Tensor:
        parts = [np.fromiter(own, np.int64) + row * vocab_size for row, own in enumerate(tokens)]
        return device.upload(np.concatenate(parts))

    def values(numbers: Iterable[Iterable[float]]) -> Tensor:
        return device.upload(np.fromiter(chain.from_iterable(numbers), np.float32))

    if any(sample_spec.bias for sample_spec in sample_specs):
        flat.index_add_(
            0,
            places([sample_spec.bias for sample_spec in sample_specs]),
            values(sample_spec.bias.values() for sample_spec in sample_specs),
        )
    if any(sample_spec.repeated for sample_spec in sample_specs):
        repeated = places([sample_spec.repeated for sample_spec in sample_specs])
        old, penalty = (
            flat[repeated],
            values([sample_spec.repetition_penalty] * len(sample_spec.repeated) for sample_spec in sample_specs),
        )
        flat.index_copy_(0, repeated, torch.where(old > 0, old / penalty, old * penalty))
    if any(sample_spec.penalties for sample_spec in sample_specs):
        penalties = values(sample_spec.penalties.values() for sample_spec in sample_specs)
        flat.index_add_(0, places([sample_spec.penalties for sample_spec in sample_specs]), penalties, alpha=-1)
    if any(sample_spec.allowed for sample_spec in sample_specs):
        size = -(-vocab_size // 8)
        masks = bytearray().join(
            (sample_spec.allowed or b"\xff" * size)[:size].ljust(size, b"\0") for sample_spec in sample_specs
        )
        packed = device.upload(np.frombuffer(masks, np.uint8)).view(len(sample_specs), size, 1)
        bits = (packed >> torch.arange(8, dtype=torch.uint8, device=device.torch)) & 1
        logits.masked_fill_(bits.flatten(1)[:, :vocab_size] == 0, -math.inf)
    return logits.nan_to_num_(-math.inf, math.inf, -math.inf)


def _floors(device: Device, logits: Tensor, sample_specs: Sequence[SampleSpec]) -> Tensor:
    """The least logit that passes each draw's filters. Only top_p with no top_k has a whole row sorted."""
    is_wide = np.array([_is_filtered(one) and one.top_p < 1 and not one.top_k for one in sample_specs])
    if is_wide.any() and not is_wide.all():
        floors = logits.new_empty((len(sample_specs), 1))
        for rows in np.flatnonzero(is_wide), np.flatnonzero(~is_wide):
            places = device.upload(rows)
            floors.index_copy_(0, places, _floors(device, logits[places], [sample_specs[row] for row in rows.tolist()]))
        return floors
    vocab_size = logits.shape[1]
    settings = [
        (max(one.temperature, 1e-30), one.min_p, min(one.top_k, vocab_size), one.top_p)
        if _is_filtered(one)
        else (1, 0, 0, 1)
        for one in sample_specs
    ]
    temperature, min_p, top_k, top_p = device.upload(np.array(settings, np.float32)).split(1, dim=1)  # type: ignore[no-untyped-call]
    ordered = logits.topk(max(k or (vocab_size if p < 1 else 1) for _, _, k, p in settings)).values
    by_rank = torch.where(top_k > 0, ordered.gather(1, (top_k.long() - 1).clamp(min=0)), -math.inf)
    floors = torch.maximum(ordered[:, :1] + temperature * min_p.log(), by_rank)
    cumulative = (((ordered - ordered[:, :1]) / temperature).exp() * (ordered >= floors)).cumsum(1)
    last = (cumulative < top_p * cumulative[:, -1:]).sum(1, keepdim=True)
    return torch.where(top_p < 1, torch.maximum(floors, ordered.gather(1, last)), floors)
