"""The token tree, which is the form of every draft. A chain is a tree with one branch."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from paceline.backends.segments import NO_TOKEN, ROOT, Ints


class Source(IntEnum):
    """Why a token was drafted. Acceptance is measured separately for each source.

    The values are part of the remote drafting protocol.
    """

    LOOKUP = 1  # Prompt lookup found it in the request's text.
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


@dataclass
class TokenTree:
    """Alternative continuations of one request. Methods refer to a node by its index in `nodes`.

    A parent comes before its children, and siblings have different tokens. The methods assume this, so a tree from an
    untrusted source must pass `is_valid` first.
    """

    nodes: list[Node] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.nodes)

    def add(self, node: Node) -> int:
        """Appends a node whose parent is already in the tree, and returns its index."""
        self.nodes.append(node)
        return len(self.nodes) - 1

    def children(self, parent: int) -> Iterator[int]:
        """Yields the indices of a node's children, in the order in which they were added."""
        return (index for index in range(parent + 1, len(self.nodes)) if self.nodes[index].parent == parent)

    def child(self, parent: int, token: int) -> int | None:
        """Returns the index of the child that holds `token`, if there is one."""
        return next((index for index in self.children(parent) if self.nodes[index].token == token), None)

    def path_tokens(self, index: int) -> list[int]:
        """Returns the tokens that would be committed if this node were accepted: its ancestors', and then its own."""
        tokens = []
        while index != ROOT:
            tokens.append(self.nodes[index].token)
            index = self.nodes[index].parent
        return tokens[::-1]

    def depths(self) -> list[int]:
        """Returns the depth of every node. The root's children have depth 1."""
        depths: list[int] = []
        for node in self.nodes:
            depths.append(1 if node.parent == ROOT else depths[node.parent] + 1)
        return depths

    def follow(self, tokens: Iterable[int]) -> list[int]:
        """Returns the path that spells the longest prefix of `tokens`. For the target's tokens, that is accepted."""
        path: list[int] = []
        for token in tokens:
            if (index := self.child(path[-1] if path else ROOT, token)) is None:
                break
            path.append(index)
        return path

    def select(self, indices: Sequence[int], root: int = ROOT) -> "TokenTree":
        """Returns a new tree of these nodes, in this order. Each one's parent must be `root` or precede it."""
        new_index = {root: ROOT} | {index: position for position, index in enumerate(indices)}
        return TokenTree([self.nodes[index]._replace(parent=new_index[self.nodes[index].parent]) for index in indices])

    def below(self, root: int) -> tuple["TokenTree", dict[int, int]]:
        """Returns the subtree under a node, and a map from indices here to indices there. `root` maps to ROOT."""
        new_index = {root: ROOT}
        for index in range(root + 1, len(self.nodes)):
            if self.nodes[index].parent in new_index:
                new_index[index] = len(new_index) - 1
        return self.select(list(new_index)[1:], root), new_index

    def merged(self, other: "TokenTree") -> "TokenTree":
        """Returns a new tree with the paths of both. Where both have a node, this tree's is the one that is kept."""
        result = TokenTree(list(self.nodes))
        new_index = {ROOT: ROOT}
        for index, node in enumerate(other.nodes):
            parent = new_index[node.parent]
            existing = result.child(parent, node.token)
            new_index[index] = result.add(node._replace(parent=parent)) if existing is None else existing
        return result

    def is_valid(self, vocab_size: int) -> bool:
        """Checks the order of the nodes, that siblings differ, and the range of every token and confidence."""
        return len({(node.parent, node.token) for node in self.nodes}) == len(self.nodes) and all(
            type(node.token) is int
            and type(node.parent) is int
            and isinstance(node.source, Source)
            and 0 <= node.token < vocab_size
            and ROOT <= node.parent < index
            and 0 <= node.confidence <= 1
            for index, node in enumerate(self.nodes)
        )


_Values = TypeVar("_Values", bound=NDArray[Any])


@dataclass(eq=False)
class TreeBatch:
    """A token tree for each of several requests. Every array is [requests, nodes], and none is changed once it is made.

    A parent comes before its children, and siblings have different tokens. A place that holds no node has NO_TOKEN,
    ROOT, a source of 0 and a confidence of 0. The methods assume all this, so a drafter's trees are checked first.
    """

    tokens: Ints
    parents: Ints  # an index into the same row, or ROOT
    sources: Ints  # the values of `Source`
    # The drafter's estimate of the probability that a token is accepted if its parent is.
    confidences: NDArray[np.float64]

    @classmethod
    def empty(cls, num_requests: int, width: int = 0) -> "TreeBatch":
        shape = num_requests, width
        return cls(np.full(shape, NO_TOKEN), np.full(shape, ROOT), np.zeros(shape, np.int64), np.zeros(shape))

    @classmethod
    def of(cls, trees: Sequence[Sequence[Node]]) -> "TreeBatch":
        batch = cls.empty(len(trees), max(map(len, trees), default=0))
        for row, nodes in enumerate(trees):
            for array, values in zip(batch.arrays, zip(*nodes, strict=True), strict=False):
                array[row, : len(nodes)] = values
        return batch

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def arrays(self) -> tuple[Ints, Ints, Ints, NDArray[np.float64]]:
        return self.tokens, self.parents, self.sources, self.confidences

    @property
    def width(self) -> int:
        return int(self.tokens.shape[1])

    @cached_property
    def is_node(self) -> NDArray[np.bool_]:
        return self.tokens >= 0

    @cached_property
    def sizes(self) -> Ints:
        sizes: Ints = self.is_node.sum(1)
        return sizes

    @cached_property
    def depths(self) -> Ints:
        """The root's children have depth 1, and an empty place has 0."""
        return self.along_paths(self.is_node.astype(np.int64), np.add)

    def along_paths(self, values: _Values, combine: np.ufunc) -> _Values:
        """Combines each node's value with those of all its ancestors, in about log2(depth) operations."""
        flat = np.empty(values.size + 1, values.dtype)
        flat[:-1] = values.ravel()
        flat[-1] = combine.identity
        for ancestors in self._jumps:
            combine(flat, flat[ancestors], out=flat)
        return flat[:-1].reshape(values.shape)  # type: ignore[return-value]

    def path_tokens(self, request: int) -> list[tuple[int, ...]]:
        """Returns, for each place of one tree, the tokens that would be committed if its node were accepted."""
        paths: list[tuple[int, ...]] = []
        for token, parent in zip(self.tokens[request].tolist(), self.parents[request].tolist(), strict=True):
            paths.append((token,) if parent == ROOT else (*paths[parent], token))
        return paths

    @cached_property
    def _jumps(self) -> list[Ints]:
        """Entry k has the flat index of each node's ancestor 2**k levels up. ROOT is the one index past the nodes."""
        size = self.parents.size
        ancestors = np.full(size + 1, size)
        row_starts = np.arange(0, size, max(self.width, 1))[:, None]
        if size:
            np.add(self.parents, row_starts, out=ancestors[:-1].reshape(self.parents.shape), where=self.parents >= 0)
        jumps = []
        while ancestors.min() < size:
            jumps.append(ancestors)
            ancestors = ancestors[ancestors]
        return jumps
