"""Drafts with an EAGLE-3 head, from the features that the target's passes leave."""

import time
from collections.abc import Iterable, Mapping, Sequence
from itertools import count, groupby

from paceline.backends.protocol import Activations
from paceline.models.eagle3 import Eagle3Model
from paceline.spec_decode.draft_tree import DraftTree
from paceline.spec_decode.drafters.eagle3_context import Eagle3Context, State
from paceline.spec_decode.drafters.expansion import Expansion
from paceline.spec_decode.drafters.local import LocalDrafter, Orders, reserved_parts
from paceline.spec_decode.policy.budget import Budget
from paceline.spec_decode.policy.latency_model import LatencyModel
from paceline.spec_decode.protocol import HiddenStateSpan
from paceline.spec_decode.tree import Node

_MAX_UNREAD = 16  # up to this many features wait, to share the pass that begins the next draft


class Eagle3Drafter(LocalDrafter):
    def __init__(
        self, head: Eagle3Model, latency_model: LatencyModel, context_ratio: float | None, branches: int
    ) -> None:
        super().__init__(latency_model)
        self.aux_layers = head.config.aux_layers
        self._head = head
        self._context_ratio = context_ratio
        self._branches = branches
        self._contexts: dict[int, Eagle3Context] = {}

    def observe(self, request_id: int, token_ids: Sequence[int]) -> None:
        """Tokens are of no use without their features, and come with them."""

    def observe_hidden_states(self, features: Sequence[Activations], spans: Sequence[HiddenStateSpan]) -> None:
        head, rows, behind = self._head, count(), []
        if any(span.start and span.request_id not in self._contexts for span in spans):
            self._fill_pages(self._contexts.values())
        fused = head.fuse(features)
        for span in spans:
            if not (context := self._contexts.get(span.request_id)):
                context = Eagle3Context(head.allocator, span, head.config.layer.max_model_len, self._context_ratio)
                self._contexts[span.request_id] = context
            context.add(span, [State(fused, next(rows)) for _ in range(span.rows)])
            if not context.reserve():
                self._contexts.pop(span.request_id).release()
            elif context.draft_tree.num_uncomputed > _MAX_UNREAD:
                behind.append(context)
        self._read(behind, keep=1)

    def release(self, request_id: int) -> None:
        if context := self._contexts.pop(request_id, None):
            try:
                self._fill_pages([context])
            finally:
                context.release()

    def _draft_tree(self, request_id: int) -> DraftTree | None:
        return context.draft_tree if (context := self._contexts.get(request_id)) and context.is_current else None

    def _begin(self, trees: list[DraftTree], orders: Orders, budget: Budget) -> list[DraftTree]:
        for draft_tree in trees:
            draft_tree.add_hints(orders[draft_tree.request_id].hint)
        return trees

    def _expand(self, nodes_of: Mapping[int, list[int]], orders: Orders) -> list[tuple[int, list[Node]]]:
        head = self._head
        if not (parts := reserved_parts(self._contexts, nodes_of, orders)):
            return []
        head.backend.synchronize()
        started = time.perf_counter()
        expansion = Expansion(parts, head.config.layer.vocab_size, self._branches)
        states = self._gather([state for context, _, nodes in parts for state in context.inputs(nodes)])
        logits, outputs = head.forward(expansion.segments, states)
        rows = count()
        for context, _, nodes in parts:
            context.outputs |= {node: State(outputs, next(rows)) for node in nodes}
        families = expansion.finish(head.backend, logits)
        self._latency_model.observe_pass(expansion.segments, time.perf_counter() - started)
        return families

    def _read(self, contexts: Sequence[Eagle3Context], keep: int) -> None:
        reads = [(one, *one.read(rows)) for one in contexts if (rows := one.draft_tree.num_uncomputed - keep)]
        if reads:
            states = self._gather([state for _, _, own in reads for state in own])
            self._head.forward([segment for _, segment, _ in reads], states)
        for context, _, own in reads:
            context.mark_read(len(own))

    def _fill_pages(self, contexts: Iterable[Eagle3Context]) -> None:
        """The target has cached these pages, so no request that finds them there will bring their features."""
        self._read([context for context in contexts if context.fills_a_page], keep=0)

    def _gather(self, states: Sequence[State]) -> Activations:
        ops, runs = self._head.backend, (list(run) for _, run in groupby(states, lambda state: id(state.matrix)))
        return ops.stack_rows([ops.take_rows(run[0].matrix, [state.row for state in run]) for run in runs])
