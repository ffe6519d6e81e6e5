"""The texts of earlier requests, with an index of their n-grams, for prompt lookup to search."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from paceline.backends.rounds.lookup import MAX_MATCH_LENGTH, Matches
from paceline.backends.segments import NO_TOKEN, Ints

CAPACITY = 2**21  # tokens, at 28 bytes each
_END = 2**32 - 1  # follows each text, and is no token
_PADDING = _END - 1  # comes before a short text that is searched for
# A short n-gram has too many places to keep them all. The long one then finds those that go on to match the furthest.
_NGRAM_LENGTHS = (4, 12)
_PLACES_PER_SLOT = 4
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

_Codes = NDArray[np.uint32]


class History:
    """A ring of tokens, in which a new text overwrites the oldest ones.

    Each token has an *owner*, a number that stands for a cache salt. A search finds only its owner's tokens.
    The index may point anywhere, since every place that it gives is compared with the text and the owner.
    """

    def __init__(self, capacity: int = CAPACITY) -> None:
        self._tokens = np.zeros(capacity, np.uint32)
        self._owners = np.zeros(capacity, np.uint64)
        self._index = np.zeros((len(_NGRAM_LENGTHS), capacity // 2, _PLACES_PER_SLOT), np.int32)
        self._num_added = 0

    def add(self, owner: int, tokens: Sequence[int]) -> None:
        capacity = len(self._tokens)
        codes = np.array([*tokens[1 - capacity :], _END], np.uint32)
        places = (self._num_added + np.arange(len(codes))) % capacity
        self._tokens[places], self._owners[places] = codes, owner
        self._num_added += len(codes)
        for table, length in zip(self._index, _NGRAM_LENGTHS, strict=True):
            if len(codes) > length + 1:
                ngrams = np.lib.stride_tricks.sliding_window_view(codes[:-2], length)
                next_places = places[length:-1]
                table[self._slots(np.full(1, owner, np.uint64), ngrams), next_places % _PLACES_PER_SLOT] = next_places

    def find(self, owners: Sequence[int], texts: Sequence[Sequence[int]], depth: int) -> dict[int, Matches]:
        """Finds the ends of a batch's texts. The result has only the rows with a match, in rising order."""
        ends = np.array([[*[_PADDING] * MAX_MATCH_LENGTH, *text][-MAX_MATCH_LENGTH:] for text in texts], np.uint32)
        keys = np.array(owners, np.uint64)
        tables = zip(self._index, _NGRAM_LENGTHS, strict=True)
        places = np.sort(np.hstack([table[self._slots(keys, ends[:, -length:])] for table, length in tables]))
        is_same = self._tokens.take(places[:, :, None] + np.arange(-MAX_MATCH_LENGTH, 0), mode="wrap") == ends[:, None]
        lengths = is_same[:, :, ::-1].cumprod(2).sum(2) * (self._owners[places] == keys[:, None])
        lengths[:, 1:] *= places[:, 1:] != places[:, :-1]
        is_found = (lengths >= _NGRAM_LENGTHS[0]) & (self._tokens[places] != _END)
        found = {}
        for row in is_found.any(1).nonzero()[0].tolist():
            following = self._tokens.take(places[row, is_found[row], None] + np.arange(depth), mode="wrap")
            continuations = np.where((following == _END).cumsum(1), NO_TOKEN, following.astype(np.int64))
            found[row] = Matches(lengths[row, is_found[row]], continuations)
        return found

    def _slots(self, owners: NDArray[np.uint64], ngrams: _Codes) -> Ints:
        hashes = owners
        for column in ngrams.T:
            hashes = (hashes ^ column) * _MULTIPLIER
        return (hashes >> np.uint64(32)).astype(np.int64) % int(self._index.shape[1])
