"""Turns what a step's rows see into page tables."""

from typing import NamedTuple

import numpy as np

from paceline.backends.protocol import PageTable, pages_for, shared_table
from paceline.kv_cache.manager import RequestKv
from paceline.kv_cache.partial.protocol import KvSelection


class VisiblePages(NamedTuple):
    table: PageTable  # ends with the sequence's own last pages, which take the new rows
    source_layers: PageTable | None = None


def visible_pages(state: RequestKv, selection: KvSelection, slots: int, layers: int) -> VisiblePages:
    """For a step that fills the request's first `slots`."""
    assert not state.is_offloaded or pages_for(slots) - state.stored <= len(state.ring)
    if selection.kept is None:
        return _staged(state, layers) if state.is_offloaded else VisiblePages(shared_table(state.pages))
    tail = [state.page_in_memory(block) for block in range(selection.tail, len(state.pages))]
    *heads, count = selection.kept.shape
    if state.is_offloaded:
        table = shared_table(state.view[:count] + tail)
    else:
        kept = np.array(state.pages, dtype=np.int32).take(selection.kept)
        table = np.concatenate([kept, np.broadcast_to(shared_table(tail), (*heads, len(tail)))], axis=-1)
    return VisiblePages(table)


def _staged(state: RequestKv, layers: int) -> VisiblePages:
    """A staging page takes one layer of as many blocks as there are layers. Odd and even layers have a half each."""
    stored, layer = np.arange(state.stored), np.arange(layers)[:, None]
    table = np.empty((layers, 1, len(state.pages)), dtype=np.int32)
    source_layers = np.empty_like(table)
    table[:, 0, : state.stored] = np.array(state.staging)[stored // layers * 2 + layer % 2]
    source_layers[:, 0, : state.stored] = stored % layers
    table[:, 0, state.stored :] = [state.page_in_memory(block) for block in range(state.stored, len(state.pages))]
    source_layers[:, 0, state.stored :] = layer
    return VisiblePages(table, source_layers)
