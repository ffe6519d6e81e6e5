"""The third stage of a step: one forward pass of a model over its KV cache."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np

from paceline.backends.protocol import (
    PAGE_TOKENS,
    Activations,
    Attention,
    AttentionPlan,
    Backend,
    KvMover,
    Outputs,
    PageTable,
    ProgramRunner,
    Rows,
    SampleSpec,
    Segment,
    pages_for,
    shared_table,
)
from paceline.distributed.shard import TensorParallelGroup
from paceline.engine.batch import Batch, BatchLayout, Drafts, ForwardResult, RequestRows
from paceline.kv_cache.allocator import KvState, PageAllocator
from paceline.kv_cache.groups import KvCacheLayout, PagedKvCache
from paceline.kv_cache.manager import OffloadPool
from paceline.kv_cache.offload import OffloadStream, StreamedRequest
from paceline.kv_cache.partial.page_tables import visible_pages
from paceline.kv_cache.partial.protocol import Blocks
from paceline.models.decoder import Decoder
from paceline.models.layers import Attend, ForwardContext
from paceline.models.weight_loader import WeightInventory


class ModelOutput(NamedTuple):
    logits: Activations
    aux_hidden_states: Sequence[Activations]
    retrieved_blocks: dict[int, Blocks]  # by segment index, as [num_layers, KV heads of all ranks, count]


class ModelRunner:
    """A decoder with its KV cache and that cache's allocator.

    The engine calls `execute` on the target's runner. A draft model has a runner too, and calls `forward`.
    """

    def __init__(
        self,
        decoder: Decoder,
        *,
        inventory: WeightInventory,
        backend: Backend,
        tp_group: TensorParallelGroup,
        kv_layout: KvCacheLayout,
        allocator: PageAllocator,
        max_model_len: int,
    ) -> None:
        self.decoder = decoder
        self.backend = backend
        self.tp_group = tp_group
        self.allocator = allocator
        self.kv_cache = PagedKvCache(backend, kv_layout, allocator.pool.size)
        self.vocab_size = decoder.spec.vocab_size
        self.max_model_len = max_model_len
        self.weight_bytes = inventory.num_bytes(backend)
        # The bytes of one token's KV as a share of the weights' bytes. The latency model prices context with it.
        self.slot_share = self.kv_cache.page_bytes / PAGE_TOKENS / self.weight_bytes
        self._inventory = inventory
        self._program_runner = backend.new_runner()
        self._offload: tuple[OffloadPool, KvMover] | None = None

    def enable_offloading(self, pool: OffloadPool) -> None:
        self._offload = pool, self.kv_cache.new_mover(pool.store)

    def execute(self, batch: Batch, drafts: Drafts) -> ForwardResult:
        """Runs a step's forward pass over the scheduled tokens and their drafts."""
        layout = BatchLayout(batch, drafts)
        num_layers = self.kv_cache.layout.num_layers
        segments = [*batch.aux_segments, *(_segment(rows, num_layers) for rows in layout.requests)]
        stream = None
        if self._offload and (streamed := _streamed_requests(layout, segments)):
            stream = OffloadStream(*self._offload, streamed)
        with stream.streaming() if stream else nullcontext():
            output = self.run(segments, drafts.aux_layers, stream)
        return ForwardResult(
            layout=layout,
            segments=segments,
            logits=output.logits,
            aux_hidden_states=output.aux_hidden_states,
            retrieved_blocks=output.retrieved_blocks,
            errors=stream.errors if stream else {},
        )

    def forward(self, segments: Sequence[Segment]) -> Activations:
        """Runs a forward pass, and returns just its logits."""
        return self.run(segments).logits

    def run(
        self, segments: Sequence[Segment], aux_layers: Sequence[int] = (), stream: OffloadStream | None = None
    ) -> ModelOutput:
        """Every forward pass goes through here, so that tensor parallelism can have the workers repeat it."""
        rows = self.kv_cache.plan(segments)
        program_runner = self._program_runner
        attend: Attend = self.backend.attend
        if stream:
            # Streaming has work on the host between the layers, which a CUDA graph would not repeat.
            program_runner = ProgramRunner()
            attend = partial(self._attend_streaming, stream, rows)
        program = partial(self._forward_program, aux_layers, attend)
        (logits,), aux_hidden_states = program_runner.run(program, rows, variant=tuple(aux_layers))
        refreshes = [index for index, segment in enumerate(segments) if segment.retrieval]
        return ModelOutput(logits, aux_hidden_states, {index: self._retrieved(rows, index) for index in refreshes})

    def copy_slots(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self.kv_cache.copy_slots(sources, targets)

    def compact(self, kv: KvState, tree_start: int, path: Sequence[int]) -> None:
        """Moves the KV of a path through a draft tree to consecutive slots. The tree begins at slot `tree_start`."""

        def slot(node: int) -> int:
            block, offset = divmod(tree_start + node, PAGE_TOKENS)
            return kv.page_in_memory(block) * PAGE_TOKENS + offset

        if moves := [(slot(node), slot(depth)) for depth, node in enumerate(path) if node != depth]:
            self.copy_slots(*zip(*moves, strict=True))

    @contextmanager
    def borrowed_pages(self, num_slots: int) -> Iterator[PageTable]:
        """Lends a page table to a forward pass that belongs to no request."""
        with self.allocator.borrowed(num_slots) as pages:
            yield shared_table(pages)

    def warm_up(self, aux_layers: Sequence[int] = ()) -> None:
        """Compiles kernels and records graphs now, so that the first requests do not wait for that."""
        for num_rows, num_segments in self.backend.traits.warm_up_passes:
            with self.borrowed_pages(1) as page:  # every row writes to this page, and nothing reads the results
                length = num_rows // num_segments
                table = page.repeat(pages_for(length), axis=-1)
                segment = Segment([0] * length, range(length), length, table, logit_rows=length)
                logits = self.run([segment] * num_segments, aux_layers).logits
                slot = int(page[0, 0, 0]) * PAGE_TOKENS
                self.copy_slots([slot], [slot + 1])
                self.backend.sample(logits, self.vocab_size, [SampleSpec(0)])

    def bytes_per_pass(self, context: int) -> int:
        """The bytes that one forward pass of a dense model reads, after `context` tokens."""
        spec = self.decoder.spec
        only_looked_up = [] if spec.tied_embeddings else [spec.names.embedding]
        weight_bytes = self._inventory.num_bytes(self.backend, without=only_looked_up)
        return weight_bytes + pages_for(context) * self.kv_cache.page_bytes

    def time_pass(self, num_rows: int, context: int = 0) -> float:
        """Measures the seconds that logits for `num_rows` tokens take, after `context` slots of arbitrary KV."""
        seq_len = context + num_rows
        with self.borrowed_pages(seq_len) as table:
            started = time.perf_counter()
            self.forward([Segment([0] * num_rows, range(context, seq_len), seq_len, table, logit_rows=num_rows)])
            self.backend.synchronize()
            return time.perf_counter() - started

    def time_attention(self) -> float:
        """Measures the seconds of arithmetic that one row takes to attend to one slot, in all layers together."""
        backend, traits = self.backend, self.backend.traits
        num_rows, num_slots = traits.num_probe_rows, traits.num_probe_pages * PAGE_TOKENS
        attention = backend.new_attention(scale=1.0, rope=None, query_norm=None, key_norm=None)
        seconds = 0.0
        with self.borrowed_pages(1) as page:  # one page is read again and again, so that memory plays no part
            segment = Segment([0] * num_rows, range(num_rows), num_slots, page.repeat(traits.num_probe_pages, axis=-1))
            for group, plan in zip(self.kv_cache.layout.groups, self.kv_cache.plan([segment]).plans, strict=True):
                width = (len(group.heads.queries) + 2 * len(group.heads.keys)) * group.spec.head_dim
                qkv = backend.from_host(np.zeros((num_rows, width), np.float32))
                backend.synchronize()
                started = time.perf_counter()
                backend.attend(qkv, plan, 0, attention)
                backend.synchronize()
                seconds += (time.perf_counter() - started) * group.shape.num_layers
        return seconds / num_rows / num_slots

    def _forward_program(self, aux_layers: Sequence[int], attend: Attend, rows: Rows) -> Outputs:
        context = ForwardContext(
            backend=self.backend, tp_group=self.tp_group, kv_layout=self.kv_cache.layout, rows=rows, attend=attend
        )
        return self.decoder.forward(context, aux_layers)

    def _attend_streaming(
        self, stream: OffloadStream, rows: Rows, qkv: Activations, plan: AttentionPlan, layer: int, attention: Attention
    ) -> Activations:
        stream.before_attention(layer)
        attended = self.backend.attend(qkv, plan, layer, attention)
        stream.after_attention(layer, partial(self.kv_cache.retrieved_blocks, rows))
        return attended

    def _retrieved(self, rows: Rows, segment: int) -> Blocks:
        layout = self.kv_cache.layout
        (group,) = layout.groups
        local = np.stack([self.kv_cache.retrieved_blocks(rows, segment, layer) for layer in range(layout.num_layers)])
        return self.tp_group.all_gather_blocks(local, group.heads)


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
