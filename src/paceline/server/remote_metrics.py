"""Prometheus series of remote drafting, on the target's side and on the drafter's."""

from collections.abc import Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from paceline.spec_decode.remote.client.drafter import RemoteDrafter
from paceline.spec_decode.remote.server.service import DraftService

_Family = type[CounterMetricFamily] | type[GaugeMetricFamily]


class RemoteCollector(Collector):
    def __init__(self, model_name: str, remote: RemoteDrafter | None, service: DraftService | None) -> None:
        self._model_name = model_name
        self._remote = remote
        self._service = service

    def collect(self) -> Iterator[Metric]:
        if self._remote:
            yield from self._target_side(self._remote)
        if self._service:
            yield from self._drafter_side(self._service)

    def _target_side(self, remote: RemoteDrafter) -> Iterator[Metric]:
        def series(
            kind: _Family, name: str, meaning: str, values: float | Mapping[str, float], label: str = ""
        ) -> Metric:
            return self._series(kind, f"remote_draft_{name}", meaning, values, label)

        counter, gauge, modes = CounterMetricFamily, GaugeMetricFamily, remote.modes
        yield series(counter, "rounds", "Rounds, by mode.", {str(k): n for k, n in modes.rounds.items()}, "mode")
        yield series(gauge, "rollback_ratio", "r: the share of the batch that rolls back.", modes.rollback_ratio)
        yield series(gauge, "rollback_threshold", "r*: above it, hybrid mode waits for repairs.", modes.threshold)
        yield series(gauge, "tokens_per_draft", "L: tokens gained with a valid draft.", modes.tokens_per_draft)
        yield series(counter, "predrafts", "Drafts made ahead.", vars(remote.predrafts), "outcome")
        yield series(counter, "wait_seconds", "Time spent waiting for drafters.", remote.wait_seconds)
        links = {link.address: link for link in remote.clients}
        for name, meaning in (
            ("stale_replies", "Replies to a round that was over."),
            ("missed_deadlines", "Waits that ended with no reply."),
            ("declined_requests", "Requests that the drafter had no room for, or had lost."),
            ("failures", "Times that the breaker opened."),
        ):
            yield series(
                counter, name, meaning, {key: getattr(one.counts, name) for key, one in links.items()}, "drafter"
            )
        states = {key: int(link.breaker.state) for key, link in links.items()}
        yield series(gauge, "breaker_state", "0 in use, 1 on trial, 2 open.", states, "drafter")
        trips = {key: link.round_trip for key, link in links.items()}
        yield series(gauge, "round_trip_seconds", "A reply's time outside the drafter's passes.", trips, "drafter")

    def _drafter_side(self, service: DraftService) -> Iterator[Metric]:
        def series(
            kind: _Family, name: str, meaning: str, values: float | Mapping[str, float], label: str = ""
        ) -> Metric:
            return self._series(kind, f"draft_service_{name}", meaning, values, label)

        counter, gauge, sessions, counts = (
            CounterMetricFamily,
            GaugeMetricFamily,
            service.sessions,
            service.sessions.counts,
        )
        yield series(gauge, "targets", "Targets that are connected.", len(sessions.targets))
        yield series(gauge, "requests", "Their requests that are held.", sessions.open_requests)
        yield series(counter, "orders", "Orders: repairs that a target waits for, or ahead.", counts.orders, "kind")
        yield series(counter, "steps", "Steps, by whose rows they had.", counts.steps, "kind")
        yield series(counter, "rows", "Rows computed for targets.", counts.rows)
        yield series(counter, "busy_seconds", "Time in steps that had such rows.", counts.busy_seconds)
        yield series(counter, "rollbacks", "Times that a text left all the guesses.", counts.rollbacks)
        yield series(counter, "first_choices", "The drafter's first choices.", counts.first_choices, "outcome")
        yield series(counter, "ended_requests", "Requests that were let go or turned away.", counts.ended, "reason")
        yield series(counter, "refusals", "Handshakes and messages that were refused.", counts.refusals)
        yield series(gauge, "pass_seconds", "What the shortest pass takes.", service.latency_model.floor_seconds)
        yield series(gauge, "row_seconds", "What each row takes in a wide pass.", service.latency_model.row_seconds)

    def _series(
        self, kind: _Family, name: str, meaning: str, values: float | Mapping[str, float], label: str
    ) -> Metric:
        family = kind(f"paceline:{name}", meaning, labels=["model_name", label] if label else ["model_name"])
        for key, value in list(values.items()) if isinstance(values, Mapping) else [("", values)]:
            family.add_metric([self._model_name, key], value)
        return family
