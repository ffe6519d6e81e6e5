"""Keeps a draft head's KV in step with the target's forward passes. The EAGLE-3 and DFlash drafters build on it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from paceline.backends.handles import Activations
from paceline.backends.segments import SegmentBatch, ints
from paceline.models.draft_head import DraftHead
from paceline.spec_decode.drafters.head_context import HeadContext
from paceline.spec_decode.drafters.tree_runner import TextBatch
from paceline.spec_decode.protocol import DraftBatch, Drafter, DraftRequest, PassRows


class NewRows(NamedTuple):
    """The rows of the tokens that the last round has given some requests. Their KV is yet to be written."""

    batch: DraftBatch
    texts: TextBatch
    segments: SegmentBatch
    inputs: Activations


class HeadDrafter(Drafter):
    """Prefills alongside the target, because the hidden states of a whole prompt are too large to keep.

    A round's own rows need the tokens that it sampled, so the next `draft` writes those.
    """

    def __init__(self, head: DraftHead, context_ratio: float | None) -> None:
        self.aux_layers = head.config.aux_layers
        self._model = head
        self._context_ratio = context_ratio
        self._contexts: dict[int, HeadContext] = {}
        # Of the target's last pass.
        self._hidden_states: Sequence[Activations] = ()
        self._fused: Activations | None = None
        self._lengths: dict[int, int] = {}  # of each text before that pass gave it tokens, by request id
        self._num_slots = 0  # of a text in the last round, on average
        self._learn: Callable[[], object] = list  # from this step's drafting, once that is done

    def warm_up(self, max_requests: int) -> None:
        self._model.warm_up(max_requests)

    def learn(self) -> None:
        learn, self._learn = self._learn, list
        learn()

    def observe(self, hidden_states: Sequence[Activations], rows: PassRows) -> None:
        self._hidden_states, self._fused = hidden_states, None
        self._lengths = {request.request_id: request.kv.computed for request in rows.requests}
        for request in rows.requests[rows.num_prompts :]:
            if request.is_live and (context := self._contexts.get(request.request_id)):
                context.resume_at(request.kv.computed - 1)
        if rows.num_prompts:
            self._prefill(rows)

    def take_back(self, request: DraftRequest, tokens: list[int]) -> None:
        if context := self._contexts.get(request.request_id):
            context.take_back()

    def release(self, request: DraftRequest) -> None:
        if context := self._contexts.pop(request.request_id, None):
            context.publish()
            context.release()

    def _new_rows(self, batch: DraftBatch, tree_slots: range, *, has_logits: bool) -> NewRows | None:
        """Returns the rows of the requests that get slots for those and for a tree, if there are any."""
        starts = [self._lengths[request.request_id] for request in batch.requests]
        columns = batch.requests, starts, (batch.lengths + batch.max_pending).tolist()
        ends = {}
        for row, (request, start, length) in enumerate(zip(*columns, strict=True)):
            context = self._contexts.get(request.request_id) or self._new_context(request, start - 1)
            if text := context.end(start - 1, length - 1, tree_slots):
                ends[row] = text
        if not ends:
            return None
        ready, vocab_size = batch.take(list(ends)), self._model.config.decoder.vocab_size
        texts = TextBatch(list(ends.values()), [request.sampler for request in ready.requests], vocab_size)
        text_ends, first_tokens = texts.ends(ready), ints([starts[row] for row in ends])
        self._num_slots = int(text_ends.num_slots.sum()) // len(ends)
        if self._model.shortlist and tree_slots[-1]:
            contexts = [self._contexts[request.request_id] for request in ready.requests]
            self._model.focus(np.sum([context.tile_counts(vocab_size) for context in contexts], axis=0))
        segments = batch.table.new_token_segments(text_ends, first_tokens, vocab_size, has_logits=has_logits)
        return NewRows(ready, texts, segments, batch.table.take_sampled_rows(self._fuse(), text_ends, first_tokens))

    def _keep_up(self, batch: DraftBatch) -> None:
        """Writes the new rows in a round with no drafts. The next draft would be poor without its latest rows."""
        if new := self._new_rows(batch, range(1), has_logits=False):
            self._model.prefill(new.segments, new.inputs)

    def _prefill(self, rows: PassRows) -> None:
        """Writes the rows whose next token is known. Even a request that wants no drafts fills the prefix cache."""
        segments, contexts = [], []
        pass_rows: list[int] = []
        columns = rows.requests[: rows.num_prompts], rows.counts.tolist(), rows.last_rows.tolist()
        for request, count, last_row in zip(*columns, strict=False):
            start, end = request.kv.computed - count, min(request.kv.computed, len(request.tokens) - 1)
            if request.is_live and (request.sampler.params.speculative or start < request.prompt_length):
                context = self._contexts.get(request.request_id) or self._new_context(request, start)
                context.resume_at(start)
                if start < end and (segment := context.prefill_segment(start, end)):
                    segments.append(segment)
                    pass_rows += range(last_row + 1 - count, last_row + 1 - count + end - start)
                    contexts.append(context)
        if segments:
            self._model.prefill(SegmentBatch.of(segments), self._model.backend.take_rows(self._fuse(), pass_rows))
        for context in contexts:
            context.finish_prefill()

    def _new_context(self, request: DraftRequest, start: int) -> HeadContext:
        # The request may have hit the target's prefix cache, and is about to look for the same blocks in this one.
        for other in self._contexts.values() if start else ():
            other.publish()
        model = self._model
        context = HeadContext(model.allocator, request, start, model.config.decoder.max_model_len, self._context_ratio)
        self._contexts[request.request_id] = context
        return context

    def _fuse(self) -> Activations:
        if self._fused is None:
            self._fused = self._model.fuse(self._hidden_states)
        return self._fused
