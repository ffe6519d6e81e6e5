"""One step's forward pass, over each request's view of its KV."""

from collections.abc import Sequence
from typing import NamedTuple

from paceline.backends.protocol import Activations, Segment
from paceline.engine.model_runner import ModelRunner
from paceline.engine.request import ScheduledRequest
from paceline.kv_cache.offload import Offloader, Streamed
from paceline.kv_cache.partial.tables import visible_pages
from paceline.models.decoder import Taps


class Forward(NamedTuple):
    logits: Activations
    segments: list[Segment]


def forward(
    model: ModelRunner,
    offloader: Offloader | None,
    first: Sequence[Segment],
    batch: Sequence[ScheduledRequest],
    taps: Taps,
) -> Forward:
    """The batch's rows follow those of `first`. Each refresh gets the blocks that it chose."""
    layers = model.kv_shape.num_layers
    tables = (visible_pages(work.request.kv, work.selection, work.end + len(work.draft), layers) for work in batch)
    segments = [*first, *map(ScheduledRequest.segment, batch, tables)]
    attention, placed = model.attention(segments), list(enumerate(batch, len(first)))
    streamed = [
        Streamed(index, work.request.kv, work.selection, work.end, segments[index].pages, source_layers)
        for index, work in placed
        if (source_layers := segments[index].source_layers) is not None
    ]
    logits, chosen = offloader.run(attention, taps, streamed) if offloader and streamed else model.run(attention, taps)
    for index, work in placed:
        work.chosen = chosen.get(index)
    return Forward(logits, segments)
