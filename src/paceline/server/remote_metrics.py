"""The Prometheus metrics of remote drafting, on the target's side and on the drafter's."""

from collections.abc import Iterator, Mapping
from functools import partial

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from paceline.draft_service.service import DraftService
from paceline.spec_decode.remote.client.drafter import RemoteDrafter


class RemoteCollector(Collector):
    """Reads the counts of remote drafting at each scrape. A server may be a target, a drafter, both or neither."""

    def __init__(self, model_name: str, remote: RemoteDrafter | None, service: DraftService | None) -> None:
        self._model_name = model_name
        self._remote = remote
        self._service = service

    def collect(self) -> Iterator[Metric]:
        if self._remote:
            yield from self._target_metrics(self._remote)
        if self._service:
            yield from self._drafter_metrics(self._service)

    def _target_metrics(self, remote: RemoteDrafter) -> Iterator[Metric]:
        counter = partial(self._metric, CounterMetricFamily, "remote_draft")
        gauge = partial(self._metric, GaugeMetricFamily, "remote_draft")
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

    def _drafter_metrics(self, service: DraftService) -> Iterator[Metric]:
        counter = partial(self._metric, CounterMetricFamily, "draft_service")
        gauge = partial(self._metric, GaugeMetricFamily, "draft_service")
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

    def _metric(
        self,
        family_type: type[CounterMetricFamily] | type[GaugeMetricFamily],
        prefix: str,
        name: str,
        description: str,
        values: float | Mapping[str, float],
        label: str | None = None,
    ) -> Metric:
        """Builds one metric. With a `label`, `values` maps each value of that label to its sample."""
        labels = ["model_name", label] if label else ["model_name"]
        family = family_type(f"paceline:{prefix}_{name}", description, labels=labels)
        if isinstance(values, Mapping):
            for label_value, value in list(values.items()):  # The engine's thread may change the mapping meanwhile.
                family.add_metric([self._model_name, label_value], value)
        else:
            family.add_metric([self._model_name], values)
        return family
