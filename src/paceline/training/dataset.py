"""Splits the recorded documents into a training set and a held-out set, and cuts them into windows of rows."""

import math
import random
from collections.abc import Iterable, Iterator
from itertools import count, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from paceline.training.store import Document, HiddenStateStore

_HOLD_OUT_EVERY = 25  # documents
_MAX_HELD_OUT_ROWS = 6000  # bounds the time that an evaluation takes
_MAX_WINDOW_ROWS = 384
_MAGNITUDE_SAMPLE_ROWS = 20_000
# The default draft vocabulary covers this fraction of the trained tokens. Its size is rounded up to a multiple.
_VOCAB_COVERAGE = 0.96
_VOCAB_MULTIPLE = 1024
_MAX_VOCAB_SIZE = 32_000


class Window(NamedTuple):
    """A range of a document's rows that the loss is computed on. The rows before it serve as attention context."""

    document: Document
    start: int
    end: int

    @property
    def num_rows(self) -> int:
        return self.end - self.start


class Dataset:
    """The windows of a store: `windows` to train on, and `held_out` to evaluate on. No document is in both."""

    def __init__(self, store: HiddenStateStore, seed: int) -> None:
        self.store = store
        self._seed = seed
        self._documents = [document for index, document in enumerate(store.documents) if index % _HOLD_OUT_EVERY]
        self.windows = [window for document in self._documents for window in _split_into_windows(document)]
        self.num_rows = sum(window.num_rows for window in self.windows)
        held_out_documents = store.documents[::_HOLD_OUT_EVERY]
        held_out = [window for document in held_out_documents for window in _split_into_windows(document)]
        random.Random(seed).shuffle(held_out)
        self.held_out = take_windows(held_out, _MAX_HELD_OUT_ROWS)

    def shuffled(self, num_skipped: int) -> Iterator[Window]:
        """Yields the training windows for ever, in a new order each epoch. A resumed run skips those it has used."""
        first_epoch, start = divmod(num_skipped, len(self.windows))
        for epoch in count(first_epoch):
            yield from random.Random(f"{self._seed} {epoch}").sample(self.windows, len(self.windows))[start:]
            start = 0

    def frequent_tokens(self, vocab_size: int, draft_vocab_size: int | None) -> Tensor:
        """Returns the ids of the most frequent trained tokens, in ascending order: the draft vocabulary.

        If `draft_vocab_size` is None, the vocabulary is as large as it must be to cover nearly all of the text.
        """
        counts = torch.zeros(vocab_size, dtype=torch.long)
        for document in self._documents:
            tokens = self.store.read_tokens(document)[document.first_trained :].long()
            counts.index_add_(0, tokens, torch.ones_like(tokens))
        # A tie goes to the lower id, which in a BPE vocabulary is the more common token.
        counts, token_ids = counts.sort(descending=True, stable=True)
        if draft_vocab_size is None:
            num_needed = int((counts.cumsum(0) < _VOCAB_COVERAGE * counts.sum()).sum()) + 1
            draft_vocab_size = min(math.ceil(num_needed / _VOCAB_MULTIPLE) * _VOCAB_MULTIPLE, _MAX_VOCAB_SIZE)
        return token_ids[:draft_vocab_size].sort().values

    def mean_magnitudes(self) -> Tensor:
        """Returns the mean absolute value of each column of the hidden states, over a sample of the rows.

        A few tokens have huge activations, which would sway a variance far more.
        """
        shuffled = random.Random(self._seed).sample(self.windows, len(self.windows))
        sample = take_windows(shuffled, _MAGNITUDE_SAMPLE_ROWS)
        sums = [
            self.store.read_hidden_states(window.document, window.end)[window.start :].float().abs().sum(0)
            for window in sample
        ]
        return torch.stack(sums).sum(0) / sum(window.num_rows for window in sample)


def _split_into_windows(document: Document) -> Iterator[Window]:
    """Cuts the trained rows into windows of nearly equal size. Row t takes token t + 1 as its input."""
    start = max(document.first_trained - 1, 0)
    num_rows = document.length - 1 - start
    num_windows = math.ceil(num_rows / _MAX_WINDOW_ROWS)
    cuts = [start + num_rows * index // num_windows for index in range(num_windows + 1)]
    return (Window(document, *bounds) for bounds in pairwise(cuts))


def take_windows(windows: Iterable[Window], min_rows: int) -> list[Window]:
    """Takes windows from the front until they hold at least `min_rows` rows, or none is left."""
    taken = []
    num_rows = 0
    for window in windows:
        taken.append(window)
        num_rows += window.num_rows
        if num_rows >= min_rows:
            break
    return taken
