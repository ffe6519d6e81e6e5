"""Turns the descriptions of a pass into the arguments of the native code."""

from collections.abc import Sequence

from paceline.backends.cpu import _kernels
from paceline.backends.handles import HostIndices
from paceline.backends.sampling import SampleBatch, SamplerState, settings_table
from paceline.backends.segments import PageTable, SegmentBatch, ints


def native_indices(indices: HostIndices | _kernels.Indices) -> _kernels.Indices:
    return indices if isinstance(indices, _kernels.Indices) else _kernels.Indices(ints(indices))


def native_segments(segments: SegmentBatch) -> _kernels.Segments:
    tables = [table.values for table in segments.tables]
    native = _kernels.Segments(
        segments.positions, segments.num_rows, segments.seq_lens, segments.tree_sizes, segments.parents, tables
    )
    for index, source_layers in segments.source_layers.items():
        native.set_source_layers(index, source_layers)
    for index, retrieval in segments.retrievals.items():
        native.retrieve(
            index,
            retrieval.blocks.start,
            retrieval.blocks.stop,
            retrieval.count,
            retrieval.chain_rows,
            _kernels.Reduction[retrieval.reduction],
            retrieval.summary_pages,
            retrieval.summarized,
            retrieval.lookahead,
        )
    return native


def recurrences(tables: Sequence[PageTable]) -> list[list[int]]:
    return [table.recurrence.fields() for table in tables]


def native_samplers(states: Sequence[SamplerState]) -> _kernels.Samplers:
    edits = {
        i: (state.edits.bias.values, state.edits.marks.values) for i, state in enumerate(states) if state.has_edits
    }
    noise_ids = {i: state.noise_ids.values for i, state in enumerate(states) if state.noise_ids}
    return _kernels.Samplers(settings_table(states), [state.position for state in states], edits, noise_ids)


def native_batch(batch: SampleBatch) -> _kernels.SampleBatch:
    samplers = native_samplers(batch.states)
    return _kernels.SampleBatch(
        samplers, batch.tokens, batch.parents, batch.rows, batch.requests, batch.nodes, batch.masks
    )
