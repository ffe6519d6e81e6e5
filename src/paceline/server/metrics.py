"""Prometheus series, under vLLM's names."""

import time
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from paceline.build import Runtime
from paceline.engine.model_runner import ModelRunner
from paceline.engine.outputs import PartialMetrics, RequestOutput, SpeculationMetrics
from paceline.server.remote_metrics import RemoteCollector

_SECONDS = [digit * 10.0**power for power in range(-3, 3) for digit in (1, 1.5, 2.5, 4, 6)]
_TOKENS = [digit * 10**power for power in range(6) for digit in (1, 2, 5)]
_SHARES = [0, 0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.5]


class Metrics:
    def __init__(self, runtime: Runtime, model_name: str) -> None:
        self._model_name = model_name
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(RemoteCollector(model_name, runtime.remote, runtime.service))

        def gauge(name: str, meaning: str, read: Callable[[], float]) -> None:
            Gauge(f"paceline:{name}", meaning, ["model_name"], registry=registry).labels(model_name).set_function(read)

        def counter(name: str, meaning: str) -> Counter:
            return Counter(f"paceline:{name}", meaning, ["model_name"], registry=registry).labels(model_name)

        def histogram(name: str, meaning: str, buckets: list[float] | list[int]) -> Histogram:
            family = Histogram(f"paceline:{name}", meaning, ["model_name"], registry=registry, buckets=buckets)
            return family.labels(model_name)

        self._scheduler = scheduler = runtime.engine.scheduler
        target, *small = runtime.models
        gauge("num_requests_running", "Answers in the batch.", lambda: scheduler.running)
        gauge("num_requests_waiting", "Answers waiting for the batch.", lambda: scheduler.waiting)
        gauge("kv_cache_usage_perc", "The share of KV pages held, from 0 to 1.", lambda: kv_usage(target))
        gauge("draft_kv_cache_usage_perc", "The same for the draft model.", lambda: sum(map(kv_usage, small)))
        offload_pool = runtime.loaded.offload_pool
        gauge(
            "kv_offload_bytes",
            "The size of the offloaded KV cache.",
            lambda: offload_pool.store.size if offload_pool else 0,
        )
        self._preemptions = counter("num_preemptions", "Answers paused for lack of KV pages.")
        self._preemptions_counted = 0
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens, cached or not.")
        self.cache_queries = counter("prefix_cache_queries", "Prompt tokens looked up in the prefix cache.")
        self.cache_hits = counter("prefix_cache_hits", "Prompt tokens found in the prefix cache.")
        self.generation_tokens = counter("generation_tokens", "Tokens generated.")
        self.drafts = counter("spec_decode_num_drafts", "Drafts verified.")
        self.draft_tokens = counter("spec_decode_num_draft_tokens", "Draft tokens verified.")
        self.accepted_tokens = counter("spec_decode_num_accepted_tokens", "Draft tokens accepted.")
        self.partial = {
            name: counter(f"partial_verification_{name}", meaning)
            for name, meaning in (
                ("num_partial_steps", "Steps that saw part of the KV."),
                ("num_refreshes", "Steps that saw all of it, and chose the part anew."),
                ("num_checked_tokens", "Tokens of partial steps that a refresh computed again."),
                ("num_drifted_tokens", "Those that the full model would have chosen differently."),
            )
        }
        self.drift = histogram("request_drift", "Each checked answer's share of drifted tokens.", _SHARES)
        self.first_token = histogram("time_to_first_token_seconds", "From arrival to the first token.", _SECONDS)
        self.between_steps = histogram("inter_token_latency_seconds", "Between an answer's steps.", _SECONDS)
        self.each_token = histogram("request_time_per_output_token_seconds", "An answer's mean.", _SECONDS)
        self.latency = histogram("e2e_request_latency_seconds", "From arrival to the last token.", _SECONDS)
        self.prompt_length = histogram("request_prompt_tokens", "Prompt lengths.", _TOKENS)
        self.answer_length = histogram("request_generation_tokens", "Answer lengths.", _TOKENS)
        ended = Counter(
            "paceline:request_success", "Answers that ended.", ["model_name", "finished_reason"], registry=registry
        )
        self.ended = {reason: ended.labels(model_name, reason) for reason in ("stop", "length", "abort", "error")}

    def total(self, name: str) -> float:
        return self._registry.get_sample_value(f"paceline:{name}_total", {"model_name": self._model_name}) or 0.0

    def text(self) -> bytes:
        preemptions = self._scheduler.preemptions
        self._preemptions.inc(preemptions - self._preemptions_counted)
        self._preemptions_counted = preemptions
        return generate_latest(self._registry)


class AnswerMeter:
    """Feeds one answer's updates into the series."""

    def __init__(self, metrics: Metrics, prompt_length: int, arrived: float) -> None:
        self._metrics = metrics
        self._prompt_length = prompt_length
        self._arrived = arrived
        self._first = self._last = 0.0
        self._tokens = 0
        self._speculation = SpeculationMetrics()
        self._partial = PartialMetrics()

    def observe(self, update: RequestOutput) -> None:
        metrics, now = self._metrics, time.monotonic()
        if self._first:
            metrics.between_steps.observe(now - self._last)
        else:
            self._first = now
            metrics.first_token.observe(now - self._arrived)
            metrics.prompt_tokens.inc(self._prompt_length)
            metrics.cache_queries.inc(self._prompt_length)
            metrics.cache_hits.inc(update.cached_tokens)
        self._last = now
        self._tokens += len(update.token_ids)
        metrics.generation_tokens.inc(len(update.token_ids))
        before, after = self._speculation, update.speculation
        metrics.drafts.inc(after.num_spec_steps - before.num_spec_steps)
        metrics.draft_tokens.inc(after.num_draft_tokens - before.num_draft_tokens)
        metrics.accepted_tokens.inc(after.num_accepted_draft_tokens - before.num_accepted_draft_tokens)
        self._speculation = after
        if update.partial:
            for name, series in metrics.partial.items():
                series.inc(getattr(update.partial, name) - getattr(self._partial, name))
            self._partial = update.partial
        if update.is_last:
            if self._partial.drift is not None:
                metrics.drift.observe(self._partial.drift)
            metrics.ended[update.finish_reason or "error"].inc()
            metrics.latency.observe(now - self._arrived)
            metrics.prompt_length.observe(self._prompt_length)
            metrics.answer_length.observe(self._tokens)
            if self._tokens > 1:
                metrics.each_token.observe((now - self._first) / (self._tokens - 1))


def kv_usage(model: ModelRunner) -> float:
    return model.allocator.pool.held / model.allocator.pool.size
