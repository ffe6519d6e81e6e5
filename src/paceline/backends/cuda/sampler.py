"""Sampling and verification on the device. Only tokens and their probabilities are copied to the host."""

from collections.abc import Callable, Sequence
from operator import attrgetter

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from paceline.backends.cuda.device import Device
from paceline.backends.cuda.kernels import draws as draw_fields
from paceline.backends.cuda.kernels import kv, sampling, trees
from paceline.backends.cuda.kernels.draws import Draws
from paceline.backends.cuda.resident import addresses_of
from paceline.backends.cuda.verification import Verification, result_addresses, start_download
from paceline.backends.outcome import Outcome
from paceline.backends.sampling import Logprobs, Rankings, SampleBatch, SamplerState, settings_table
from paceline.backends.segments import Ints, TreeSlots

_LOGPROB_ROWS = 128  # at a time, which bounds the memory that a prompt's logprobs take


def start_sample(
    device: Device, logits: Tensor, vocab_size: int, batch: SampleBatch, count: int, spread: float
) -> Callable[[], Rankings]:
    """Implements `SamplingOps.start_sample`."""
    uploaded = UploadedBatch(device, vocab_size, batch)
    tokens, probs = sampling.rank(logits, vocab_size, uploaded.draws, count, spread)
    # A download has one dtype, so the probabilities travel as their bits.
    wait = start_download(device, torch.stack([tokens, probs.view(torch.int32)]).view(-1), batch.following)

    def rankings() -> Rankings:
        ranked, bits = wait().reshape(2, -1, count)
        return Rankings(ranked.copy(), bits.astype(np.int32).view(np.float32))

    return rankings


def verify(
    device: Device,
    logits: Tensor,
    vocab_size: int,
    batch: SampleBatch,
    pools: Sequence[tuple[Sequence[Tensor], TreeSlots]],
) -> Verification:
    """Implements `SamplingOps.verify`. `pools` has each pool's caches, and where the trees lie in them."""
    max_depth = int(batch.depths.max())
    num_samples = np.bincount(batch.requests, minlength=len(batch.states))
    first_samples = num_samples.cumsum() - num_samples
    places = [
        np.stack([first_samples, num_samples, addresses_of(device, slots.tables), slots.starts], axis=1)
        for _, slots in pools
    ]
    uploaded = UploadedBatch(device, vocab_size, batch, *places)
    draws = uploaded.draws
    samples, _ = sampling.rank(logits, vocab_size, draws, 1, 0.0)
    walks = [trees.follow(samples, draws.tokens, draws.parents, own, max_depth) for own in uploaded.extras]
    for (caches, _), (_, copies) in zip(pools, walks, strict=True):
        for cache in caches if max_depth else ():
            kv.copy_slots(cache, copies)
    return Verification(device, walks[0][0])


def logprobs(device: Device, logits: Tensor, rows: Ints, tokens: Ints, num_top: int) -> Logprobs:
    """Implements `SamplingOps.logprobs`."""
    parts = []
    for some_rows, some_tokens in device.upload(np.stack([rows, tokens])).split(_LOGPROB_ROWS, dim=1):  # type: ignore[no-untyped-call]
        values = logits[some_rows]
        chosen = values.gather(1, some_tokens[:, None])
        normalizers = values.logsumexp(1, keepdim=True)
        top, top_tokens = values.topk(num_top)
        ranks = (values > chosen).sum(1, keepdim=True) + 1
        parts.append(torch.cat([chosen - normalizers, ranks, top_tokens, top - normalizers], dim=1))
    table = device.download(torch.cat(parts)).astype(np.float64)
    integers = table[:, 1 : 2 + num_top].astype(np.int64)
    return Logprobs(table[:, 0], integers[:, 0], integers[:, 1:], table[:, 2 + num_top :])


def request_records(device: Device, states: Sequence[SamplerState], following: Outcome | None) -> NDArray[np.float64]:
    """Returns `Draws.requests`, after bringing the device's copies of the requests' edits up to date."""
    records = np.zeros((len(states), draw_fields.REQUEST_FIELDS.value))
    records[:, : draw_fields.POSITION.value] = settings_table(states)
    records[:, draw_fields.POSITION.value] = [state.position for state in states]
    if edited := [index for index, state in enumerate(states) if state.has_edits]:
        addresses = addresses_of(device, [array for index in edited for array in states[index].edits])
        records[edited, draw_fields.BIAS.value : draw_fields.MARKS.value + 1] = addresses.reshape(-1, 2)
    if noise_ids := {index: state.noise_ids for index, state in enumerate(states) if state.noise_ids}:
        records[list(noise_ids), draw_fields.NOISE_IDS.value] = addresses_of(device, list(noise_ids.values()))
    if following:
        records[:, draw_fields.OUTCOME.value] = result_addresses(following)
    return records


class UploadedBatch:
    """A `SampleBatch` and any further arrays on the device, from one upload, and one more if there are masks.

    The draws hold only the masks' addresses, so this object must live until their kernels are launched.
    """

    def __init__(self, device: Device, vocab_size: int, batch: SampleBatch, *extras: Ints) -> None:
        masks = np.zeros_like(batch.rows)
        self._masks = None
        if batch.masks:
            size = -(-vocab_size // 8)
            joined = bytearray().join(mask[:size].ljust(size, b"\0") for mask in batch.masks.values())
            self._masks = device.upload(np.frombuffer(joined, np.uint8))
            masks[list(batch.masks)] = self._masks.data_ptr() + size * np.arange(len(batch.masks))
        draws = np.stack([batch.rows, batch.requests, batch.nodes, batch.depths, masks], axis=1)
        records = request_records(device, batch.states, batch.following).view(np.int64)
        requests, tokens, parents, device_draws, *self.extras = upload_together(
            device, [records, batch.tokens, batch.parents, draws, *extras]
        )
        has_edits = bool(batch.masks) or any(map(attrgetter("has_edits"), batch.states))
        has_filters = any(map(attrgetter("has_filters"), batch.states))
        self.draws = Draws(requests.view(torch.float64), tokens, parents, device_draws, has_edits, has_filters)


def upload_together(device: Device, arrays: Sequence[Ints]) -> list[Tensor]:
    """Uploads arrays as parts of one buffer. Each begins at a multiple of 16 bytes, for which Triton compiles once."""
    starts = np.cumsum([0, *(array.size + array.size % 2 for array in arrays)]).tolist()
    staged = np.zeros(starts[-1], np.int64)
    for array, start in zip(arrays, starts, strict=False):
        staged[start : start + array.size] = array.ravel()
    buffer = device.upload(staged)
    return [
        buffer.as_strided(array.shape, (array.shape[1], 1), start) for array, start in zip(arrays, starts, strict=False)
    ]
