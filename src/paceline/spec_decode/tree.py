"""The token tree, which is the form of every draft. A chain is a tree with one branch."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

ROOT = -1  # The index that stands for the request's last committed token, which is not stored in the tree.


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
