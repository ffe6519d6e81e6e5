"""The third stage of a step: one forward pass of a model over its KV cache."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from paceline.backends.growth import SPREAD, DraftProgram, Grower
from paceline.backends.protocol import (
    Activations,
    Attention,
    AttentionPlan,
    Backend,
    KvMover,
    Outputs,
    ProgramRunner,
    Rows,
)
from paceline.backends.sampling import SampleBatch, SamplerSettings, SamplerState
from paceline.backends.segments import (
    PAGE_TOKENS,
    ROOT,
    Ints,
    PageArray,
    PageTable,
    Segment,
    SegmentBatch,
    TreeSlots,
    ints,
    pages_for,
    shared_table,
)
from paceline.distributed.shard import TensorParallelGroup
from paceline.engine.batch import Batch, BatchLayout, Drafts, ForwardResult
from paceline.kv_cache.allocator import KvState, PageAllocator, PoolSizes
from paceline.kv_cache.groups import KvCacheLayout, PagedKvCache
from paceline.kv_cache.manager import OffloadPool
from paceline.kv_cache.offload import OffloadStream, StreamedRequest
from paceline.kv_cache.partial.page_tables import visible_pages
from paceline.kv_cache.partial.protocol import Blocks
from paceline.models.decoder import Decoder
from paceline.models.layers import Attend, ForwardContext
from paceline.models.spec import MoeSpec
from paceline.models.weight_loader import WeightInventory
from paceline.spec_decode.policy.latency_model import LatencyModel
from paceline.spec_decode.policy.planner import BRANCHES
from paceline.spec_decode.tree import TreeBatch

_TOKEN_STRIDE = 7919  # A timed pass has unlike tokens, since a mixture would route equal ones to the same experts.


class ModelOutput(NamedTuple):
    logits: Activations
    aux_hidden_states: Sequence[Activations]
    # Takes a segment's index, and waits for its blocks: [num_layers, KV heads of all ranks, count].
    retrieved_blocks: Callable[[int], Blocks]


class ModelRunner:
    """A decoder with its KV cache and that cache's allocator.

    The engine calls `execute` on the target's runner. A draft model has a runner too, and calls `expand`.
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
        self.kv_cache = PagedKvCache(backend, kv_layout, allocator.sizes)
        self.vocab_size = decoder.spec.vocab_size
        self.max_model_len = max_model_len
        self.weight_bytes = inventory.num_bytes(backend)
        self._inventory = inventory
        self._program_runner = backend.new_runner()
        self._offload: tuple[OffloadPool, KvMover] | None = None

    def enable_offloading(self, pool: OffloadPool) -> None:
        self._offload = pool, self.kv_cache.new_mover(pool.store)

    def execute(self, batch: Batch, drafts: Drafts) -> ForwardResult:
        """Queues a step's forward pass over the scheduled tokens and their drafts."""
        started = self.backend.mark_time()
        layout = BatchLayout(batch, drafts.trees)
        segments = _segments(batch, drafts.trees, layout, self.kv_cache.layout.num_layers)
        stream = None
        if self._offload and (streamed := _streamed_requests(batch, layout, segments)):
            stream = OffloadStream(*self._offload, streamed)
        with stream.streaming() if stream else nullcontext():
            output = self.run(segments, drafts.aux_layers, stream)
        return ForwardResult(
            batch=batch,
            trees=drafts.trees,
            layout=layout,
            segments=segments,
            started=started,
            logits=output.logits,
            aux_hidden_states=output.aux_hidden_states,
            retrieved_blocks=output.retrieved_blocks,
            errors=stream.errors if stream else {},
        )

    def forward(self, segments: Sequence[Segment]) -> Activations:
        """Runs a forward pass, and returns just its logits."""
        return self.run(SegmentBatch.of(segments)).logits

    def expand(self, segments: SegmentBatch, hidden_states: None = None) -> list[Activations]:
        """Runs a pass of this model as a draft model. It takes no hidden states, and gives only logits."""
        return [self.run(segments).logits]

    def new_grower(self) -> Grower | None:
        if self.tp_group.shard.size > 1:  # the workers must be told of each pass
            return None
        program = DraftProgram(
            lambda ops: partial(self._forward_program, ops, (), ops.attend), self.kv_cache.attention_groups
        )
        return self.backend.new_grower(program)

    def run(
        self, segments: SegmentBatch, aux_layers: Sequence[int] = (), stream: OffloadStream | None = None
    ) -> ModelOutput:
        """Every pass that the workers of tensor parallelism must repeat goes through here."""
        rows = self.kv_cache.plan(segments)
        program_runner = self._program_runner
        attend: Attend = self.backend.attend
        if stream:
            # Streaming has work on the host between the layers, which a CUDA graph would not repeat.
            program_runner = ProgramRunner()
            attend = partial(self._attend_streaming, stream, rows)
        program = partial(self._forward_program, self.backend, aux_layers, attend)
        (logits,), aux_hidden_states = program_runner.run(program, rows, variant=tuple(aux_layers))
        retrieved_blocks: Callable[[int], Blocks] = partial(self._retrieved, rows)
        if self.tp_group.shard.size > 1:  # the workers take part in gathering the blocks, which they do at once
            retrieved_blocks = {index: retrieved_blocks(index) for index in segments.retrievals}.__getitem__
        return ModelOutput(logits, aux_hidden_states, retrieved_blocks)

    def compact(self, slots: TreeSlots, paths: Ints) -> None:
        """Moves the KV of each path to the first slots of its tree."""
        for copies in self.kv_cache.compaction(slots, paths):
            self.kv_cache.copy_slots(copies)
        self.note_compaction(slots, paths)

    def note_compaction(self, slots: TreeSlots, paths: Ints) -> None:
        """Learns which KV has been moved, so that tensor parallelism can have the workers move it too."""

    def text_logits(self, tokens: Sequence[int], chunk_rows: int) -> Iterator[Activations]:
        """Yields the logits after every token of a text that belongs to no request, a chunk of rows at a time."""
        kv, allocator = KvState(), self.allocator
        if not allocator.admit(kv, tokens, first_uncached=0):
            raise ValueError(f"the KV cache has too few free pages for {len(tokens)} tokens")
        try:
            while (start := kv.computed) < len(tokens):
                end = allocator.extend_window(kv, min(start + chunk_rows, len(tokens)))
                allocator.plan_pass(kv, end)
                pages, window = shared_table(kv.pages), kv.table.window
                yield self.forward(
                    [Segment(tokens[start:end], range(start, end), end, pages, (), end - start, window=window)]
                )
                kv.computed = end
                allocator.slide_window(kv, end)
        finally:
            allocator.release(kv)

    @contextmanager
    def borrowed_pages(self, num_slots: int) -> Iterator[PageArray]:
        """Lends a page table to a forward pass that belongs to no request."""
        with self.allocator.borrowed(num_slots) as pages:
            yield shared_table(pages)

    def warm_up(self, aux_layers: Sequence[int] = ()) -> None:
        """Compiles kernels and records graphs now, so that the first requests do not wait for that."""
        self.backend.warm_up_kernels()
        logits = None
        with self.allocator.borrowed(1) as (page,):
            for num_rows, num_segments in self.backend.warm_up_passes(self.kv_cache.attention_groups):
                logits = self.run(SegmentBatch.of_one_page(page, num_rows, num_segments), aux_layers).logits
            for top_p, presence_penalty in product((1.0, 0.5), (0.0, 1.0)) if logits is not None else ():
                self._sample_rows(logits, 1, page, SamplerSettings(1.0, top_p=top_p, presence_penalty=presence_penalty))

    def run_worst_pass(self, num_rows: int) -> None:
        """Runs the pass that takes the most memory: every row has logits, and is sampled with edits and filters.

        Every rank must call this itself.
        """
        with self.allocator.borrowed(1) as (page,):
            rows = self.kv_cache.plan(SegmentBatch.of_one_page(page, num_rows, 1))
            (logits,), _ = self._forward_program(self.backend, (), self.backend.attend, rows)
            self._sample_rows(logits, num_rows, page, SamplerSettings(1.0, top_p=0.5, presence_penalty=1.0))

    def _sample_rows(self, logits: Activations, num_rows: int, page: int, settings: SamplerSettings) -> None:
        """Runs both of the back end's samplers. Each request has one draft token, and samples the first row twice."""
        num_requests = -(-num_rows // 2)
        nodes = np.tile([ROOT, 0], num_requests)
        batch = SampleBatch(
            states=[SamplerState(settings, 0, [0], self.vocab_size)] * num_requests,
            tokens=np.zeros((num_requests, 1), np.int64),
            parents=np.full((num_requests, 1), ROOT),
            rows=0 * nodes,
            requests=np.arange(num_requests).repeat(2),
            nodes=nodes,
            depths=nodes - ROOT,
            masks={},
        )
        slots = TreeSlots([PageTable(shared_table([page]))] * num_requests, np.zeros(num_requests, np.int64))
        cache = self.kv_cache
        self.backend.verify(logits, self.vocab_size, batch, cache.full_tensors, slots, cache.window_tensors)()
        self.backend.sample(logits, self.vocab_size, batch, min(BRANCHES, self.vocab_size), SPREAD)

    def bytes_per_pass(self, context: int) -> int:
        """The bytes that a forward pass of one row reads, after `context` tokens."""
        weight_bytes = self._inventory.multiplied_bytes(self.backend) - self._idle_expert_bytes
        layout = self.kv_cache.layout
        read = PoolSizes(pages_for(context), pages_for(min(context, layout.window_reach)), states=1)
        return weight_bytes + layout.num_bytes(self.backend, read)

    def measure_latency(self) -> LatencyModel:
        """Fits a latency model to a few passes."""
        traits, row_bytes = self.backend.traits, self.bytes_per_pass(0)
        unfitted = LatencyModel(
            floor_seconds=0.0,
            row_seconds=0.0,
            slot_share=self.kv_cache.page_bytes / PAGE_TOKENS / row_bytes,
            slot_row_seconds=min(self.time_attention() for _ in range(3)),
            idle_expert_share=self._idle_expert_bytes / row_bytes,
            active_experts=self._active_experts,
            padded_rows=ints(traits.padded_rows),
        )
        return unfitted.fitted(self.time_pass, traits.probe_rows)

    def time_pass(self, num_rows: int, context: int = 0) -> float:
        """Measures the seconds that logits for `num_rows` tokens take, after `context` slots of arbitrary KV."""
        seq_len = context + num_rows
        token_ids = [row * _TOKEN_STRIDE % self.vocab_size for row in range(num_rows)]
        with self.borrowed_pages(context + 1) as pages:  # the rows share a page, so any KV cache has room for them
            table = pages.take(range(pages_for(seq_len)), axis=-1, mode="clip")
            segments = SegmentBatch.of(
                [Segment(token_ids, range(context, seq_len), seq_len, table, logit_rows=num_rows)]
            )
            started = self.backend.mark_time()
            self.run(segments)
            return self.backend.seconds_between(started, self.backend.mark_time())

    def time_attention(self) -> float:
        """Measures the seconds of arithmetic that one row takes to attend to one slot, in all full layers together."""
        backend, traits = self.backend, self.backend.traits
        num_rows, num_slots = traits.num_probe_rows, traits.num_probe_pages * PAGE_TOKENS
        attention = backend.new_attention(scale=1.0, rope=None, query_norm=None, key_norm=None)
        seconds = 0.0
        with self.borrowed_pages(1) as page:  # one page is read again and again, so that memory plays no part
            segment = Segment([0] * num_rows, range(num_rows), num_slots, page.repeat(traits.num_probe_pages, axis=-1))
            plans = self.kv_cache.plan(SegmentBatch.of([segment])).plans
            layout = self.kv_cache.layout
            for index in layout.full_groups:
                group, plan = layout.groups[index], plans[index]
                num_layers = sum(place.group == index for place in layout.places)
                width = (len(group.heads.queries) + 2 * len(group.heads.keys)) * group.shape.head_dim
                qkv = backend.from_host(np.zeros((num_rows, width), np.float32))
                started = backend.mark_time()
                backend.attend(qkv, plan, 0, attention)
                seconds += backend.seconds_between(started, backend.mark_time()) * num_layers
        return seconds / num_rows / num_slots

    @property
    def _active_experts(self) -> float:
        """The fraction of a layer's experts that one row is routed to."""
        mixtures = [layer.mlp for layer in self.decoder.spec.layers if isinstance(layer.mlp, MoeSpec)]
        return mixtures[0].routing.active / mixtures[0].num_experts if mixtures else 1.0

    @property
    def _idle_expert_bytes(self) -> int:
        return round(self._inventory.expert_bytes(self.backend) * (1 - self._active_experts))

    def _forward_program(self, backend: Backend, aux_layers: Sequence[int], attend: Attend, rows: Rows) -> Outputs:
        context = ForwardContext(
            backend=backend,
            tp_group=self.tp_group,
            kv_layout=self.kv_cache.layout,
            rows=rows,
            attend=attend,
            states=self.kv_cache.states,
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
        group = layout.groups[layout.full_groups[0]]
        local = np.stack(
            [self.kv_cache.retrieved_blocks(rows, segment, layer) for layer in range(group.shape.num_layers)]
        )
        return self.tp_group.all_gather_blocks(local, group.heads)


def _segments(batch: Batch, trees: TreeBatch, layout: BatchLayout, num_layers: int) -> SegmentBatch:
    """Describes the step's rows to the back end."""
    requests, selections = batch.requests, batch.selections
    if batch.aux_segments and not requests:
        return batch.aux_segments
    ends = batch.ends.tolist()
    visible = {
        index: visible_pages(requests[index].kv, selection, ends[index] + trees.sizes[index], num_layers)
        for index, selection in selections.items()
    }
    segments = SegmentBatch.of_trees(
        [request.tokens[start:end] for request, start, end in zip(requests, batch.starts.tolist(), ends, strict=True)],
        batch.ends,
        (trees.tokens, trees.parents, trees.depths),
        num_visible_slots=batch.num_visible_slots,
        num_logit_rows=layout.num_logit_rows,
        tables=[
            visible[index].table if index in visible else request.kv.table.follow(request.kv.pages)
            for index, request in enumerate(requests)
        ],
    )
    segments.source_layers = {i: pages.source_layers for i, pages in visible.items() if pages.source_layers is not None}
    segments.retrievals = {i: selection.retrieval for i, selection in selections.items() if selection.retrieval}
    return batch.aux_segments + segments if batch.aux_segments else segments


def _streamed_requests(batch: Batch, layout: BatchLayout, segments: SegmentBatch) -> list[StreamedRequest]:
    """The requests whose segments read from staging pages, which the pass must fill from the offload store."""
    streamed = []
    for segment_index, source_layers in segments.source_layers.items():
        index = segment_index - layout.first_segment
        request = StreamedRequest(
            request_id=batch.requests[index].request_id,
            segment_index=segment_index,
            kv=batch.requests[index].kv,
            selection=batch.selections[index],
            end=int(batch.ends[index]),
            table=segments.tables[segment_index].values,
            source_layers=source_layers,
        )
        streamed.append(request)
    return streamed
