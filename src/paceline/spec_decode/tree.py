"""A draft: tokens and their parents. A chain is a tree."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

ROOT = -1  # the last committed token


class Source(IntEnum):
    """Why a token was drafted. Acceptance is measured apart for each."""

    LOOKUP = 1  # the numbers go over the wire
    PREDICTION = 2  # lookup in the text that the caller expects
    MODEL = 3
    RUNNER_UP = 4  # not the model's first choice
    AGREED = 5  # lookup, and the model's first choice
    DISPUTED = 6  # lookup, but not the model's first choice


class Node(NamedTuple):
    token: int
    parent: int
    source: Source
    confidence: float  # the drafter's own odds that this token is accepted if its parent is


@dataclass
class TokenTree:
    """A parent comes before its children, and siblings have different tokens."""

    nodes: list[Node] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.nodes)

    def add(self, node: Node) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1

    def children(self, parent: int) -> Iterator[int]:
        return (index for index in range(parent + 1, len(self.nodes)) if self.nodes[index].parent == parent)

    def child(self, parent: int, token: int) -> int | None:
        return next((index for index in self.children(parent) if self.nodes[index].token == token), None)

    def path_tokens(self, index: int) -> list[int]:
        """The tokens from below the root down to this node's own."""
        tokens = []
        while index != ROOT:
            tokens.append(self.nodes[index].token)
            index = self.nodes[index].parent
        return tokens[::-1]

    def depths(self) -> list[int]:
        depths: list[int] = []
        for node in self.nodes:
            depths.append(1 if node.parent == ROOT else depths[node.parent] + 1)
        return depths

    def follow(self, tokens: Iterable[int]) -> list[int]:
        """The nodes that match `tokens`, as far as they do."""
        path: list[int] = []
        for token in tokens:
            if (index := self.child(path[-1] if path else ROOT, token)) is None:
                break
            path.append(index)
        return path

    def select(self, indices: Sequence[int], root: int = ROOT) -> "TokenTree":
        """These nodes from below `root` in this order, which must put each after its parent."""
        places = {root: ROOT} | {index: place for place, index in enumerate(indices)}
        return TokenTree([self.nodes[index]._replace(parent=places[self.nodes[index].parent]) for index in indices])

    def below(self, root: int) -> tuple["TokenTree", dict[int, int]]:
        """The tree under a node, and where each node of this one, `root` included, is in it."""
        places = {root: ROOT}
        for index in range(root + 1, len(self.nodes)):
            if self.nodes[index].parent in places:
                places[index] = len(places) - 1
        return self.select(list(places)[1:], root), places

    def merged(self, other: "TokenTree") -> "TokenTree":
        """Both trees' paths; where they coincide, this tree's nodes stand."""
        result = TokenTree(list(self.nodes))
        places = {ROOT: ROOT}
        for index, node in enumerate(other.nodes):
            twin = result.child(places[node.parent], node.token)
            places[index] = result.add(node._replace(parent=places[node.parent])) if twin is None else twin
        return result

    def is_valid(self, vocab_size: int) -> bool:
        return len({(node.parent, node.token) for node in self.nodes}) == len(self.nodes) and all(
            type(node.token) is int
            and type(node.parent) is int
            and isinstance(node.source, Source)
            and 0 <= node.token < vocab_size
            and ROOT <= node.parent < index
            and 0 <= node.confidence <= 1
            for index, node in enumerate(self.nodes)
        )
