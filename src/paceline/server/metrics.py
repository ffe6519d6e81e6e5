"""The server's Prometheus metrics, under vLLM's names."""

import time
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector, generate_latest

from paceline.build import Runtime
from paceline.engine.outputs import RequestOutput, SpeculationMetrics
from paceline.kv_cache.partial.drift import PartialMetrics
from paceline.models.draft_head import DraftHead
from paceline.runner.model_runner import ModelRunner
from paceline.server.remote_metrics import RemoteCollector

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


class Metrics:
    """The metrics of one model. As in vLLM, a request here is an engine request: one choice of one prompt."""

    def __init__(self, runtime: Runtime, model_name: str) -> None:
        self._model_name = model_name
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(RemoteCollector(model_name, runtime.remote, runtime.service))

        def gauge(name: str, description: str, read: Callable[[], float]) -> None:
            Gauge(f"paceline:{name}", description, ["model_name"], registry=registry).labels(model_name).set_function(
                read
            )

        def counter(name: str, description: str) -> Counter:
            return Counter(f"paceline:{name}", description, ["model_name"], registry=registry).labels(model_name)

        def histogram(name: str, description: str, buckets: list[float] | list[int]) -> Histogram:
            family = Histogram(f"paceline:{name}", description, ["model_name"], registry=registry, buckets=buckets)
            return family.labels(model_name)

        self._scheduler = scheduler = runtime.engine.scheduler
        target, *draft_models = runtime.loaded.all_models
        gauge("num_requests_running", "Number of requests that are running.", lambda: scheduler.running)
        gauge("num_requests_waiting", "Number of requests waiting to be scheduled.", lambda: scheduler.waiting)
        gauge("kv_cache_usage_perc", "Fraction of the KV cache in use, from 0 to 1.", lambda: kv_usage(target))
        gauge(
            "draft_kv_cache_usage_perc",
            "Fraction of the drafter's KV cache in use, from 0 to 1.",
            lambda: sum(map(kv_usage, draft_models)),
        )
        offload_pool = runtime.loaded.offload_pool
        gauge(
            "kv_offload_bytes",
            "Size of the offloaded KV cache in bytes.",
            lambda: offload_pool.store.size if offload_pool else 0,
        )
        self._preemptions = counter("num_preemptions", "Number of times that a request was preempted.")
        self._num_preemptions_counted = 0
        self.prompt_tokens = counter(
            "prompt_tokens", "Number of prompt tokens, including those found in the prefix cache."
        )
        self.cache_queries = counter("prefix_cache_queries", "Number of prompt tokens looked up in the prefix cache.")
        self.cache_hits = counter("prefix_cache_hits", "Number of prompt tokens found in the prefix cache.")
        self.generation_tokens = counter("generation_tokens", "Number of tokens generated.")
        self.drafts = counter("spec_decode_num_drafts", "Number of drafts verified.")
        self.draft_tokens = counter("spec_decode_num_draft_tokens", "Number of draft tokens verified.")
        self.accepted_tokens = counter("spec_decode_num_accepted_tokens", "Number of draft tokens accepted.")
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
        self.inter_token_latency = histogram(
            "inter_token_latency_seconds",
            "Seconds between two outputs of a request. One output may hold several tokens.",
            _SECONDS_BUCKETS,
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
        self._http_requests = Counter(
            "paceline:http_requests",
            "Number of HTTP requests, by route and status.",
            ["model_name", "route", "status"],
            registry=registry,
        )

    def count_http_request(self, route: str, status: int) -> None:
        self._http_requests.labels(self._model_name, route, status).inc()

    def total(self, name: str) -> float:
        """Returns the current value of a counter."""
        return self._registry.get_sample_value(f"paceline:{name}_total", {"model_name": self._model_name}) or 0.0

    def text(self) -> bytes:
        """Returns all metrics in Prometheus's text format."""
        preemptions = self._scheduler.preemptions
        self._preemptions.inc(preemptions - self._num_preemptions_counted)
        self._num_preemptions_counted = preemptions
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        """Yields each family, and again with the prefix `vllm:` if vLLM has it, so that its dashboards work."""
        for family in self._registry.collect():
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
        self._speculation = SpeculationMetrics()
        self._partial = PartialMetrics()

    def observe(self, output: RequestOutput) -> None:
        metrics = self._metrics
        now = time.monotonic()
        if self._first_token_time is not None:
            metrics.inter_token_latency.observe(now - self._last_token_time)
        else:
            self._first_token_time = now
            metrics.time_to_first_token.observe(now - self._arrival_time)
            metrics.prompt_tokens.inc(self._prompt_length)
            metrics.cache_queries.inc(self._prompt_length)
            metrics.cache_hits.inc(output.cached_tokens)
        self._last_token_time = now
        self._num_output_tokens += len(output.token_ids)
        metrics.generation_tokens.inc(len(output.token_ids))
        previous = self._speculation
        current = output.speculation
        metrics.drafts.inc(current.num_spec_steps - previous.num_spec_steps)
        metrics.draft_tokens.inc(current.num_draft_tokens - previous.num_draft_tokens)
        metrics.accepted_tokens.inc(current.num_accepted_draft_tokens - previous.num_accepted_draft_tokens)
        self._speculation = current
        if output.partial:
            for name, series in metrics.partial.items():
                series.inc(getattr(output.partial, name) - getattr(self._partial, name))
            self._partial = output.partial
        if output.is_last:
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


def kv_usage(model: ModelRunner | DraftHead) -> float:
    """Returns the fraction of a model's KV pages that are in use."""
    return model.allocator.pool.held / model.allocator.pool.size
