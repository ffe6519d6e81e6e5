"""The stored documents as training sees them: a held-out split, and windows of rows in a shuffled order."""

import random
from collections.abc import Iterable, Iterator
from itertools import count, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from paceline.training.store import Document, FeatureStore

_HELD_OUT_EVERY = 25
_HELD_OUT_ROWS = 6000  # the most that are judged
_WINDOW_ROWS = 384
_SCALE_ROWS = 20_000
_COVERAGE, _VOCAB_STEP, _LARGEST_VOCAB = 0.96, 1024, 32_000


class Window(NamedTuple):
    """Rows to train on. Those before them in the document are read too, as context."""

    document: Document
    first: int
    end: int

    @property
    def rows(self) -> int:
        return self.end - self.first


class Dataset:
    def __init__(self, store: FeatureStore, seed: int) -> None:
        self.store = store
        self._seed = seed
        self._documents = [one for index, one in enumerate(store.documents) if index % _HELD_OUT_EVERY]
        self.windows = [window for document in self._documents for window in _windows(document)]
        self.rows = sum(window.rows for window in self.windows)
        held_out = [window for document in store.documents[::_HELD_OUT_EVERY] for window in _windows(document)]
        random.Random(seed).shuffle(held_out)
        self.held_out = leading(held_out, _HELD_OUT_ROWS)

    def shuffled(self, skipped: int) -> Iterator[Window]:
        """Epoch after epoch, from where `skipped` windows leave off."""
        first_epoch, start = divmod(skipped, len(self.windows))
        for epoch in count(first_epoch):
            yield from random.Random(f"{self._seed} {epoch}").sample(self.windows, len(self.windows))[start:]
            start = 0

    def frequent_tokens(self, vocab_size: int, size: int | None) -> Tensor:
        """Rising. With no `size`, as many as cover nearly all of the text."""
        counts = torch.zeros(vocab_size, dtype=torch.long)
        for document in self._documents:
            tokens = self.store.read(document, "tokens")[document.first_trained :].long()
            counts.index_add_(0, tokens, torch.ones_like(tokens))
        # Among equals the lower id wins, which in a BPE vocabulary is the commoner token.
        counts, tokens = counts.sort(descending=True, stable=True)
        if size is None:
            covering = int((counts.cumsum(0) < _COVERAGE * counts.sum()).sum()) + 1
            size = min(-(-covering // _VOCAB_STEP) * _VOCAB_STEP, _LARGEST_VOCAB)
        return tokens[:size].sort().values

    def feature_sizes(self) -> Tensor:
        """Each column's mean magnitude, which the huge activations of a few tokens sway less than a variance."""
        sample = leading(random.Random(self._seed).sample(self.windows, len(self.windows)), _SCALE_ROWS)
        sums = [self.store.read(one.document, "features", one.end)[one.first :].float().abs().sum(0) for one in sample]
        return torch.stack(sums).sum(0) / sum(window.rows for window in sample)


def _windows(document: Document) -> Iterator[Window]:
    first, end = max(document.first_trained - 1, 0), document.length - 1
    parts = -(-(end - first) // _WINDOW_ROWS)
    cuts = [first + (end - first) * part // parts for part in range(parts + 1)]
    return (Window(document, *pair) for pair in pairwise(cuts))


def leading(windows: Iterable[Window], rows: int) -> list[Window]:
    """The first ones, until they have this many rows."""
    taken = []
    for window in windows:
        taken.append(window)
        if (rows := rows - window.rows) <= 0:
            break
    return taken
