"""The server's Prometheus metrics, under vLLM's names."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, chain

import psutil
from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from paceline.engine.outputs import RequestOutput
from paceline.hosting.messages import Reading
from paceline.kv_cache.partial.drift import PartialMetrics

_SECONDS_BUCKETS = [digit * 10.0**power for power in range(-3, 3) for digit in (1, 1.5, 2.5, 4, 6)]
_TOKEN_BUCKETS = [digit * 10**power for power in range(6) for digit in (1, 2, 5)]
_FRACTION_BUCKETS = [0, 0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.5]
_VLLM_METRICS = {
    *("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc", "num_preemptions", "request_success"),
    *("prompt_tokens", "generation_tokens", "prefix_cache_queries", "prefix_cache_hits"),
    *("spec_decode_num_drafts", "spec_decode_num_draft_tokens", "spec_decode_num_accepted_tokens"),
    *("time_to_first_token_seconds", "inter_token_latency_seconds", "request_time_per_output_token_seconds"),
    *("e2e_request_latency_seconds", "request_prompt_tokens", "request_generation_tokens"),
}


class _Progress:
    """What changes for each request in each step. prometheus_client's classes would triple the cost of an output."""

    def __init__(self) -> None:
        self.generation_tokens = self.drafts = self.draft_tokens = self.accepted_tokens = 0
        self.latency_counts = [0] * (len(_SECONDS_BUCKETS) + 1)
        self.latency_sum = 0.0

    def readings(self) -> list[Reading]:
        counters = [
            ("generation_tokens", "Number of tokens generated.", self.generation_tokens),
            ("spec_decode_num_drafts", "Number of drafts verified.", self.drafts),
            ("spec_decode_num_draft_tokens", "Number of draft tokens verified.", self.draft_tokens),
            ("spec_decode_num_accepted_tokens", "Number of draft tokens accepted.", self.accepted_tokens),
        ]
        return [Reading("counter", *counter) for counter in counters]

    def inter_token_latency(self, model_name: str) -> Metric:
        description = "Seconds between two outputs of a request. One output may hold several tokens."
        family = HistogramMetricFamily("paceline:inter_token_latency_seconds", description, labels=["model_name"])
        bounds = map(floatToGoString, [*_SECONDS_BUCKETS, math.inf])
        family.add_metric(
            [model_name], list(zip(bounds, accumulate(self.latency_counts), strict=True)), self.latency_sum
        )
        return family


class Metrics:
    """The metrics of one model. As in vLLM, a request here is an engine request: one choice of one prompt."""

    def __init__(self, model_name: str) -> None:
        self.progress = _Progress()
        self._model_name = model_name
        self._registry = registry = CollectorRegistry()

        def counter(name: str, description: str) -> Counter:
            return Counter(f"paceline:{name}", description, ["model_name"], registry=registry).labels(model_name)

        def histogram(name: str, description: str, buckets: list[float] | list[int]) -> Histogram:
            family = Histogram(f"paceline:{name}", description, ["model_name"], registry=registry, buckets=buckets)
            return family.labels(model_name)

        self.prompt_tokens = counter(
            "prompt_tokens", "Number of prompt tokens, including those found in the prefix cache."
        )
        self.cache_queries = counter("prefix_cache_queries", "Number of prompt tokens looked up in the prefix cache.")
        self.cache_hits = counter("prefix_cache_hits", "Number of prompt tokens found in the prefix cache.")
        self.partial = {
            name: counter(f"partial_verification_{name}", description)
            for name, description in (
                ("num_partial_steps", "Number of steps that attended to only part of the KV cache."),
                ("num_refreshes", "Number of steps that attended to the whole KV cache and selected blocks again."),
                ("num_checked_tokens", "Number of tokens from partial steps that a refresh recomputed exactly."),
                ("num_drifted_tokens", "Number of checked tokens that full attention would have sampled differently."),
            )
        }
        self.drift = histogram(
            "request_drift", "Fraction of a request's checked tokens that drifted.", _FRACTION_BUCKETS
        )
        self.time_to_first_token = histogram(
            "time_to_first_token_seconds", "Seconds from a request's arrival to its first token.", _SECONDS_BUCKETS
        )
        self.time_per_output_token = histogram(
            "request_time_per_output_token_seconds",
            "Mean seconds per token of a request, after its first token.",
            _SECONDS_BUCKETS,
        )
        self.e2e_latency = histogram(
            "e2e_request_latency_seconds", "Seconds from a request's arrival to its last token.", _SECONDS_BUCKETS
        )
        self.prompt_length = histogram(
            "request_prompt_tokens", "Number of tokens in a request's prompt.", _TOKEN_BUCKETS
        )
        self.output_length = histogram(
            "request_generation_tokens", "Number of tokens generated for a request.", _TOKEN_BUCKETS
        )
        ended = Counter(
            "paceline:request_success",
            "Number of finished requests, by finish reason.",
            ["model_name", "finished_reason"],
            registry=registry,
        )
        self.finished_requests = {
            reason: ended.labels(model_name, reason) for reason in ("stop", "length", "abort", "error")
        }

    def families(self, engine_readings: Sequence[Reading]) -> list[Metric]:
        readings = [_family(self._model_name, reading) for reading in (*engine_readings, *self.progress.readings())]
        return [*readings, self.progress.inter_token_latency(self._model_name), *self._registry.collect()]


