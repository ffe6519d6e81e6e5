"""Expands draft nodes in a batch: builds the rows for a forward pass, and turns its logits into children."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from paceline.backends.protocol import Activations, Backend
from paceline.backends.sampling import SampleBatch
from paceline.backends.segments import Segment, ints
from paceline.sampling.sampler import RequestSampler
from paceline.spec_decode.draft_tree import DraftTree
from paceline.spec_decode.policy.forecast import BRANCHES
from paceline.spec_decode.tree import Node, TreeBatch

# The target's logits are modelled as the drafter's plus noise of this scale. That turns the lead of one token over the
# drafter's other choices into a confidence, at any temperature.
_LOGIT_NOISE_SCALE = 0.7


class ExpandableContext(Protocol):
    """A drafter's state for one request: its text, its draft tree and the KV of both."""

    draft_tree: DraftTree

    def reserve(self, num_nodes: int) -> bool:
        """Allocates pages for the text, the expanded nodes and `num_nodes` more. Returns False if there are too few."""

    def expansion_segment(self, nodes: Sequence[int]) -> Segment:
        """Returns the rows that expand `nodes`, with one row of logits for each. Their pages must be reserved."""

    def finish_expansion(self) -> None:
        """Records the KV that the pass wrote. Called after the tree has been given the new children."""


ContextT = TypeVar("ContextT", bound=ExpandableContext, covariant=True)


class NodesToExpand(NamedTuple, Generic[ContextT]):
    """The nodes of one request that a forward pass expands."""

    context: ContextT  # It has reserved pages for the nodes.
    sampler: RequestSampler
    nodes: Sequence[int]


class ExpandedNode(NamedTuple):
    request_id: int
    children: list[Node]


class ExpansionBatch:
    """The draft rows of one forward pass. The caller runs the model on `segments`, and then calls `finish`."""

    def __init__(
        self, items: Sequence[NodesToExpand[ExpandableContext]], vocab_size: int, branches: int = BRANCHES
    ) -> None:
        self.segments = [item.context.expansion_segment(item.nodes) for item in items]
        self._items = items
        self._vocab_size = vocab_size
        self._branches = min(branches, vocab_size)
        trees = TreeBatch.of([item.context.draft_tree.token_tree.nodes for item in items])
        rows = [(index, node) for index, item in enumerate(items) for node in item.nodes]
        paths = [items[index].context.draft_tree.token_tree.path_tokens(node) for index, node in rows]
        grammars = [items[index].sampler.grammar for index, _ in rows]
        self._batch = SampleBatch(
            [item.sampler for item in items],
            trees.tokens,
            trees.parents,
            np.arange(len(rows)),
            ints([index for index, _ in rows]),
            ints([node for _, node in rows]),
            ints(list(map(len, paths))),
            {row: grammar.mask(paths[row]) for row, grammar in enumerate(grammars) if grammar},
        )

    def finish(self, backend: Backend, logits: Activations) -> list[ExpandedNode]:
        """Gives each node its children, and returns them node by node. `logits` must begin with this batch's rows."""
        if not self._items:
            return []
        tokens, probs = backend.sample(logits, self._vocab_size, self._batch, self._branches, _LOGIT_NOISE_SCALE)
        rankings = (
            [(token, prob) for token, prob in zip(*row, strict=True) if token >= 0]
            for row in zip(tokens.tolist(), probs.tolist(), strict=True)
        )
        expanded = []
        for context, _, nodes in self._items:
            draft_tree = context.draft_tree
            expanded += [ExpandedNode(draft_tree.request_id, draft_tree.expand(node, next(rankings))) for node in nodes]
            context.finish_expansion()
        return expanded
