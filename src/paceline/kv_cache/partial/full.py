"""Full verification: every row sees all of its sequence, so all KV is exact."""

from paceline.kv_cache.manager import Footprint, RequestKv
from paceline.kv_cache.partial.protocol import Blocks, KvSelection


class FullView:
    footprint = Footprint()
    last_rows = 1
    is_exact = True
    rectifies = False

    def restart(self) -> None:
        """It remembers nothing."""

    def select(self, state: RequestKv, end: int, *, samples: bool) -> KvSelection:
        return KvSelection()

    def advance(self, state: RequestKv, selection: KvSelection, computed: int, chosen: Blocks | None) -> None:
        state.computed = state.exact = computed
