"""Runs draft work for remote targets inside the steps of an ordinary engine."""

import time
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import NamedTuple

from paceline.backends.growth import BRANCHES, MAX_LEVEL_ROWS, Expansion
from paceline.backends.handles import Activations
from paceline.backends.segments import Segment, SegmentBatch
from paceline.draft_service.fairness import FairnessPolicy
from paceline.draft_service.scheduler import StepPlan
from paceline.draft_service.sessions import SWEEP_SECONDS, ServiceOptions, SessionManager
from paceline.draft_service.targets import MAX_INLINE_PREFILL
from paceline.draft_service.vocabularies import Vocabularies
from paceline.engine.aux_workload import AuxBatch, AuxWorkload, Demand
from paceline.runner.latency_model import LatencyModel
from paceline.runner.model_runner import ModelRunner
from paceline.runner.warm_up import warm_up
from paceline.spec_decode.drafters.draft_context import mark_grown
from paceline.spec_decode.drafters.tree_runner import TextBatch, TreeRunner

_LULL_SECONDS = 2.0  # After this long with no round request, local prefills get full-sized chunks again.
_MAX_REPAIR_PASS = 1.1  # Prefill may fill up a pass with a repair to this many times the shortest pass.


class _PrefillChunk(NamedTuple):
    key: tuple[bytes, int]  # of `SessionManager.prefilling`
    segment: Segment


@dataclass
class _RunningPass:
    """What `begin` has put into the engine's forward pass, for `finish` to complete."""

    started: float
    expansions: dict[bytes, Expansion]  # By the target's identity.
    prefill: _PrefillChunk | None


