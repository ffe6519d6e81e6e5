"""Sampling on the device. Only tokens and their probabilities are copied to the host."""

from array import array
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from paceline.backends.cuda.device import Device
from paceline.backends.cuda.kernels import draws as draw_fields
from paceline.backends.cuda.kernels.draws import Draws
from paceline.backends.cuda.resident import addresses_of
from paceline.backends.sampling import Logprobs, Rankings, SampleBatch, SamplerState
from paceline.backends.segments import Ints

_LOGPROB_ROWS = 128  # at a time, which bounds the memory that a prompt's logprobs take
_ALIGNED_LOGITS = 16  # Triton reads rows with wide loads if it knows that they begin at multiples of this.
_POSITION, _BIAS, _SEAT = draw_fields.POSITION.value, draw_fields.BIAS.value, draw_fields.SEAT.value
_FIELDS = draw_fields.REQUEST_FIELDS.value
_UNSET_FIELDS = bytes(8 * (_FIELDS - _POSITION))  # those after a `SamplerState.record`

# The signature of `rank` in kernels/sampling.py.
Ranker = Callable[[Tensor, int, Draws, int, float], tuple[Tensor, Tensor]]


class LogitsOrigin:
    """Lets a recording sample from logits that lie anywhere. It is given this row, and its draws count from here."""

    def __init__(self, device: Device, vocab_size: int) -> None:
        self._row = device.empty(vocab_size).zero_()  # which the draws that are only padding read
        self._address = self._row.data_ptr()
        self.usual_unit = 1 if vocab_size % _ALIGNED_LOGITS else _ALIGNED_LOGITS

    def logits(self, unit: int) -> Tensor:
        """Returns what stands for the logits in `rank`. Its rows are `unit` elements apart."""
        return self._row.view(-1, unit)

    def locate(self, logits: Tensor) -> tuple[int, int, int]:
        """Returns a unit, the ROW of a draw from the first row of the logits, and the step to the next."""
        first, step = (logits.data_ptr() - self._address) // 4, logits.stride(0)
        unit = 1 if first % _ALIGNED_LOGITS or step % _ALIGNED_LOGITS else self.usual_unit
        return unit, first // unit, step // unit


def start_rankings(device: Device, tokens: Tensor, probs: Tensor) -> Callable[[], Rankings]:
    """Starts the download of a `Ranker`'s results."""
    # A download has one dtype, so the probabilities travel as their bits.
    wait = device.start_download(torch.stack([tokens, probs.view(torch.int32)]))

    def rankings() -> Rankings:
        ranked, bits = wait()
        return Rankings(ranked.copy(), bits.astype(np.int32).view(np.float32))

    return rankings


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


def request_records(device: Device, states: Sequence[SamplerState], seats: Ints | None = None) -> "array[float]":
    """Returns `Draws.requests`, after bringing the device's copies of the requests' edits up to date.

    `seats` has the addresses of those whose pending tokens count.
    """
    records = array("d", _UNSET_FIELDS.join([*[state.record for state in states], b""]))
    records[_POSITION::_FIELDS] = array("d", [state.position for state in states])
    if seats is not None:
        records[_SEAT::_FIELDS] = array("d", seats.tolist())
    if special := [(index, state) for index, state in enumerate(states) if state.has_edits or state.noise_ids]:
        arrays = {
            index * _FIELDS + field: one
            for index, state in special
            for field, one in enumerate([*(state.edits if state.has_edits else (None, None)), state.noise_ids], _BIAS)
            if one
        }
        for place, address in zip(arrays, addresses_of(device, list(arrays.values())), strict=True):
            records[place] = address
    return records


def upload_masks(device: Device, masks: Iterable[bytes], size: int) -> Tensor:
    """Uploads grammars' masks one after another, with `size` bytes for each."""
    return device.upload(np.frombuffer(bytearray().join(mask[:size].ljust(size, b"\0") for mask in masks), np.uint8))


class UploadedBatch:
    """A `SampleBatch` and any further arrays on the device, from one upload, and one more if there are masks.

    The draws hold only the masks' addresses, so this object must live until their kernels are launched.
    """

    def __init__(
        self,
        device: Device,
        vocab_size: int,
        batch: SampleBatch,
        seats: Ints | None = None,
        extras: Sequence[Ints] = (),
    ) -> None:
        masks = np.zeros_like(batch.rows)
        self._masks = None
        if batch.masks:
            size = -(-vocab_size // 8)
            self._masks = upload_masks(device, batch.masks.values(), size)
            masks[list(batch.masks)] = self._masks.data_ptr() + size * np.arange(len(batch.masks))
        draws = np.stack([batch.rows, batch.requests, batch.nodes, batch.depths, masks], axis=1)
        records = np.frombuffer(request_records(device, batch.states, seats), np.int64).reshape(-1, _FIELDS)
        requests, tokens, parents, device_draws, *self.extras = upload_together(
            device, [records, batch.tokens, batch.parents, draws, *extras]
        )
        has_edits = bool(batch.masks) or any(map(attrgetter("has_edits"), batch.states))
        has_filters = any(map(attrgetter("has_filters"), batch.states))
        self.draws = Draws(requests.view(torch.float64), tokens, parents, device_draws, has_edits, has_filters)


def upload_together(device: Device, arrays: Sequence[Ints]) -> list[Tensor]:
    """Uploads arrays as parts of one buffer. Each begins at a multiple of 16 bytes, for which Triton compiles once."""
    starts = np.cumsum([0, *(part.size + part.size % 2 for part in arrays)]).tolist()
    staged = np.zeros(starts[-1], np.int64)
    for part, start in zip(arrays, starts, strict=False):
        staged[start : start + part.size] = part.ravel()
    buffer = device.upload(staged)
    return [
        buffer.as_strided(part.shape, (part.shape[1], 1), start) for part, start in zip(arrays, starts, strict=False)
    ]
