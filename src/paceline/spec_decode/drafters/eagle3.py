"""Drafts with an EAGLE-3 head, from the auxiliary hidden states of the target's forward passes."""

import time
from collections.abc import Iterable, Mapping, Sequence
from itertools import count, groupby

from paceline.backends.protocol import Activations
from paceline.models.eagle3 import Eagle3Model
from paceline.spec_decode.draft_tree import DraftTree
from paceline.spec_decode.drafters.eagle3_context import Eagle3Context, HiddenStateRef
from paceline.spec_decode.drafters.expansion import ExpandedNode, ExpansionBatch
from paceline.spec_decode.drafters.local import LocalDrafter, RequestsById, reserve_nodes
from paceline.spec_decode.policy.budget import Budget
from paceline.spec_decode.policy.latency_model import LatencyModel
from paceline.spec_decode.protocol import HiddenStateSpan

_MAX_UNCOMPUTED = 16  # Up to this many rows of a request wait, so that they can join the first pass of its next draft.


class Eagle3Drafter(LocalDrafter):
    """Prefills alongside the target, because the hidden states of a whole prompt are too large to keep."""

    def __init__(
        self, head: Eagle3Model, latency_model: LatencyModel, context_ratio: float | None, branches: int
    ) -> None:
        super().__init__(latency_model)
        self.aux_layers = head.config.aux_layers
        self._model = head
        self._context_ratio = context_ratio
        self._branches = branches
        self._contexts: dict[int, Eagle3Context] = {}

    def observe(self, request_id: int, token_ids: Sequence[int]) -> None:
        """Does nothing. Tokens are of no use without their hidden states, and arrive with those."""

    def observe_hidden_states(self, hidden_states: Sequence[Activations], spans: Sequence[HiddenStateSpan]) -> None:
        model = self._model
        if any(span.start and span.request_id not in self._contexts for span in spans):
            # A new request hit the target's prefix cache, and is about to look for the same blocks in this one.
            self._publish_full_pages(self._contexts.values())
        fused = model.fuse(hidden_states)
        rows = count()
        to_prefill = []
        for span in spans:
            if not (context := self._contexts.get(span.request_id)):
                context = Eagle3Context(model.allocator, span, model.config.decoder.max_model_len, self._context_ratio)
                self._contexts[span.request_id] = context
            context.add(span, [HiddenStateRef(fused, next(rows)) for _ in range(span.rows)])
            if not context.reserve():
                self._contexts.pop(span.request_id).release()
            elif context.draft_tree.num_uncomputed > _MAX_UNCOMPUTED:
                to_prefill.append(context)
        self._prefill(to_prefill, num_rows_left=1)  # The last row is the one that expands the root.

    def truncate(self, request_id: int, num_tokens: int) -> None:
        context = self._contexts.get(request_id)
        if context and not context.truncate(num_tokens, self._model.copy_slots):
            self._contexts.pop(request_id).release()  # The next span starts a new context from the prefix cache.

    def release(self, request_id: int) -> None:
        if context := self._contexts.pop(request_id, None):
            try:
                self._publish_full_pages([context])
            finally:
                context.release()

    def _draft_tree(self, request_id: int) -> DraftTree | None:
        return context.draft_tree if (context := self._contexts.get(request_id)) and context.can_draft else None

    def _begin_round(self, trees: list[DraftTree], requests: RequestsById, budget: Budget) -> list[DraftTree]:
        for draft_tree in trees:
            draft_tree.add_hints(requests[draft_tree.request_id].hint)
        return trees

    def _expand(self, nodes_by_request: Mapping[int, list[int]], requests: RequestsById) -> list[ExpandedNode]:
        model = self._model
        if not (items := reserve_nodes(self._contexts, nodes_by_request, requests)):
            return []
        model.backend.synchronize()
        started = time.perf_counter()
        batch = ExpansionBatch(items, model.config.decoder.vocab_size, self._branches)
        inputs = self._gather([ref for context, _, nodes in items for ref in context.expansion_inputs(nodes)])
        logits, outputs = model.forward(batch.segments, inputs)
        rows = count()
        for context, _, nodes in items:
            context.outputs |= {node: HiddenStateRef(outputs, next(rows)) for node in nodes}
        expanded = batch.finish(model.backend, logits)
        self._latency_model.observe_pass(batch.segments, time.perf_counter() - started)
        return expanded

    def _prefill(self, contexts: Sequence[Eagle3Context], num_rows_left: int) -> None:
        """Computes the KV of each context's uncomputed rows, but for the last `num_rows_left`, in one forward pass."""
        chunks = [
            (context, num_rows)
            for context in contexts
            if (num_rows := context.draft_tree.num_uncomputed - num_rows_left)
        ]
        if not chunks:
            return
        segments = [context.prefill_segment(num_rows) for context, num_rows in chunks]
        inputs = self._gather([ref for context, num_rows in chunks for ref in context.prefill_inputs(num_rows)])
        self._model.forward(segments, inputs)
        for context, num_rows in chunks:
            context.finish_prefill(num_rows)

    def _publish_full_pages(self, contexts: Iterable[Eagle3Context]) -> None:
        """Computes the rows that would complete a page, which puts that page in the prefix cache.

        The target has cached the same blocks, so a later request that hits them brings no hidden states for them.
        """
        self._prefill([context for context in contexts if context.has_unpublished_page], num_rows_left=0)

    def _gather(self, refs: Sequence[HiddenStateRef]) -> Activations:
        """Copies the rows into one matrix, with one operation for each run of rows that share a matrix."""
        backend = self._model.backend
        runs = (list(run) for _, run in groupby(refs, lambda ref: id(ref.matrix)))
        return backend.stack_rows([backend.take_rows(run[0].matrix, [ref.row for ref in run]) for run in runs])
