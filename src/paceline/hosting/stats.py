"""Reads an engine's state for the server's metrics and its page. The engine may be in a step meanwhile."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Literal

from paceline.build import Runtime
from paceline.hosting.messages import EngineStats, Reading
from paceline.spec_decode.remote.client.breaker import State

if TYPE_CHECKING:
    from paceline.draft_service.service import DraftService
    from paceline.spec_decode.remote.client.drafter import RemoteDrafter

_HEALTH = {State.CLOSED: "in use", State.HALF_OPEN: "on trial", State.OPEN: "down"}


def read_stats(runtime: Runtime) -> EngineStats:
    scheduler, remote, offload_pool = runtime.engine.scheduler, runtime.remote, runtime.loaded.offload_pool
    usage, *draft_usages = (one.allocator.pool.held / one.allocator.pool.size for one in runtime.loaded.all_models)
    speedup = runtime.engine.speculator.meter.recent_speedup
    drafters, accepted_tokens = _drafters(runtime)
    gauge = partial(Reading, "gauge")
    readings = [
        gauge("num_requests_running", "Number of requests that are running.", scheduler.running),
        gauge("num_requests_waiting", "Number of requests waiting to be scheduled.", scheduler.waiting),
        gauge("kv_cache_usage_perc", "Fraction of the KV cache in use, from 0 to 1.", usage),
        gauge(
            "draft_kv_cache_usage_perc", "Fraction of the drafter's KV cache in use, from 0 to 1.", sum(draft_usages)
        ),
        gauge(
            "kv_offload_bytes",
            "Size of the offloaded KV cache in bytes.",
            offload_pool.store.size if offload_pool else 0,
        ),
        Reading("counter", "num_preemptions", "Number of times that a request was preempted.", scheduler.preemptions),
        gauge("spec_decode_speedup", "Recent decode speed over the estimated speed with no drafter.", speedup),
        Reading(
            "counter",
            "spec_decode_num_accepted_tokens_per_drafter",
            "Number of draft tokens accepted, by each drafter that proposed them.",
            accepted_tokens,
            label="drafter",
        ),
        *(_target_readings(remote) if remote else ()),
        *(_drafter_readings(runtime.service) if runtime.service else ()),
    ]
    rounds = [round_record._asdict() for round_record in remote.modes.recent.copy()] if remote else None
    return EngineStats(readings, usage, speedup, drafters, rounds)


def _drafters(runtime: Runtime) -> tuple[list[dict[str, str | int | None]], Counter[str]]:
    """Returns the page's rows, and the accepted tokens by name. Remote drafters with one model share their name."""
    speculator, remote = runtime.engine.speculator, runtime.remote
    rows: list[dict[str, str | int | None]] = []
    accepted_tokens: Counter[str] = Counter()

    def add_row(name: str, health: str, problem: str | None, count: int) -> None:
        rows.append({"name": name, "health": health, "problem": problem, "accepted": count})

    local = (drafter for drafter in speculator.drafters if drafter is not remote)
    for name, drafter in zip(runtime.local_drafters, local, strict=False):  # One that a caller gave has no name.
        accepted_tokens[name] = speculator.num_accepted_tokens(drafter)
        add_row(name, "down" if speculator.is_resting else "in use", None, accepted_tokens[name])
    if remote:
        counts = remote.accepted_tokens.copy()
        for client in remote.clients:
            count = counts.setdefault((client.model, client.address), 0)
            name = client.name if client.model else f"a remote drafter at {client.address}"
            add_row(name, _HEALTH[client.breaker.state], client.problem, count)
        for (model, _), count in counts.items():
            if model:
                accepted_tokens[model] += count
    return rows, accepted_tokens


