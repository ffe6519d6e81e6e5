"""A verification's result while it is on the device, where a drafter's kernels can read it."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from paceline.backends.cuda.device import Device
from paceline.backends.outcome import Outcome
from paceline.backends.sampling import Verified
from paceline.backends.segments import Ints


class Verification:
    """The result of `SamplingOps.verify`. Its download begins as late as possible, so that drafts can share it."""

    def __init__(self, device: Device, table: Tensor) -> None:
        """A row of `table` has a request's number of tokens, and then its tokens and its path as in `Verified`."""
        self.device = device
        self.table = table
        self.first_path_column = 1 + table.shape[1] // 2
        self._wait: Callable[[], Ints] | None = None
        self._downloaded: Ints | None = None

    def __call__(self) -> Verified:
        table = self._download()[: self.table.numel()].reshape(self.table.shape)
        return Verified(table[:, 1 : self.first_path_column], table[:, self.first_path_column :])

    def download_with(self, values: Tensor) -> Callable[[], Ints]:
        """Queues one download of the result and of `values`, a vector. Returns a function that waits for `values`."""
        assert self._wait is None, "a verification is downloaded once"
        self._wait = self.device.start_download(torch.cat([self.table.view(-1), values]))
        return lambda: self._download()[self.table.numel() :]

    def _download(self) -> Ints:
        if self._downloaded is None:
            self._wait = self._wait or self.device.start_download(self.table.view(-1))
            self._downloaded = self._wait()
        return self._downloaded


def start_download(device: Device, values: Tensor, following: Outcome | None) -> Callable[[], Ints]:
    """Queues the download of a vector. If that follows an outcome, one copy brings it and the verification."""
    return _verification_of(following).download_with(values) if following else device.start_download(values)


def result_addresses(outcome: Outcome) -> Ints:
    """Returns where each request's row of the verification's table is."""
    table = _verification_of(outcome).table
    return table.data_ptr() + table.element_size() * table.shape[1] * outcome.requests


def outcome_records(outcome: Outcome) -> Tensor:
    """Returns a record for each request, with the fields that kernels/outcome.py names."""
    if outcome.device_copy is None:
        verification, addresses = _verification_of(outcome), result_addresses(outcome)
        paths = addresses + verification.table.element_size() * verification.first_path_column
        first_rows = outcome.max_tokens.cumsum() - outcome.max_tokens
        fields = addresses, paths, outcome.max_tokens, outcome.root_rows, first_rows
        outcome.device_copy = verification.device.upload(np.stack(fields, axis=1))
    records: Tensor = outcome.device_copy
    return records


def _verification_of(outcome: Outcome) -> Verification:
    assert isinstance(outcome.verification, Verification)
    return outcome.verification