class DraftService(AuxWorkload):
    """The `AuxWorkload` of a server that has `--draft-listen`. It shares the engine's model and KV cache.

    Several jobs, prefills and local requests share each forward pass of the engine. A job that has the server to itself
    runs many levels at a time instead, with no return to Python.
    """

    def __init__(
        self,
        options: ServiceOptions,
        model: ModelRunner,
        name: str,
        vocabularies: Vocabularies,
        latency_model: LatencyModel,
    ) -> None:
        self.sessions = SessionManager(options, model, name, vocabularies, latency_model)
        self.latency_model = latency_model
        self._listener = options.listener
        self._max_requests = options.max_requests
        self._model = model
        self._runner = TreeRunner(model)
        self._fairness_policy = FairnessPolicy(latency_model, options.fairness)
        self._running_pass: _RunningPass | None = None

    def warm_up(self) -> None:
        warm_up(self._model, logit_counts=range(1, MAX_LEVEL_ROWS + 1))  # A first pass has fewer logits than rows.
        self._runner.warm_up(self._max_requests, self._model.vocab_size, min(BRANCHES, self._model.vocab_size))

    def begin(self, demand: Demand) -> AuxBatch:
        """Handles new messages, sends the replies that are due, and returns the draft rows for this step."""
        sessions = self.sessions
        started = time.monotonic()
        sessions.poll(demand, started)
        plan, jobs = sessions.draft_scheduler.plan(time.monotonic()), sessions.draft_scheduler.jobs
        for identity, job in plan.replies.items():
            sessions.reply(identity, job, time.monotonic())
        if len(jobs) == 1 and not (sessions.prefilling or demand.decoding or demand.has_prompts):
            self._run_alone(next(iter(plan.expansions)), started)
            return AuxBatch()
        prefill = self._next_prefill(plan)
        num_rows = plan.num_rows + (len(prefill.segment.token_ids) if prefill else 0)

        expects_rounds = bool(sessions.open_requests) and started - sessions.last_round_at < _LULL_SECONDS
        runs_drafts, max_local_rows = self._fairness_policy.allocate(
            demand, num_rows, has_repair=plan.has_repair, expects_rounds=expects_rounds
        )
        runs_local = bool(max_local_rows and (demand.decoding or demand.has_prompts))
        if not runs_drafts:
            sessions.counts.steps["own"] += runs_local
            return AuxBatch(None, max_local_rows)
        sessions.counts.steps["shared" if runs_local else "drafts"] += 1
        sessions.counts.rows += num_rows
        parts = [
            self._texts(identity).segments(jobs[identity].trees, nodes) for identity, nodes in plan.expansions.items()
        ]
        self._running_pass = _RunningPass(started, plan.expansions, prefill)
        return AuxBatch(reduce(add, [*parts, SegmentBatch.of([prefill.segment])] if prefill else parts), max_local_rows)

    def finish(self, logits: Activations, segments: SegmentBatch) -> None:
        """Grows the draft trees from the logits of the pass, and updates the latency model."""
        finished, sessions = self._running_pass, self.sessions
        self._running_pass = None
        if finished is None:
            return
        first_row = 0
        for identity, expansion in finished.expansions.items():
            trees = sessions.draft_scheduler.jobs[identity].trees
            self._runner.attach(trees, self._texts(identity), expansion, logits, first_row)
            self._finish_passes(identity, 1)
            first_row += len(expansion.nodes)
        if finished.prefill:
            context = sessions.prefilling[finished.prefill.key]
            context.finish_prefill(finished.prefill.segment)
            if not context.needs_prefill(MAX_INLINE_PREFILL):
                del sessions.prefilling[finished.prefill.key]
        self._model.backend.synchronize()  # A pass that has only a prefill has not been waited for.
        seconds = time.monotonic() - finished.started
        self.latency_model.observe_pass(segments, seconds)
        sessions.counts.busy_seconds += seconds

    def wait(self) -> bool:
        """Sleeps while there is no draft work, at most until the next sweep. Always asks for a step, to poll in."""
        sessions = self.sessions
        if not (sessions.draft_scheduler.jobs or sessions.prefilling or sessions.unstarted):
            self._listener.wait(sessions.last_sweep_at + SWEEP_SECONDS - time.monotonic())
        return True

    def wake(self) -> None:
        self._listener.wake()

    def close(self) -> None:
        self._listener.close()
        self.sessions.drop_all_targets()

    def _run_alone(self, identity: bytes, started: float) -> None:
        job, counts = self.sessions.draft_scheduler.jobs[identity], self.sessions.counts
        is_asynchronous = self._model.backend.traits.is_asynchronous
        # A GPU would be idle while the socket is polled, so the levels of pre-drafts follow their first pass at once.
        for _ in range(2 if is_asynchronous and job.terms.is_predraft and not job.num_passes else 1):
            levels = job.levels_in_one_go(time.monotonic(), is_asynchronous=is_asynchronous)
            rows = self._runner.grow(job.trees, self._texts(identity), job.planner, job.plan._replace(levels=levels))()
            self._finish_passes(identity, len(rows))
            counts.steps["drafts"] += len(rows)
            counts.rows += sum(rows)
        if not job.terms.is_predraft:  # The target is waiting, and the repair has had all its levels.
            del self.sessions.draft_scheduler.jobs[identity]
            self.sessions.reply(identity, job, time.monotonic())
        counts.busy_seconds += time.monotonic() - started

    def _texts(self, identity: bytes) -> TextBatch:
        round_ = self.sessions.targets[identity].round
        assert round_ is not None
        assert round_.texts is not None
        return round_.texts

    def _finish_passes(self, identity: bytes, count: int) -> None:
        job, round_ = self.sessions.draft_scheduler.jobs[identity], self.sessions.targets[identity].round
        if round_ and not job.num_passes:
            mark_grown(round_.contexts, job.trees)
        job.finish_passes(count)

    def _next_prefill(self, plan: StepPlan[bytes]) -> _PrefillChunk | None:
        """Returns a chunk of the context that has the least prefill left, if the pass has rows for one."""
        if not (prefilling := self.sessions.prefilling):
            return None
        max_rows = self._fairness_policy.chunk_rows
        if plan.has_repair:
            max_rows = (
                self.latency_model.rows_within(_MAX_REPAIR_PASS * self.latency_model.floor_seconds) - plan.num_rows
            )
        key = min(prefilling, key=lambda key: prefilling[key].num_uncomputed)
        return _PrefillChunk(key, prefilling[key].prefill_segment(max_rows)) if max_rows > 0 else None
