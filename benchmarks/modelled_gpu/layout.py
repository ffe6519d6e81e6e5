"""What the layout's kernels would write, as far as the time of attention depends on it."""

from collections.abc import Sequence

import numpy as np

from paceline.backends.cuda.kernels import common
from paceline.backends.cuda.kernels.layout import MAX_SPLITS, MIN_SPLIT_SLOTS
from paceline.backends.cuda.kernels.seats import NUM_CHOSEN, TEXT_LENGTH
from paceline.backends.cuda.layout import Completion, Layout, LongChunk, num_known
from paceline.backends.segments import Ints, SegmentBatch, ranges


def lay_out(layout: Layout, segments: SegmentBatch, long_chunks: Sequence[LongChunk], seats: Ints | None) -> None:
    """`seats` is the table's memory."""
    rows, lengths = segments.num_rows.copy(), segments.seq_lens.copy()
    if isinstance(completion := segments.completion, Completion) and completion.seats.all():
        own, last = (completion.seats - seats.ctypes.data) // seats.strides[0], slice(num_known(segments), None)
        shortfalls, max_nodes = completion.max_lengths - seats[own, TEXT_LENGTH.value], segments.tree_sizes[last]
        more_nodes = (seats[own, NUM_CHOSEN.value] - max_nodes) * completion.takes_chosen
        lost_rows = np.minimum(shortfalls, (rows[last] - max_nodes - 1).clip(0)) * (not completion.num_masks)
        rows[last] += more_nodes - lost_rows
        lengths[last] += more_nodes - shortfalls
    rows, lengths = np.append(rows, layout.size.rows - rows.sum()), np.append(lengths, 0)
    records = layout.records.numpy().reshape(-1, common.FIELDS.value)[: len(rows)]
    records[:, common.ROWS.value], records[:, common.LENGTH.value] = rows, lengths
    layout.items.numpy()[:] = work_items(layout, rows, lengths, [chunk.segment for chunk in long_chunks])


def work_items(layout: Layout, rows: Ints, lengths: Ints, long_segments: list[int]) -> Ints:
    group_size, pairs, window, wave_items, max_waves, wave_slots = layout.division
    tiles, work, is_long = -(-rows * group_size // pairs), np.minimum(lengths, window), np.zeros_like(rows)
    is_long[long_segments], work[long_segments] = 1, 0
    total = max(int(tiles @ work), 1)
    num_programs = min(max(total // (wave_items * wave_slots), 1), max_waves) * wave_items
    splits = np.minimum(work * num_programs // total, work // MIN_SPLIT_SLOTS.value).clip(1, MAX_SPLITS.value)
    order = (is_long + (splits == 1)).argsort(kind="stable")
    counts = (tiles * splits)[order]
    segment = order.repeat(counts)
    tile, split = np.divmod(ranges(0 * counts, counts), splits[segment])
    places = np.arange(len(segment))
    places += is_long[segment] * (layout.num_short_items - np.count_nonzero(is_long[segment] == 0))
    items = np.tile([-1, 0, 0, 1], (layout.num_items, 1))
    items[places] = np.stack([segment, tile * pairs, split, splits[segment]], axis=1)
    return items
