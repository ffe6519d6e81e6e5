"""The rows that expand chosen guesses, and what becomes of their logits."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

from paceline.backends.protocol import Activations, Backend, SampleSpec, Segment
from paceline.sampling.sampler import RequestSampler
from paceline.spec_decode.draft_tree import DraftTree
from paceline.spec_decode.policy.forecast import BRANCHES
from paceline.spec_decode.tree import Node

# The target's logits are taken to be the drafter's plus noise of this spread. That turns the drafter's lead over
# its other choices into a confidence, at any temperature.
_SPREAD = 0.7


class Context(Protocol):
    """One request, as a drafter holds it."""

    draft_tree: DraftTree

    def reserve(self, nodes: int) -> bool: ...

    def feed(self, nodes: Sequence[int]) -> Segment: ...

    def mark_read(self) -> None: ...


Held = TypeVar("Held", bound=Context, covariant=True)


class Part(NamedTuple, Generic[Held]):
    context: Held  # with pages reserved for the nodes
    sampler: RequestSampler
    nodes: Sequence[int]


class Expansion:
    def __init__(self, parts: Sequence[Part[Context]], vocab_size: int, branches: int = BRANCHES) -> None:
        self.segments = [part.context.feed(part.nodes) for part in parts]
        self._parts = parts
        self._vocab_size = vocab_size
        self._branches = min(branches, vocab_size)
        self._sample_specs: list[SampleSpec] = []
        for context, sampler, nodes in parts:
            for node in nodes:
                self._sample_specs.append(
                    sampler.sample_spec(len(self._sample_specs), context.draft_tree.tree.path_tokens(node), vocab_size)
                )

    def finish(self, backend: Backend, logits: Activations) -> list[tuple[int, list[Node]]]:
        """The segments' logits are the first rows. Returns the request and the children of each node in turn."""
        rankings = iter(backend.sample(logits, self._vocab_size, self._sample_specs, self._branches, _SPREAD))
        families = []
        for context, _, nodes in self._parts:
            families += [
                (context.draft_tree.request_id, context.draft_tree.expand(node, next(rankings))) for node in nodes
            ]
            context.mark_read()
        return families
