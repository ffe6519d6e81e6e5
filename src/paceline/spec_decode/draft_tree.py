"""The token tree that a draft model is growing for one request, and the KV slots of its nodes."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from paceline.backends.segments import ROOT
from paceline.spec_decode.hints import LOOKUP_SOURCES, add_hints, rescore
from paceline.spec_decode.tree import Node, Source, TokenTree

Ranking = list[tuple[int, float]]

_MAX_NODES = 768
_NODES_PER_EXPANSION = 4  # How many children an expansion is assumed to add, in keeping to _MAX_NODES.


@dataclass(eq=False)
class DraftTree:
    """Tracks which nodes the draft model has run on. It holds no tensors, so the simulator can use it too.

    To *expand* a node is to run the model on its token, which fills one KV slot and gives the node its children.
    Expanding ROOT runs the model on the uncomputed end of the request's text. The tree outlives the round for as long
    as the committed tokens follow it.
    """

    request_id: int
    max_slots: int  # The text and the expanded nodes together must fit in this many KV slots.
    num_tokens: int = 0  # The length of the text in the draft model's context.
    num_uncomputed: int = 0  # How many of the text's last tokens have no KV yet.
    max_depth: int = 0
    # In EAGLE-3 a node's input is its parent's output, so the two cannot be expanded in the same forward pass.
    needs_parent_output: bool = False
    token_tree: TokenTree = field(default_factory=TokenTree)
    # The KV slot of each expanded node, counted from the end of the text. ROOT has slot -1.
    slots: dict[int, int] = field(default_factory=dict)

    @property
    def is_root_expanded(self) -> bool:
        return ROOT in self.slots

    @property
    def num_expanded(self) -> int:
        """How many KV slots the tree takes after the text. ROOT is part of the text, and so does not count."""
        return len(self.slots) - (ROOT in self.slots)

    @property
    def max_new_expansions(self) -> int:
        """How many more nodes can be expanded before the context or the tree is full."""
        free_slots = self.max_slots - self.num_tokens - self.num_expanded
        return max(0, min(free_slots, (_MAX_NODES - len(self.token_tree)) // _NODES_PER_EXPANSION))

    def can_expand(self, node: int) -> bool:
        """Whether the next forward pass could expand this node."""
        if node in self.slots:
            return False
        return not self.needs_parent_output or self.token_tree.nodes[node].parent in self.slots

    def slot_parents(self, new_nodes: Sequence[int]) -> list[int]:
        """Returns `Segment.parents` for a forward pass that expands `new_nodes`, which must not include ROOT."""
        slots = self.slots | {ROOT: -1} | {node: slot for slot, node in enumerate(new_nodes, self.num_expanded)}
        return [slots[self.token_tree.nodes[node].parent] for node in slots if node != ROOT]

    def advance(self, tokens: Sequence[int]) -> list[int]:
        """Appends committed tokens to the text, and returns the slots whose KV is still valid, in their new order.

        If all the tokens are expanded nodes, the subtree under the last one is kept. Otherwise the tree is dropped.
        """
        path = [node for node in self.token_tree.follow(tokens) if node in self.slots]
        kept_slots = [self.slots[node] for node in path]
        self.num_tokens += len(tokens)
        if len(path) < len(tokens):
            self.reset(self.num_tokens, self.num_uncomputed + len(tokens) - len(path))
        elif path:
            self.token_tree, new_index = self.token_tree.below(path[-1])
            # The first survivor is the new root, whose slot is already among those of the path.
            survivors = sorted((slot, new_index[node]) for node, slot in self.slots.items() if node in new_index)
            self.slots = {node: new_slot for new_slot, (_, node) in enumerate(survivors, -1)}
            kept_slots += [slot for slot, _ in survivors[1:]]
        return kept_slots

    def reset(self, num_tokens: int, num_uncomputed: int) -> None:
        """Drops every node, and starts again after a text of this length."""
        self.num_tokens = num_tokens
        self.num_uncomputed = num_uncomputed
        self.token_tree = TokenTree()
        self.slots = {}

    def add_hints(self, hints: TokenTree) -> list[int]:
        """Merges another tree's nodes into this one and returns their indices. Adds none if they would not all fit."""
        if len(self.token_tree) + len(hints) > _MAX_NODES:
            return []
        return add_hints(self.token_tree, hints, self.slots)

    def expand(self, parent: int, ranking: Ranking) -> list[Node]:
        """Adds the model's choices under `parent`, rescores the hints that are there, and returns all its children."""
        self.slots[parent] = -1 if parent == ROOT else self.num_expanded
        self.num_uncomputed = 0
        tree = self.token_tree
        confidences = dict(ranking)
        first_choice = ranking[0][0] if ranking else None
        children = list(tree.children(parent))
        for index in children:
            hint = tree.nodes[index]
            confidence = confidences.pop(hint.token, 0.0)
            if hint.source in LOOKUP_SOURCES:
                tree.nodes[index] = rescore(hint, confidence, is_first_choice=hint.token == first_choice)
        for token, confidence in confidences.items():
            source = Source.MODEL if token == first_choice else Source.RUNNER_UP
            children.append(tree.add(Node(token, parent, source, confidence)))
        return [tree.nodes[index] for index in children]
