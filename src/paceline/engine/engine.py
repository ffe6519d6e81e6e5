"""The step loop. Plain decoding is a step with an empty draft, and prefill is a step with more rows."""

import time
from collections.abc import Sequence
from itertools import accumulate, islice
from typing import NamedTuple

from paceline.backends.protocol import Activations, Ranking, SampleSpec
from paceline.engine.aux_workload import AuxBatch, AuxWorkload
from paceline.engine.forward import forward
from paceline.engine.model_runner import ModelRunner
from paceline.engine.outputs import RequestOutput
from paceline.engine.request import Request, ScheduledRequest
from paceline.engine.scheduler import Scheduler
from paceline.kv_cache.manager import KvCacheManager
from paceline.kv_cache.offload import Offloader
from paceline.models.decoder import Taps
from paceline.sampling.logprobs import TokenLogprob, token_logprob
from paceline.spec_decode.policy.policies import Load
from paceline.spec_decode.speculator import Speculator
from paceline.spec_decode.tree import ROOT, TokenTree


class StepTimes(NamedTuple):
    drafting: float
    verifying: float


class Engine:
    """Not thread-safe: one caller at a time."""

    def __init__(
        self,
        model: ModelRunner,
        kv_manager: KvCacheManager,
        offloader: Offloader | None,
        speculator: Speculator,
        aux_workload: AuxWorkload,
        *,
        max_num_seqs: int,
        max_num_batched_tokens: int,
    ) -> None:
        self.model = model
        self.aux_workload = aux_workload
        self.scheduler = Scheduler(
            kv_manager,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            on_preempt=lambda request: speculator.release(request.request_id),
        )
        self.last_step = StepTimes(0.0, 0.0)
        self._offloader = offloader
        self.speculator = speculator

    def add(self, request: Request) -> None:
        self.scheduler.add(request)

    def remove(self, request: Request) -> None:
        """Ends a request at any stage, finished or not, and frees all that it holds."""
        self.scheduler.remove(request)
        self.speculator.release(request.request_id)

    def step(self) -> list[RequestOutput]:
        aux_batch = self.aux_workload.begin(self.scheduler.demand)
        most_rows = min(self.scheduler.max_num_batched_tokens, aux_batch.own_rows)
        batch = self.scheduler.schedule(most_rows)
        failures, self.scheduler.failures = self.scheduler.failures, []
        for request, _ in failures:
            self.remove(request)
        updates = [request.fault(reason) for request, reason in failures]
        return updates + self._run(aux_batch, batch, most_rows) if batch or aux_batch.segments else updates

    def _run(self, aux_batch: AuxBatch, batch: list[ScheduledRequest], most_rows: int) -> list[RequestOutput]:
        began, rows = time.perf_counter(), sum(work.end - work.start for work in batch)
        slots, usual_slots = sum(work.visible_slots for work in batch), sum(work.usual_slots for work in batch)
        load = Load(self.scheduler.concurrency, rows, most_rows - rows, slots, max(slots - usual_slots, 0))
        # Rows that ride along in a guest's pass must not hold it up with drafts of their own.
        self.speculator.draft([] if aux_batch.segments else batch, load, self.scheduler.attach_draft)

        started, taps = time.perf_counter(), Taps(self.speculator.aux_layers)
        logits, segments = forward(self.model, self._offloader, aux_batch.segments, batch, taps)
        ends = list(accumulate(segment.logit_rows for segment in segments))[len(aux_batch.segments) :]
        placed = [(work, end - work.sampled_rows) for work, end in zip(batch, ends, strict=True)]
        sample_specs = [
            work.checking_draws(row) + work.sample_specs(row, self.model.vocab_size) for work, row in placed
        ]
        samples = iter(
            self.model.backend.sample(
                logits, self.model.vocab_size, [sample_spec for own in sample_specs for sample_spec in own]
            )
        )
        self.last_step = StepTimes(started - began, time.perf_counter() - started)
        self.aux_workload.finish(logits, segments)

        updates = [
            (work, self._commit(work, logits, first_row, own, list(islice(samples, len(own)))))
            for (work, first_row), own in zip(placed, sample_specs, strict=True)
        ]
        self.speculator.learn(batch, load, self.last_step.verifying)
        if taps.layers:
            first_row = sum(len(segment.token_ids) for segment in aux_batch.segments)
            self.speculator.update_hidden_states(self.model.backend, taps.states, first_row, batch)
        for work, update in updates:
            if update and update.is_last:
                self.remove(work.request)
        return [update for _, update in updates if update]

    def _commit(
        self,
        work: ScheduledRequest,
        logits: Activations,
        first_row: int,
        sample_specs: list[SampleSpec],
        samples: list[Ranking],
    ) -> RequestOutput | None:
        request, checked = work.request, len(work.checked)
        if request.kv.failure:
            return request.fault(request.kv.failure)
        if work.scored:
            self._score_prompt(work, logits, first_row)
        if request.partial:
            work.count_drift(samples[:checked])
        if not work.samples:
            self.scheduler.settle(work, work.end)
            return None
        tokens, path = _follow_samples(work.draft, samples[checked:])
        texts = request.commit(tokens)
        committed, path = tokens[: len(texts)], path[: len(texts)]
        work.keep_unchecked(sample_specs, [ROOT, *path][: len(committed)])
        self.model.compact(request.kv, work.end, path)
        self.scheduler.settle(work, work.end + len(path))
        if work.draft:
            request.count_draft(work.draft, path)
        rows = [first_row + node - ROOT for node in (ROOT, *path)]
        failed = len(tokens) == len(path) and not request.output_state.finish_reason
        alternatives = request.sampler.params.logprobs
        logprobs = None if alternatives is None else self._logprobs(logits, rows, committed, alternatives)
        return request.update(work.origins(texts, path), logprobs, _why_no_token(request) if failed else None)

    def _score_prompt(self, work: ScheduledRequest, logits: Activations, end_row: int) -> None:
        request = work.request
        assert request.prompt_logprobs is not None
        missing = request.unscored(work.end)  # fewer than planned if another choice was in this step
        rows, tokens = range(end_row - len(missing), end_row), [request.tokens[position + 1] for position in missing]
        request.prompt_logprobs += self._logprobs(logits, rows, tokens, request.sampler.params.prompt_logprobs or 0)

    def _logprobs(
        self, logits: Activations, rows: Sequence[int], tokens: list[int], alternatives: int
    ) -> list[TokenLogprob]:
        backend = self.model.backend
        return [
            token_logprob(backend.to_host(backend.take_rows(logits, [row]))[0], token, alternatives)
            for row, token in zip(rows, tokens, strict=False)
        ]


def _why_no_token(request: Request) -> str:
    if (grammar := request.sampler.grammar) and grammar.error:
        return f"the schema is too complex to enforce ({grammar.error}); simplify it"
    return "the model gave no token a finite logit; check its weights, and that the request leaves some token allowed"


def _follow_samples(draft: TokenTree, samples: list[Ranking]) -> tuple[list[int], list[int]]:
    """Takes the target's own sample at each node, for as long as the draft has it: the tokens, and those nodes."""
    tokens: list[int] = []
    path: list[int] = []
    node: int | None = ROOT
    while node is not None and (ranking := samples[node - ROOT]):
        tokens.append(ranking[0][0])
        if (node := draft.child(node, tokens[-1])) is not None:
            path.append(node)
    return tokens, path
