"""Sampling on the device. Only the best tokens are copied to the host, never the logits."""

import math
from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from paceline.backends.cuda.device import Device
from paceline.backends.cuda.kernels.sampling import noisy_scores
from paceline.backends.protocol import Ranking, SampleSpec

_MAX_SPREADS_BEHIND = 10  # a token further behind the winner is left out of a ranking


def sample(
    device: Device, logits: Tensor, vocab_size: int, specs: Sequence[SampleSpec], count: int, spread: float
) -> list[Ranking]:
    """Implements Backend.sample."""
    rows: Sequence[int] = [spec.row for spec in specs]
    floors = None
    any_filtered = any(map(_is_filtered, specs))
    if any_filtered or any(spec.bias or spec.repeated or spec.penalties or spec.allowed for spec in specs):
        logits = _apply_edits(device, logits[:, :vocab_size][device.upload(np.array(rows))], specs)
        rows = range(len(specs))
        if any_filtered:
            floors = _floors(device, logits, specs)
    settings = [
        (row, spec.temperature, spec.noise_key % 2**32, spec.noise_key >> 32)
        for row, spec in zip(rows, specs, strict=True)
    ]
    scores = noisy_scores(logits, vocab_size, device.upload(np.array(settings, np.float64)), floors)
    if spread == 0:
        best, tokens = scores.max(1, keepdim=True)
        probs = best - best + 1  # NaN where the winner is not finite
    else:
        best, tokens = scores.topk(min(count, vocab_size))
        mass = torch.nn.functional.threshold((scores - best[:, :1]) / spread, -_MAX_SPREADS_BEHIND, -math.inf).exp_()
        probs = mass.gather(1, tokens) / mass.sum(1, keepdim=True)
    rankings = device.download(torch.stack([tokens, probs], dim=2)).tolist()  # float32 holds a token id exactly
    return [[(int(token), prob) for token, prob in ranking if prob > 0] for ranking in rankings]


def _is_filtered(spec: SampleSpec) -> bool:
    return spec.temperature > 0 and (spec.top_k > 0 or spec.top_p < 1 or spec.min_p > 0)


def _apply_edits(device: Device, logits: Tensor, specs: Sequence[SampleSpec]) -> Tensor:
    """Applies biases, penalties and masks in place. `logits` has a row for each spec."""
    flat = logits.view(-1)
    vocab_size = logits.shape[1]

    def flat_indices(tokens: Sequence[Iterable[int]]) -> Tensor:
        parts = [np.fromiter(row_tokens, np.int64) + row * vocab_size for row, row_tokens in enumerate(tokens)]
        return device.upload(np.concatenate(parts))

    def values(numbers: Iterable[Iterable[float]]) -> Tensor:
        return device.upload(np.fromiter(chain.from_iterable(numbers), np.float32))

    if any(spec.bias for spec in specs):
        flat.index_add_(
            0,
            flat_indices([spec.bias for spec in specs]),
            values(spec.bias.values() for spec in specs),
        )
    if any(spec.repeated for spec in specs):
        repeated = flat_indices([spec.repeated for spec in specs])
        old = flat[repeated]
        penalty = values([spec.repetition_penalty] * len(spec.repeated) for spec in specs)
        flat.index_copy_(0, repeated, torch.where(old > 0, old / penalty, old * penalty))
    if any(spec.penalties for spec in specs):
        penalties = values(spec.penalties.values() for spec in specs)
        flat.index_add_(0, flat_indices([spec.penalties for spec in specs]), penalties, alpha=-1)
    if any(spec.allowed for spec in specs):
        size = -(-vocab_size // 8)
        masks = bytearray().join((spec.allowed or b"\xff" * size)[:size].ljust(size, b"\0") for spec in specs)
        packed = device.upload(np.frombuffer(masks, np.uint8)).view(len(specs), size, 1)
        bits = (packed >> torch.arange(8, dtype=torch.uint8, device=device.torch)) & 1
        logits.masked_fill_(bits.flatten(1)[:, :vocab_size] == 0, -math.inf)
    return logits.nan_to_num_(-math.inf, math.inf, -math.inf)


def _floors(device: Device, logits: Tensor, specs: Sequence[SampleSpec]) -> Tensor:
    """Returns the lowest logit that passes each spec's filters. Only top_p without top_k sorts a whole row."""
    needs_full_sort = np.array([_is_filtered(spec) and spec.top_p < 1 and not spec.top_k for spec in specs])
    if needs_full_sort.any() and not needs_full_sort.all():
        floors = logits.new_empty((len(specs), 1))
        for rows in np.flatnonzero(needs_full_sort), np.flatnonzero(~needs_full_sort):
            indices = device.upload(rows)
            floors.index_copy_(0, indices, _floors(device, logits[indices], [specs[row] for row in rows.tolist()]))
        return floors
    vocab_size = logits.shape[1]
    settings = [
        (max(spec.temperature, 1e-30), spec.min_p, min(spec.top_k, vocab_size), spec.top_p)
        if _is_filtered(spec)
        else (1, 0, 0, 1)
        for spec in specs
    ]
    temperature, min_p, top_k, top_p = device.upload(np.array(settings, np.float32)).split(1, dim=1)  # type: ignore[no-untyped-call]
    ordered = logits.topk(max(k or (vocab_size if p < 1 else 1) for _, _, k, p in settings)).values
    by_rank = torch.where(top_k > 0, ordered.gather(1, (top_k.long() - 1).clamp(min=0)), -math.inf)
    floors = torch.maximum(ordered[:, :1] + temperature * min_p.log(), by_rank)
    cumulative = (((ordered - ordered[:, :1]) / temperature).exp() * (ordered >= floors)).cumsum(1)
    last = (cumulative < top_p * cumulative[:, -1:]).sum(1, keepdim=True)
    return torch.where(top_p < 1, torch.maximum(floors, ordered.gather(1, last)), floors)
