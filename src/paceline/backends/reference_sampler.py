"""The reference back end's sampler, which takes one row at a time."""

import math

import numpy as np
import torch
from torch import Tensor

from paceline.backends.noise import gumbel_noise, noise_key
from paceline.backends.sampling import (
    IN_PROMPT,
    IS_END_TOKEN,
    ONE_OCCURRENCE,
    Rankings,
    SampleBatch,
    SamplerState,
    Verified,
)
from paceline.backends.segments import NO_TOKEN, ROOT, Ints, ints


def sample(logits: Tensor, batch: SampleBatch, count: int, spread: float) -> Rankings:
    """Implements `SamplingOps.sample`."""
    rankings = Rankings(np.full((len(batch.rows), count), NO_TOKEN), np.zeros((len(batch.rows), count), np.float32))
    for index, row in enumerate(batch.rows.tolist()):
        state = batch.states[batch.requests[index]]
        position = state.position + int(batch.depths[index])
        edited = _edited(logits[row], state, position, batch.path(index), batch.masks.get(index))
        scores = _noisy_scores(edited, state, position)
        if not scores.max().isfinite():
            continue
        ordered, tokens = scores.sort(descending=True, stable=True)
        probs = (ordered[ordered >= ordered[0] - 10 * spread] / spread).softmax(0)[:count] if spread else torch.ones(1)
        rankings.tokens[index, : len(probs)] = tokens[: len(probs)].numpy()
        rankings.probs[index, : len(probs)] = probs.numpy()
    return rankings


def follow(batch: SampleBatch, samples: Ints) -> Verified:
    """Walks down each request's tree, given the token that was sampled for each row of the batch."""
    num_requests, max_depth = len(batch.states), int(batch.depths.max(initial=0))
    verified = Verified(np.full((num_requests, max_depth + 1), NO_TOKEN), np.full((num_requests, max_depth), ROOT))
    for request in range(num_requests):
        after = dict(zip(batch.nodes[batch.requests == request], samples[batch.requests == request], strict=True))
        children = {(batch.parents[request, node], batch.tokens[request, node]): node for node in after if node != ROOT}
        node = ROOT
        for depth in range(max_depth + 1 if after else 0):
            verified.tokens[request, depth] = after[node]
            if (node, after[node]) not in children:
                break
            verified.paths[request, depth] = node = children[node, after[node]]
    return verified


def _edited(logits: Tensor, state: SamplerState, position: int, path: list[int], mask: bytes | None) -> Tensor:
    vocab_size = len(logits)
    if state.has_edits:
        settings = state.settings
        bias, marks = (torch.tensor(array.values[:vocab_size]) for array in state.edits)
        if position < settings.min_end_position:
            bias[marks & IS_END_TOKEN != 0] = settings.end_token_bias
        logits = logits + bias
        counts = marks // ONE_OCCURRENCE + torch.tensor(np.bincount(ints(path), minlength=vocab_size)[:vocab_size])
        lowered = torch.where(logits > 0, logits / settings.repetition_penalty, logits * settings.repetition_penalty)
        logits = torch.where((counts > 0) | (marks & IN_PROMPT != 0), lowered, logits)
        penalties = settings.presence_penalty + settings.frequency_penalty * counts.double()
        logits = torch.where(counts > 0, logits - penalties.float(), logits)
    if mask is not None:
        allowed = np.unpackbits(np.frombuffer(mask, np.uint8), count=vocab_size, bitorder="little")
        logits = logits.masked_fill(torch.from_numpy(allowed == 0), -math.inf)
    return logits.double().masked_fill(logits.isnan(), -math.inf)


def _noisy_scores(logits: Tensor, state: SamplerState, position: int) -> Tensor:
    """Filters one row of edited logits, and adds the noise. A token that is ruled out scores minus infinity."""
    settings = state.settings
    if settings.temperature == 0 or not logits.max().isfinite():
        return logits
    mass = ((logits - logits.max()) / settings.temperature).exp()
    logits[mass < settings.min_p] = -math.inf
    if 0 < settings.top_k < len(logits):
        logits[logits < logits.topk(settings.top_k).values[-1]] = -math.inf
    if settings.top_p < 1:
        ordered, order = logits.sort(descending=True)
        cumulative = (mass[order] * ordered.isfinite()).cumsum(0)
        logits[logits < ordered[torch.searchsorted(cumulative, settings.top_p * cumulative[-1])]] = -math.inf
    noise_ids = state.noise_ids.values if state.noise_ids else None
    noise = gumbel_noise(noise_key(state.seed, position), len(logits), noise_ids)
    return logits + settings.temperature * torch.from_numpy(noise)
