"""A decoder together with its KV cache and the pager that shares the cache out."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from paceline.backends.protocol import (
    PAGE_TOKENS,
    Activations,
    KvMover,
    KvShape,
    PageTable,
    ProgramRunner,
    SampleSpec,
    Segment,
    pages_for,
    shared_table,
)
from paceline.engine.batch import Batch, BatchLayout, Drafts, ForwardResult, RequestRows
from paceline.kv_cache.allocator import KvState, PageAllocator
from paceline.kv_cache.manager import OffloadPool
from paceline.kv_cache.offload import OffloadStream, StreamedRequest
from paceline.kv_cache.partial.page_tables import visible_pages
from paceline.kv_cache.partial.protocol import Blocks
from paceline.models.attention import Attend, Attention
from paceline.models.decoder import Decoder
from paceline.models.projections import linear_shapes, vocabulary_projections


class ModelOutput(NamedTuple):
    logits: Activations
    aux_hidden_states: Sequence[Activations]
    retrieved_blocks: dict[int, Blocks]


class ModelRunner:
    def __init__(self, decoder: Decoder, kv_shape: KvShape, allocator: PageAllocator, max_model_len: int) -> None:
        self.backend = decoder.backend
        self.vocab_size = decoder.config.vocab_size
        self.kv_shape = kv_shape
        self.allocator = allocator
        self.max_model_len = max_model_len
        shapes = linear_shapes(decoder.config, decoder.weight_format, decoder.tp_group.shard)
        self.weight_bytes = sum(map(self.backend.linear_bytes, shapes))
        self.slot_share = self.backend.page_bytes(kv_shape) / PAGE_TOKENS / self.weight_bytes  # one token's KV
        self.decoder = decoder
        self._cache = self.backend.new_cache(kv_shape, allocator.pool.size)
        self._runner = self.backend.new_runner()
        self._offload: tuple[OffloadPool, KvMover] | None = None

    def attention(self, segments: Sequence[Segment]) -> Attention:
        return self.decoder.attention(self._cache, segments)

    def forward(self, segments: Sequence[Segment]) -> Activations:
        return self.run(self.attention(segments)).logits

    def run(self, attention: Attention, aux_layers: Sequence[int] = (), attend: Attend | None = None) -> ModelOutput:
        decoder, retrieved = self.decoder, {}
        program = partial(decoder.forward, aux_layers, attend or self.backend.attend)
        # Another `attend` has work on the host between the layers, which no recording would repeat.
        runner = ProgramRunner() if attend else self._runner
        (logits,), aux_hidden_states = runner.run(program, attention.rows, variant=tuple(aux_layers))
        for index, segment in enumerate(attention.segments):
            if segment.retrieval:
                own = np.stack([attention.chosen_blocks(index, layer) for layer in range(decoder.config.layers)])
                retrieved[index] = decoder.tp_group.all_gather_blocks(own, decoder.config)
        return ModelOutput(logits, aux_hidden_states, retrieved)

    def execute(self, batch: Batch, drafts: Drafts) -> ForwardResult:
        """Runs a step's forward pass."""
        layout = BatchLayout(batch, drafts)
        segments = [*batch.aux_segments, *(_segment(rows, self.kv_shape.num_layers) for rows in layout.requests)]
        attention = self.attention(segments)
        errors: Mapping[int, str] = {}
        if streamed := _streamed_requests(layout, segments):
            assert self._offload is not None
            stream = OffloadStream(*self._offload, streamed)

            def attend(qkv: Activations, plan: Any, layer: int, *rest: Any) -> Activations:
                stream.before_attention(layer)
                attended = self.backend.attend(qkv, plan, layer, *rest)
                stream.after_attention(layer, attention.chosen_blocks)
                return attended

            with stream.streaming():
                output = self.run(attention, drafts.aux_layers, attend)
            errors = stream.errors
        else:
            output = self.run(attention, drafts.aux_layers)
        return ForwardResult(
            layout=layout,
            segments=segments,
            logits=output.logits,
            aux_hidden_states=output.aux_hidden_states,
            retrieved_blocks=output.retrieved_blocks,
            errors=errors,
        )

    def enable_offloading(self, pool: OffloadPool) -> None:
        self._offload = pool, self.backend.new_mover(self._cache, pool.store)

    def copy_slots(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self.backend.copy_slots(self._cache, sources, targets)

    def compact(self, state: KvState, tree_start: int, path: Sequence[int]) -> None:
        """Makes a path through the tree that begins at slot `tree_start` a chain from there."""

        def slot(index: int) -> int:
            page, offset = divmod(tree_start + index, PAGE_TOKENS)
            return state.page_in_memory(page) * PAGE_TOKENS + offset

        if moves := [(slot(node), slot(depth)) for depth, node in enumerate(path) if node != depth]:
            self.copy_slots(*zip(*moves, strict=True))

    @contextmanager
    def borrowed_pages(self, slots: int) -> Iterator[PageTable]:
        with self.allocator.borrowed(slots) as pages:
            yield shared_table(pages)

    def warm_up(self, tapped: Sequence[int] = ()) -> None:
        """Compiles and records now what would otherwise stall the first requests."""
        for rows, count in self.backend.traits.warm_up_passes:
            with self.borrowed_pages(1) as page:  # every row writes there, and nothing reads the results
                each, slot = rows // count, int(page[0, 0, 0]) * PAGE_TOKENS
                table = page.repeat(pages_for(each), axis=-1)
                segment = Segment([0] * each, range(each), each, table, logit_rows=each)
                logits = self.run(self.attention([segment] * count), tapped).logits
                self.copy_slots([slot], [slot + 1])
                self.backend.sample(logits, self.vocab_size, [SampleSpec(0)])

    def bytes_a_pass(self, context: int) -> int:
        """That a pass of a dense model reads. An embedding that is not also the output matrix is only looked up in."""
        decoder = self.decoder
        unread = vocabulary_projections(decoder.config, decoder.tp_group.shard)[:-1]
        weights = self.weight_bytes - sum(self.backend.linear_bytes(one.shape(decoder.weight_format)) for one in unread)
        return weights + pages_for(context) * self.backend.page_bytes(self.kv_shape)

    def time_pass(self, rows: int, context: int = 0) -> float:
        """Seconds to compute logits for `rows` tokens after `context` slots, whose contents do not matter."""
        with self.borrowed_pages(context + rows) as table:
            started = time.perf_counter()
            self.forward([Segment([0] * rows, range(context, context + rows), context + rows, table, logit_rows=rows)])
            self.backend.synchronize()
            return time.perf_counter() - started

    def time_attending(self) -> float:
        """Seconds of arithmetic for one row to attend to one token, in all layers."""
        config, heads, traits = self.decoder.config, self.decoder.heads, self.backend.traits
        rows, slots = traits.num_probe_rows, traits.num_probe_pages * PAGE_TOKENS
        width = (len(heads.queries) + 2 * len(heads.keys)) * config.head_dim
        qkv = self.backend.from_host(np.zeros((rows, width), np.float32))
        settings = self.backend.new_attention(scale=1.0, rope=config.rope, query_norm=None, key_norm=None)
        with self.borrowed_pages(1) as page:  # read again and again, so that memory plays no part
            segment = Segment([0] * rows, range(rows), slots, page.repeat(traits.num_probe_pages, axis=-1))
            attention = self.attention([segment])
            self.backend.synchronize()
            started = time.perf_counter()
            self.backend.attend(qkv, attention.rows.plans[0], 0, settings)
            self.backend.synchronize()
            return (time.perf_counter() - started) * config.layers / rows / slots


def _segment(rows: RequestRows, num_layers: int) -> Segment:
    """Describes one request's rows to the back end."""
    scheduled, draft = rows.scheduled, rows.draft
    start, end = scheduled.start, scheduled.end
    pages = visible_pages(rows.request.kv, scheduled.selection, end + len(draft), num_layers)
    return Segment(
        token_ids=rows.request.tokens[start:end] + [node.token for node in draft.nodes],
        positions=[*range(start, end), *(end - 1 + depth for depth in draft.depths())],
        seq_len=scheduled.num_visible_slots + len(draft),
        pages=pages.table,
        parents=[node.parent for node in draft.nodes],
        logit_rows=rows.num_logit_rows,
        source_layers=pages.source_layers,
        retrieval=scheduled.selection.retrieval,
    )


def _streamed_requests(layout: BatchLayout, segments: Sequence[Segment]) -> list[StreamedRequest]:
    """The requests whose segments read from staging pages, which the pass must fill from the offload store."""
    streamed = []
    for rows in layout.requests:
        segment = segments[rows.segment_index]
        if segment.source_layers is not None:
            request = StreamedRequest(
                request_id=rows.request.request_id,
                segment_index=rows.segment_index,
                kv=rows.request.kv,
                selection=rows.scheduled.selection,
                end=rows.scheduled.end,
                table=segment.pages,
                source_layers=segment.source_layers,
            )
            streamed.append(request)
    return streamed
