"""What every KV view must do."""

import random

import numpy as np
import pytest

from paceline.config import EngineOptions
from paceline.kv_cache.allocator import PageAllocator
from paceline.kv_cache.manager import KvCacheManager, RequestKv
from paceline.kv_cache.partial.deferred_view import DeferredView
from paceline.kv_cache.partial.full_view import FullView
from paceline.kv_cache.partial.page_tables import point_table
from paceline.kv_cache.partial.partial_view import PartialView
from paceline.kv_cache.partial.protocol import KvSelection, Sampled


def partial(**options):
    return lambda: PartialView(EngineOptions(kv_budget=32, **options))


VIEWS = {
    "full": FullView,
    "rectify": partial(),
    "reselect": partial(refresh="reselect"),
    "deferred": lambda: DeferredView(EngineOptions(kv_budget=32), lambda question: 8),
    "bare": partial(kv_sink=0, kv_window=0, refresh_interval=1),
    "uneven": partial(kv_sink=5, kv_window=21, kv_score="summary"),
}


@pytest.mark.parametrize("make", VIEWS.values(), ids=VIEWS)
def test_counters_stay_ordered_and_new_rows_land_in_their_own_pages(make):
    view, dice, kv_manager = make(), random.Random(0), KvCacheManager(PageAllocator(60, prefix_caching=False), None, 64)
    state, end, kinds = RequestKv(footprint=view.footprint), 30, set()
    assert kv_manager.admit(state, [1] * end, None, 0)
    while end < 600:
        assert kv_manager.reserve(state, end)
        steady_until = view.steady_until()
        selection, exact = view.select(state, end, end) or KvSelection(), state.exact
        assert selection.kind != "refresh" or end > steady_until
        point_table(state, selection, end, None)
        table = state.table.values
        table = table[..., : len(state.pages) - selection.num_skipped_slots // 16]
        assert all(len(set(pages)) == len(pages) for pages in table.reshape(-1, table.shape[-1]))
        assert (table[..., state.computed // 16 - len(state.pages) :] == state.pages[state.computed // 16 :]).all()
        assert selection.kept is None or selection.kept.shape[-1] <= view.footprint.kept_blocks
        chosen = None
        if asked := selection.retrieval:
            chosen = np.array([sorted(dice.sample(asked.blocks, asked.count)) for _ in range(6)]).reshape(2, 3, -1)
        state.advance(end, is_partial=selection.kind == "partial")
        sampled = Sampled([1] * (end + 1), [0], [b""], [1] * len(selection.rechecks), chosen)
        end -= view.advance(state, selection, sampled)
        assert state.exact <= state.computed <= end
        assert selection.kind != "partial" or state.exact == exact
        kinds.add(selection.kind)
        end += dice.randint(1, 9)
    assert kinds == ({"full"} if view.metrics is None else {"full", "refresh", "partial"})
