"""One request's guesses as a draft model grows them. They outlive the round, for as long as the text follows them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from paceline.backends.protocol import Ranking
from paceline.spec_decode.hints import UNWEIGHED_SOURCES, add_hints, weighed
from paceline.spec_decode.tree import ROOT, Node, Source, TokenTree

_MAX_NODES = 768


@dataclass(eq=False)
class DraftTree:
    """A node is expanded once the model has read it, and so given it children."""

    request_id: int
    window: int  # the most slots that the text and the expanded nodes may take
    length: int = 0  # of the text
    num_uncomputed: int = 0  # tokens of the text that the model has yet to read
    max_depth: int = 0
    is_stepwise: bool = False  # a node's row needs the output of its parent's, and so a later pass
    tree: TokenTree = field(default_factory=TokenTree)
    slots: dict[int, int] = field(default_factory=dict)  # of expanded nodes, counted from the text's end

    @property
    def expanded_nodes(self) -> int:
        return len(self.slots) - (ROOT in self.slots)

    @property
    def room(self) -> int:
        """How many more nodes may be expanded."""
        return max(0, min(self.window - self.length - self.expanded_nodes, (_MAX_NODES - len(self.tree)) // 4))

    def is_open(self, node: int) -> bool:
        """The next pass could expand it."""
        return node not in self.slots and (not self.is_stepwise or self.tree.nodes[node].parent in self.slots)

    def slot_parents(self, fed: Sequence[int]) -> list[int]:
        """The tree of the slots after the text, once these nodes below the root have theirs."""
        slots = self.slots | {ROOT: -1} | {node: slot for slot, node in enumerate(fed, self.expanded_nodes)}
        return [slots[self.tree.nodes[node].parent] for node in slots if node != ROOT]

    def advance(self, tokens: Sequence[int]) -> list[int]:
        """Adds to the text, and cuts the guesses at the first token that differs. Returns the slots that stay."""
        path = [node for node in self.tree.follow(tokens) if node in self.slots]
        kept = [self.slots[node] for node in path]
        self.length += len(tokens)
        if len(path) < len(tokens):
            self.restart(self.length, self.num_uncomputed + len(tokens) - len(path))
        elif path:
            self.tree, places = self.tree.below(path[-1])
            staying = sorted((slot, places[node]) for node, slot in self.slots.items() if node in places)
            self.slots = {node: number - 1 for number, (_, node) in enumerate(staying)}
            kept += [slot for slot, _ in staying[1:]]
        return kept

    def restart(self, length: int, num_uncomputed: int) -> None:
        self.length, self.num_uncomputed, self.tree, self.slots = length, num_uncomputed, TokenTree(), {}

    def add_hints(self, hints: TokenTree) -> list[int]:
        """Their places in the tree, or none if it is full."""
        return add_hints(self.tree, hints, self.slots) if len(self.tree) + len(hints) <= _MAX_NODES else []

    def expand(self, parent: int, ranking: Ranking) -> list[Node]:
        """Adds the model's choices under `parent`, weighs hints that are there against them, and returns them all."""
        self.slots[parent] = -1 if parent == ROOT else self.expanded_nodes
        self.num_uncomputed = 0
        tree, shares, best = self.tree, dict(ranking), ranking[0][0] if ranking else None
        children = list(tree.children(parent))
        for index in children:
            hint = tree.nodes[index]
            share = shares.pop(hint.token, 0.0)
            if hint.source in UNWEIGHED_SOURCES:
                tree.nodes[index] = weighed(hint, share, agreed=hint.token == best)
        for token, share in shares.items():
            children.append(tree.add(Node(token, parent, Source.MODEL if token == best else Source.RUNNER_UP, share)))
        return [tree.nodes[index] for index in children]
