"""The contenders, charts and latencies that `bench remote` and its simulator, `bench plan`, have in common."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from paceline.bench.charts import Chart

_SURVIVAL_DRAFT_TOKENS = 4

# Each contender's changes to the engine options. "plain" has no drafter, and "local" runs it in the target's process.
# The others draft remotely. "serial" makes no pre-drafts, so the target and the drafter never work at the same time.
CONTENDERS: dict[str, dict[str, Any]] = {
    "plain": {},
    "local": {},
    "serial": {"draft_mode": "ordinary", "draft_fanout": 0},
    "ordinary": {"draft_mode": "ordinary"},
    "parallel": {"draft_mode": "parallel"},
    "hybrid": {"draft_mode": "hybrid"},
    "fixed": {"draft_mode": "ordinary", "draft_tokens": _SURVIVAL_DRAFT_TOKENS},
    "fixed-fanout-1": {"draft_mode": "ordinary", "draft_tokens": _SURVIVAL_DRAFT_TOKENS, "draft_fanout": 1},
}


def has_fixed_length(contender: str) -> bool:
    """Such a contender is there to measure how often pre-drafts survive, and not to compete on speed."""
    return "draft_tokens" in CONTENDERS[contender]


def mode_charts(cells: Sequence[Mapping[str, Any]]) -> Iterator[Chart]:
    """Yields two charts for each level of user traffic: every contender's speed, and the rounds that hybrid chose."""

    def series_name(cell: Mapping[str, Any]) -> str:
        contender: str = cell["contender"]
        num_targets = cell.get("targets_per_drafter", 1)
        return f"{contender}, {num_targets} targets" if num_targets > 1 else contender

    for traffic in sorted({cell["drafter_traffic"] for cell in cells}):
        group = [cell for cell in cells if cell["drafter_traffic"] == traffic]
        subtitle = f"against batch size, the drafter's own traffic at {traffic:.0%}"
        speeds = (
            (series_name(cell), cell["concurrency"], cell["tokens_per_second"] / cell["concurrency"]) for cell in group
        )
        yield Chart.of(f"Modes {subtitle}", "requests at once", "tokens/s for each request", speeds)
        hybrid = [cell for cell in group if cell["contender"] == "hybrid"]
        shares = ((series_name(cell), cell["concurrency"], cell["parallel_share"]) for cell in hybrid)
        yield Chart.of(f"Hybrid's choice {subtitle}", "requests at once", "share of parallel rounds", shares)


@dataclass(frozen=True)
class Latencies:
    """The simulator's model of a target (`verify_`) and its drafter (`draft_`). The field names are JSON keys.

    A forward pass takes about the larger of `_seconds` and `_row_seconds` times its rows, plus `_kv_seconds` for each
    request whose KV it reads.
    """

    verify_seconds: float
    verify_row_seconds: float
    verify_kv_seconds: float
    draft_seconds: float
    draft_row_seconds: float
    draft_kv_seconds: float
    round_trip_seconds: float
    acceptance: float  # the acceptance probability of the drafter's top token
    is_asynchronous: bool = True  # whether both run on GPUs, whose hosts work beside them
