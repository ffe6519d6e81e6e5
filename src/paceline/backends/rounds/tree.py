"""The token tree, which is the form of every draft. A chain is a tree with one branch."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from paceline.backends.segments import NO_TOKEN, ROOT, Floats, Ints, ranges

Bools: TypeAlias = NDArray[np.bool_]
_Values = TypeVar("_Values", bound=NDArray[Any])


class Source(IntEnum):
    """Why a token was drafted. Acceptance is measured separately for each source.

    The values are part of the remote drafting protocol.
    """

    LOOKUP = 1  # Prompt lookup found it in the request's text, or in an earlier request's.
    PREDICTION = 2  # Prompt lookup found it in the output that the caller predicts.
    MODEL = 3  # It is the draft model's first choice.
    RUNNER_UP = 4  # It is one of the draft model's other choices.
    AGREED = 5  # Prompt lookup found it, and it is the draft model's first choice.
    DISPUTED = 6  # Prompt lookup found it, but it is not the draft model's first choice.


class Node(NamedTuple):
    token: int
    parent: int  # An index into the tree's nodes, or ROOT.
    source: Source
    confidence: float  # The drafter's estimate of the probability that this token is accepted if its parent is.


@dataclass(eq=False)
class TreeBatch:
    """A token tree for each of several requests. Every array is [requests, places], and is never changed.

    A parent comes before its children. A place that holds no node has NO_TOKEN and ROOT. The methods assume this, so
    a drafter's trees must pass `is_valid` first. Siblings with the same token do no harm, but waste a row.
    """

    tokens: Ints
    parents: Ints  # an index into the same row, or ROOT
    sources: Ints  # the values of `Source`; that of an empty place may also be 0
    confidences: Floats  # as in `Node`

    @classmethod
    def empty(cls, num_requests: int, width: int = 0) -> "TreeBatch":
        shape = num_requests, width
        links = np.empty((2, *shape), np.int64)
        links.fill(ROOT)  # which equals NO_TOKEN
        return cls(links[0], links[1], np.zeros(shape, np.int64), np.zeros(shape))

    @classmethod
    def of(cls, trees: Sequence[Sequence[Node]]) -> "TreeBatch":
        batch = cls.empty(len(trees), max(map(len, trees), default=0))
        for row, nodes in enumerate(trees):
            for array, values in zip(batch.arrays, zip(*nodes, strict=True), strict=False):
                array[row, : len(nodes)] = values
        return batch

    @classmethod
    def gather(cls, num_requests: int, parts: Sequence[tuple[Sequence[int], "TreeBatch"]]) -> "TreeBatch":
        """Joins batches of trees. Each comes with the rising rows that it is to have, and other rows are empty."""
        if len(parts) == 1 and len(parts[0][0]) == num_requests:
            return parts[0][1]
        batch = cls.empty(num_requests, max([part.width for _, part in parts], default=0))
        for rows, part in parts:
            index = np.array(rows, np.int64), slice(part.width)
            for array, values in zip(batch.arrays, part.arrays, strict=True):
                array[index] = values
        return batch

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def arrays(self) -> tuple[Ints, Ints, Ints, Floats]:
        return self.tokens, self.parents, self.sources, self.confidences

    @property
    def width(self) -> int:
        return int(self.tokens.shape[1])

    @cached_property
    def is_node(self) -> Bools:
        return self.tokens >= 0

    @cached_property
    def sizes(self) -> Ints:
        sizes: Ints = self.is_node.sum(1)
        return sizes

    @cached_property
    def depths(self) -> Ints:
        """The root's children have depth 1, and an empty place has 0."""
        return self.along_paths(self.is_node.astype(np.int64), np.add)

    def is_valid(self, vocab_size: int) -> bool:
        """Checks the arrays' types and shapes, the order of the nodes, and the range of every value."""
        tokens, parents, sources, confidences = arrays = self.arrays
        if [array.dtype for array in arrays] != [np.int64, np.int64, np.int64, np.float64]:
            return False
        if tokens.ndim != 2 or any(array.shape != tokens.shape for array in arrays):
            return False
        return not tokens.size or bool(
            NO_TOKEN <= tokens.min() <= tokens.max() < vocab_size
            and parents.min() >= ROOT
            and (parents < np.arange(self.width) * self.is_node).all()
            and (sources >= self.is_node).all()
            and sources.max() <= max(Source)
            and 0 <= confidences.min() <= confidences.max() <= 1
            and self.of_parents(self.is_node, True).all()
        )

    def nodes(self, request: int) -> list[Node]:
        """Returns one tree as a list. Its nodes must come before its empty places."""
        columns = (array[request, : self.sizes[request]].tolist() for array in self.arrays)
        return [
            Node(token, parent, Source(source), value) for token, parent, source, value in zip(*columns, strict=True)
        ]

    def path_tokens(self, request: int) -> list[tuple[int, ...]]:
        """Returns, for each place of one tree, the tokens that would be committed if its node were accepted."""
        paths: list[tuple[int, ...]] = []
        for token, parent in zip(self.tokens[request].tolist(), self.parents[request].tolist(), strict=True):
            paths.append((token,) if parent == ROOT else (*paths[parent], token))
        return paths

    def take(self, requests: Sequence[int] | Ints) -> "TreeBatch":
        """Returns the trees of these rows."""
        rows = np.asarray(requests, np.int64)
        return TreeBatch(self.tokens[rows], self.parents[rows], self.sources[rows], self.confidences[rows])

    def pruned(self, is_kept: Bools) -> "TreeBatch":
        """Returns the trees of these nodes, which come before any empty place. One that loses its parent gets ROOT."""
        kept = is_kept.ravel().nonzero()[0]
        counts = is_kept.sum(1)
        result = TreeBatch.empty(len(self), counts.max(initial=0))
        new_places = np.full(is_kept.size + 1, ROOT)
        new_places[kept] = ranges(0 * counts, counts)
        is_node = np.arange(result.width) < counts[:, None]
        result.tokens[is_node] = self.tokens.take(kept)
        result.parents[is_node] = new_places[self._flat_parents[kept]]
        result.sources[is_node] = self.sources.take(kept)
        result.confidences[is_node] = self.confidences.take(kept)
        result.is_node, result.sizes = is_node, counts
        return result

    def matches(self, tokens: Ints) -> Bools:
        """Marks the nodes whose path agrees with a request's `tokens`, as far as both go.

        `tokens` is [requests, count], with NO_TOKEN past the end of each row.
        """
        by_depth = np.full((len(self), tokens.shape[1] + 2), NO_TOKEN)
        by_depth[:, 1:-1] = tokens
        row_starts = np.arange(0, by_depth.size, by_depth.shape[1])[:, None]
        wanted = by_depth.take(np.minimum(self.depths, tokens.shape[1] + 1) + row_starts)
        agrees: Bools = self.is_node & ((wanted < 0) | (wanted == self.tokens))
        return self.along_paths(agrees, np.logical_and)

    def after(self, tokens: Ints) -> "TreeBatch":
        """Returns the subtrees that apply once `tokens` are committed. They are laid out as for `matches`."""
        return self.pruned(self.matches(tokens) & (self.depths > (tokens >= 0).sum(1)[:, None]))

    def of_parents(self, values: _Values, root_value: Any) -> _Values:
        """Returns for each place the value of its parent."""
        return _with_root(values, root_value)[self._flat_parents[:-1]].reshape(values.shape)  # type: ignore[return-value]

    def along_paths(self, values: _Values, combine: np.ufunc) -> _Values:
        """Combines each node's value with those of all its ancestors, in about log2(depth) operations."""
        flat = _with_root(values, combine.identity)
        for ancestors in self._jumps:
            combine(flat, flat[ancestors], out=flat)
        return flat[:-1].reshape(values.shape)  # type: ignore[return-value]

    @cached_property
    def _flat_parents(self) -> Ints:
        """The flat index of each place's parent. ROOT is the one index past the places, and is its own parent."""
        size = self.parents.size
        row_starts = np.arange(len(self))[:, None] * self.width
        return _with_root(np.where(self.parents < 0, size, self.parents + row_starts), size)

    @cached_property
    def _jumps(self) -> list[Ints]:
        """Entry k has the flat index of each node's ancestor 2**k levels up."""
        ancestors = self._flat_parents
        jumps = []
        while ancestors[ancestors.argmin()] < self.parents.size:
            jumps.append(ancestors)
            ancestors = ancestors[ancestors]
        return jumps


def _with_root(values: NDArray[Any], root_value: Any) -> NDArray[Any]:
    flat = np.empty(values.size + 1, values.dtype)
    flat[:-1] = values.ravel()
    flat[-1] = root_value
    return flat


def keep_best(scores: Floats, count: int) -> Floats:
    """Returns the scores with zero in place of all but the highest `count` of each row."""
    num_dropped = scores.shape[1] - count
    if num_dropped <= 0:
        return scores
    kept = scores.copy()
    kept[np.arange(len(scores))[:, None], scores.argpartition(num_dropped - 1, 1)[:, :num_dropped]] = 0
    return kept
