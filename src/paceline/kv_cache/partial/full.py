"""Full verification: every row sees all of its sequence, so all KV is exact."""

from paceline.kv_cache.manager import Footprint, RequestKv
from paceline.kv_cache.partial.protocol import Blocks, Sight


class FullView:
    footprint = Footprint()
    last_rows = 1
    is_exact = True
    rectifies = False

    def restart(self) -> None:
        """It remembers nothing."""

    def sight(self, state: RequestKv, end: int, *, samples: bool) -> Sight:
        return Sight()

    def advance(self, state: RequestKv, sight: Sight, computed: int, chosen: Blocks | None) -> None:
        state.computed = state.exact = computed