def _target_readings(remote: RemoteDrafter) -> Iterator[Reading]:
    counter = partial(_reading, "counter", "remote_draft")
    gauge = partial(_reading, "gauge", "remote_draft")
    modes = remote.modes
    rounds = {str(mode): count for mode, count in modes.rounds.items()}
    yield counter("rounds", "Number of rounds of remote drafting, by mode.", rounds, label="mode")
    yield gauge("rollback_ratio", "Fraction of the batch that rolls back in a round (r).", modes.rollback_ratio)
    yield gauge(
        "rollback_threshold", "Rollback ratio above which hybrid mode waits for new drafts (r*).", modes.threshold
    )
    yield gauge("tokens_per_draft", "Mean number of tokens gained from a valid draft (L).", modes.tokens_per_draft)
    yield counter(
        "predrafts",
        "Number of drafts made during verification, by whether they survived or rolled back.",
        vars(remote.predrafts),
        label="outcome",
    )
    yield counter("wait_seconds", "Seconds spent waiting for remote drafters.", remote.wait_seconds)

    clients = {client.address: client for client in remote.clients}
    for name, description in (
        ("stale_replies", "Number of replies that arrived after their round had ended."),
        ("missed_deadlines", "Number of times that a reply did not arrive by its deadline."),
        ("declined_requests", "Number of requests that the drafter had no capacity for, or did not know."),
        ("failures", "Number of times that the drafter's circuit breaker opened."),
    ):
        counts = {address: getattr(client.counts, name) for address, client in clients.items()}
        yield counter(name, description, counts, label="drafter")
    yield gauge(
        "breaker_state",
        "State of the drafter's circuit breaker: 0 is closed (in use), 1 half open (on trial), 2 open (down).",
        {address: int(client.breaker.state) for address, client in clients.items()},
        label="drafter",
    )
    yield gauge(
        "round_trip_seconds",
        "Seconds that a reply takes, excluding the drafter's forward passes.",
        {address: client.round_trip for address, client in clients.items()},
        label="drafter",
    )


def _drafter_readings(service: DraftService) -> Iterator[Reading]:
    counter = partial(_reading, "counter", "draft_service")
    gauge = partial(_reading, "gauge", "draft_service")
    sessions = service.sessions
    counts = sessions.counts
    latency_model = service.latency_model
    yield gauge("targets", "Number of targets that are connected.", len(sessions.targets))
    yield gauge("requests", "Number of the targets' requests that have state here.", sessions.open_requests)
    yield counter(
        "orders",
        "Number of draft requests: a target waits for a repair, and verifies while one is drafted ahead.",
        counts.orders,
        label="kind",
    )
    yield counter(
        "steps",
        "Number of steps, by whether they served targets (drafts), this server's clients (own) or both (shared).",
        counts.steps,
        label="kind",
    )
    yield counter("rows", "Number of tokens computed for targets.", counts.rows)
    yield counter("busy_seconds", "Seconds spent in steps that computed tokens for targets.", counts.busy_seconds)
    yield counter("rollbacks", "Number of times that a request's text left its draft tree.", counts.rollbacks)
    yield counter(
        "first_choices",
        "Number of the drafter's first-choice tokens, by whether the target sampled the same token.",
        counts.first_choices,
        label="outcome",
    )
    yield counter(
        "ended_requests",
        "Number of the targets' requests that were released or declined, by reason.",
        counts.ended,
        label="reason",
    )
    yield counter("refusals", "Number of handshakes and messages that were refused.", counts.refusals)
    yield gauge("pass_seconds", "Seconds that the shortest forward pass takes.", latency_model.floor_seconds)
    yield gauge("row_seconds", "Seconds that each token takes in a large forward pass.", latency_model.row_seconds)


def _reading(
    kind: Literal["counter", "gauge"],
    prefix: str,
    name: str,
    description: str,
    values: float | Mapping[str, float],
    label: str | None = None,
) -> Reading:
    """A mapping is copied, since the engine's thread may change it."""
    return Reading(
        kind, f"{prefix}_{name}", description, dict(values) if isinstance(values, Mapping) else values, label
    )