class ServerMetrics:
    """The metrics that belong to no one model, and the text of them all."""

    def __init__(self, default_model_name: str) -> None:
        self._default_model_name = default_model_name
        self._http_requests = Counter(
            "paceline:http_requests",
            "Number of HTTP requests, by route and status.",
            ["model_name", "route", "status"],
            registry=None,
        )

    def count_http_request(self, model_name: str | None, route: str, status: int) -> None:
        self._http_requests.labels(model_name or self._default_model_name, route, status).inc()

    def text(self, of_models: Iterable[Metric]) -> bytes:
        """Returns all metrics in Prometheus's text format, in which a family may appear only once."""
        merged: dict[str, Metric] = {}
        for family in chain(process_families(), self._http_requests.collect(), of_models):
            own = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            own.samples += family.samples
        return generate_latest(_Scrape(list(merged.values())))


def loading_families(model_name: str, is_loaded: bool, num_loads: int) -> list[Metric]:
    readings = [
        Reading("gauge", "model_loaded", "Whether the model is in memory.", is_loaded),
        Reading("counter", "model_loads", "Number of times that the model was loaded.", num_loads),
    ]
    return [_family(model_name, reading) for reading in readings]


def process_families() -> list[Metric]:
    """The memory and the CPU time are those of this process and of all below it."""
    own, totals = psutil.Process(), defaultdict[str, float](float)
    for process in own, *own.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            memory = process.memory_info()
            totals["process_resident_memory_bytes"] += memory.rss
            totals["process_virtual_memory_bytes"] += memory.vms
            totals["process_cpu_seconds"] += sum(process.cpu_times()[:4])  # with that of its children that have ended
    families = list(ProcessCollector(registry=None).collect())
    for family in families:
        family.samples = [one._replace(value=totals.get(family.name, one.value)) for one in family.samples]
    return families


def with_label(families: list[Metric], name: str, value: str) -> list[Metric]:
    for family in families:
        family.samples = [sample._replace(labels=sample.labels | {name: value}) for sample in family.samples]
    return families


def _family(model_name: str, reading: Reading) -> Metric:
    kind, name, description, values, label = reading
    family_type = CounterMetricFamily if kind == "counter" else GaugeMetricFamily
    family = family_type(f"paceline:{name}", description, labels=["model_name", label] if label else ["model_name"])
    if isinstance(values, Mapping):
        for label_value, value in values.items():
            family.add_metric([model_name, label_value], value)
    else:
        family.add_metric([model_name], values)
    return family


class _Scrape:
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterator[Metric]:
        """Yields each family, and again with the prefix `vllm:` if vLLM has it, so that its dashboards work."""
        for family in self._families:
            yield family
            if family.name.removeprefix("paceline:") in _VLLM_METRICS:
                alias = Metric(_vllm_name(family.name), family.documentation, family.type)
                alias.samples = [sample._replace(name=_vllm_name(sample.name)) for sample in family.samples]
                yield alias


class RequestRecorder:
    """Records the outputs of one engine request. Their counts are cumulative, so it records the differences."""

    def __init__(self, metrics: Metrics, prompt_length: int, arrival_time: float) -> None:
        self._metrics = metrics
        self._prompt_length = prompt_length
        self._arrival_time = arrival_time
        self._first_token_time: float | None = None
        self._last_token_time = 0.0
        self._num_output_tokens = 0
        self._speculation_counts = (0, 0, 0)
        self._partial = PartialMetrics()

    def observe(self, output: RequestOutput, now: float) -> None:
        metrics, progress = self._metrics, self._metrics.progress
        if self._first_token_time is not None:
            latency = now - self._last_token_time
            progress.latency_counts[bisect_left(_SECONDS_BUCKETS, latency)] += 1
            progress.latency_sum += latency
        else:
            self._first_token_time = now
            metrics.time_to_first_token.observe(now - self._arrival_time)
            metrics.prompt_tokens.inc(self._prompt_length)
            metrics.cache_queries.inc(self._prompt_length)
            metrics.cache_hits.inc(output.cached_tokens)
        self._last_token_time = now
        self._num_output_tokens += len(output.token_ids)
        progress.generation_tokens += len(output.token_ids)
        if (current := output.speculation_counts) != (previous := self._speculation_counts):
            progress.drafts += current[0] - previous[0]
            progress.draft_tokens += current[1] - previous[1]
            progress.accepted_tokens += current[2] - previous[2]
            self._speculation_counts = current
        if output.partial:
            for name, series in metrics.partial.items():
                series.inc(getattr(output.partial, name) - getattr(self._partial, name))
            self._partial = output.partial
        if output.finish_reason or output.error:
            if self._partial.drift is not None:
                metrics.drift.observe(self._partial.drift)
            metrics.finished_requests[output.finish_reason or "error"].inc()
            metrics.e2e_latency.observe(now - self._arrival_time)
            metrics.prompt_length.observe(self._prompt_length)
            metrics.output_length.observe(self._num_output_tokens)
            if self._num_output_tokens > 1:
                metrics.time_per_output_token.observe((now - self._first_token_time) / (self._num_output_tokens - 1))


def _vllm_name(name: str) -> str:
    return "vllm:" + name.removeprefix("paceline:")
