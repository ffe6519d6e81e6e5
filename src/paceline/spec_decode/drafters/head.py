"""Keeps a draft head's KV in step with the target's forward passes. The EAGLE-3 and DFlash drafters build on it."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

import numpy as np

from paceline.backends.handles import Activations
from paceline.backends.outcome import Outcome
from paceline.backends.segments import SegmentBatch, ints
from paceline.models.draft_head import DraftHead
from paceline.spec_decode.drafters.head_context import HeadContext, HiddenStateRows
from paceline.spec_decode.drafters.tree_runner import Text
from paceline.spec_decode.protocol import DraftBatch, Drafter, HiddenStateSpan

_MAX_UNCOMPUTED = 16  # Up to this many rows of a request wait, so that they can be computed with its next draft.


class HeadDrafter(Drafter):
    """Prefills alongside the target, because the hidden states of a whole prompt are too large to keep."""

    def __init__(self, head: DraftHead, context_ratio: float | None) -> None:
        self.aux_layers = head.config.aux_layers
        self.drafts_ahead = head.backend.traits.is_asynchronous
        self._model = head
        self._context_ratio = context_ratio
        self._contexts: dict[int, HeadContext] = {}

    def warm_up(self, max_requests: int) -> None:
        self._model.warm_up()

    def observe(self, new_tokens: Mapping[int, Sequence[int]]) -> None:
        """Does nothing. Tokens are of no use without their hidden states, and arrive with those."""

    def combine_hidden_states(self, hidden_states: Sequence[Activations]) -> Activations:
        return self._model.fuse(hidden_states)

    def observe_hidden_states(self, hidden_states: Activations, spans: Sequence[HiddenStateSpan]) -> None:
        model = self._model
        if [span for span in spans if span.start and span.request_id not in self._contexts]:
            # A new request hit the target's prefix cache, and is about to look for the same blocks in this one.
            self._publish_full_pages(self._contexts.values())
        to_prefill = []
        for span in spans:
            if not (context := self._contexts.get(span.request_id)):
                context = HeadContext(model.allocator, span, model.config.decoder.max_model_len, self._context_ratio)
                self._contexts[span.request_id] = context
            if not context.add(span, hidden_states):
                self._contexts.pop(span.request_id).release()
            elif context.num_uncomputed > _MAX_UNCOMPUTED:
                to_prefill.append(context)
        self._prefill(to_prefill, num_rows_left=1)  # An EAGLE-3 head's last row is the one that expands the root.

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

    def _whole_contexts(self, batch: DraftBatch) -> dict[int, HeadContext]:
        """Returns, by row, the contexts that have the hidden states of their whole text."""
        found = map(self._contexts.get, batch.request_ids)
        return {row: context for row, context in enumerate(found) if context and context.has_all_rows}

    def _texts_ahead(
        self,
        contexts: Mapping[int, HeadContext],
        outcome: Outcome,
        hidden_states: Activations,
        *,
        min_tree_slots: int,
        max_tree_slots: int,
    ) -> dict[int, Text]:
        """Returns, by row, the texts with placeholders for the outcome, whose KV the caller must then compute.

        A text that gets fewer than `min_tree_slots` after its placeholders is left out.
        """
        self._prefill(list(contexts.values()), num_rows_left=0)
        max_new_pages, max_tokens = self._model.allocator.pool.available // len(contexts), outcome.max_tokens.tolist()
        texts = {}
        for row, context in contexts.items():
            text = context.text(max_tokens[row] + max_tree_slots, max_new_pages).with_placeholders(max_tokens[row])
            if text.num_tree_slots >= min_tree_slots:
                texts[row] = text
                context.computed_ahead = hidden_states
        return texts

    def _focus(self, contexts: Iterable[HeadContext]) -> None:
        if self._model.shortlist:
            vocab_size = self._model.config.decoder.vocab_size
            self._model.focus(np.sum([context.tile_counts(vocab_size) for context in contexts], axis=0))

    def _prefill(self, contexts: Sequence[HeadContext], num_rows_left: int) -> None:
        """Computes the KV of each context's uncomputed rows, but for the last `num_rows_left`, in one forward pass."""
        chunks = [(context, count) for context in contexts if (count := context.num_uncomputed - num_rows_left)]
        if not chunks:
            return
        segments = SegmentBatch.of([context.prefill_segment(num_rows) for context, num_rows in chunks])
        inputs = self._gather([rows for context, num_rows in chunks for rows in context.first_inputs(num_rows)])
        self._model.prefill(segments, inputs)
        for context, num_rows in chunks:
            context.mark_computed(num_rows)

    def _publish_full_pages(self, contexts: Iterable[HeadContext]) -> None:
        """Computes the rows that would complete a page, which puts that page in the prefix cache.

        The target has cached the same blocks, so a later request that hits them brings no hidden states for them.
        """
        self._prefill([context for context in contexts if context.has_unpublished_page], num_rows_left=0)

    def _gather(self, parts: Sequence[HiddenStateRows]) -> Activations:
        """Copies the rows into one matrix. The matrices of the last few steps are all that they can come from."""
        backend = self._model.backend
        matrices = {id(part.matrix): part.matrix for part in parts}
        rows = ints(list(chain(*[part.rows for part in parts])))
        if len(matrices) == 1:  # as it is after a step in which every request got a draft
            return backend.take_rows(parts[0].matrix, rows)
        sources = np.repeat([id(part.matrix) for part in parts], [len(part.rows) for part in parts])
        places = [np.flatnonzero(sources == key) for key in matrices]
        taken = [backend.take_rows(matrix, rows[own]) for matrix, own in zip(matrices.values(), places, strict=True)]
        return backend.take_rows(backend.stack_rows(taken), np.concatenate(places).argsort())
