"""The third stage of a step: one forward pass of the target over the scheduled tokens and their drafts."""

from contextlib import nullcontext

from paceline.backends.interfaces.kv_memory import KvMover
from paceline.backends.segments import (
    SegmentBatch,
)
from paceline.engine.batch import Batch, BatchLayout, Drafts, ForwardResult
from paceline.kv_cache.manager import OffloadPool
from paceline.kv_cache.offload import OffloadStream, StreamedRequest
from paceline.kv_cache.partial.page_tables import visible_pages
from paceline.runner.model_runner import ModelRunner
from paceline.spec_decode.tree import TreeBatch


class Executor:
    """Describes a step's rows to the target's runner, and streams in the KV of its offloaded requests."""

    def __init__(self, runner: ModelRunner, offload: tuple[OffloadPool, KvMover] | None = None) -> None:
        self._runner = runner
        self._offload = offload

    def execute(self, batch: Batch, drafts: Drafts) -> ForwardResult:
        """Queues a step's forward pass over the scheduled tokens and their drafts."""
        started = self._runner.backend.mark_time()
        layout = BatchLayout(batch, drafts.trees)
        segments = _segments(batch, drafts.trees, layout, self._runner.kv_cache.layout.num_layers)
        stream = None
        if self._offload and (streamed := _streamed_requests(batch, layout, segments)):
            stream = OffloadStream(*self._offload, streamed)
        with stream.streaming() if stream else nullcontext():
            output = self._runner.run(segments, drafts.aux_layers, stream)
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
