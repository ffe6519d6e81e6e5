"""Turns a `KvSelection` into the page table that attention reads. No KV is copied for a request that is in memory."""

from typing import NamedTuple

import numpy as np

from paceline.backends.protocol import PageTable, pages_for, shared_table
from paceline.kv_cache.manager import RequestKv
from paceline.kv_cache.partial.protocol import KvSelection


class VisiblePages(NamedTuple):
    """The `pages` and `source_layers` of a request's `Segment`."""

    table: PageTable  # ends with the request's last pages, which take the KV of the new rows
    source_layers: PageTable | None = None


def visible_pages(kv: RequestKv, selection: KvSelection, num_slots: int, num_layers: int) -> VisiblePages:
    """The pages of a step after which the request's first `num_slots` slots are filled."""
    assert not kv.is_offloaded or pages_for(num_slots) - kv.num_stored <= len(kv.ring)
    if selection.kept is None:
        return _staged_pages(kv, num_layers) if kv.is_offloaded else VisiblePages(shared_table(kv.pages))
    tail = [kv.page_in_memory(block) for block in range(selection.tail, len(kv.pages))]
    *layers_and_heads, num_kept = selection.kept.shape
    if kv.is_offloaded:
        return VisiblePages(shared_table(kv.kept[:num_kept] + tail))
    kept_pages = np.array(kv.pages, dtype=np.int32).take(selection.kept)
    tail_pages = np.broadcast_to(shared_table(tail), (*layers_and_heads, len(tail)))
    return VisiblePages(np.concatenate([kept_pages, tail_pages], axis=-1))


def _staged_pages(kv: RequestKv, num_layers: int) -> VisiblePages:
    """The table of a step that attends to all of an offloaded request.

    A page has a part for each layer, so one staging page can hold a single layer of `num_layers` stored blocks.
    Even and odd layers use different staging pages, so that one layer is fetched while the other is computed.
    """
    stored = np.arange(kv.num_stored)
    layer = np.arange(num_layers)[:, None]
    table = np.empty((num_layers, 1, len(kv.pages)), dtype=np.int32)
    source_layers = np.empty_like(table)
    table[:, 0, : kv.num_stored] = np.array(kv.staging)[stored // num_layers * 2 + layer % 2]
    source_layers[:, 0, : kv.num_stored] = stored % num_layers
    table[:, 0, kv.num_stored :] = [kv.page_in_memory(block) for block in range(kv.num_stored, len(kv.pages))]
    source_layers[:, 0, kv.num_stored :] = layer
    return VisiblePages(table, source_layers)
