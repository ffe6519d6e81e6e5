"""Turns a `KvSelection` into the page table that attention reads. No KV is copied for a request that is in memory."""

import numpy as np

from paceline.backends.segments import PageArray, PageTable, pages_for, shared_table
from paceline.kv_cache.manager import OffloadPool, RequestKv
from paceline.kv_cache.partial.protocol import Blocks, KvSelection


def point_table(kv: RequestKv, selection: KvSelection, num_slots: int, store: OffloadPool | None) -> PageArray | None:
    """Points `kv.table` at the pages of a step that may fill the request's first `num_slots` slots.

    The table ends with the request's last pages, which take the KV of the new rows. Returns the step's
    `Segment.source_layers`, if it has any.
    """
    assert not kv.is_offloaded or pages_for(num_slots) - kv.num_stored <= len(kv.ring)
    kept = selection.kept
    if kept is None and store and kv.is_offloaded:
        kv.table, kv.table_leads_with = _staged_pages(kv, store.num_layers)
        return kv.table_leads_with
    if kept is not kv.table_leads_with:  # the pages of the kept blocks stay the same until the next refresh
        kv.table_leads_with = kept
        kv.table = PageTable() if kept is None else PageTable(_kept_pages(kv, kept))
        kv.table.window = kv.window.table if kv.window else None
        kv.table.num_skipped_slots = selection.num_skipped_slots
    if kept is None:
        kv.table.follow(kv.pages)
    else:
        kv.table.follow([kv.page_in_memory(block) for block in range(selection.tail, len(kv.pages))])
    return None


def _kept_pages(kv: RequestKv, kept: Blocks) -> PageArray:
    if kv.is_offloaded:
        return shared_table(kv.kept[: kept.shape[-1]])
    return np.array(kv.pages, dtype=np.int32).take(kept)


def _staged_pages(kv: RequestKv, num_layers: int) -> tuple[PageTable, PageArray]:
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
    return PageTable(table), source_layers
