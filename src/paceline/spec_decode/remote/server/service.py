"""Runs draft work for remote targets inside the steps of an ordinary engine."""

import time
from dataclasses import dataclass
from typing import NamedTuple

from paceline.backends.protocol import Activations
from paceline.backends.segments import Segment, SegmentBatch
from paceline.engine.aux_workload import AuxBatch, AuxWorkload, Demand
from paceline.engine.model_runner import ModelRunner
from paceline.loader.fingerprint import Fingerprint
from paceline.spec_decode.drafters.draft_context import DraftContext
from paceline.spec_decode.drafters.expansion import ExpansionBatch, NodesToExpand
from paceline.spec_decode.policy.latency_model import LatencyModel
from paceline.spec_decode.remote.server.fairness import FairnessPolicy
from paceline.spec_decode.remote.server.scheduler import StepPlan, count_rows, is_prefilling
from paceline.spec_decode.remote.server.sessions import SWEEP_SECONDS, ServiceOptions, SessionManager

_LULL_SECONDS = 2.0  # After this long with no round request, local prefills get full-sized chunks again.
_MAX_REPAIR_PASS = 1.1  # Prefill may fill up a pass with a repair to this many times the shortest pass.

_ItemsWithTargets = list[tuple[bytes, NodesToExpand[DraftContext]]]  # Each item has its target's identity.


class _PrefillChunk(NamedTuple):
    context: DraftContext
    segment: Segment


@dataclass
class _RunningPass:
    """What `begin` has put into the engine's forward pass, for `finish` to complete."""

    started: float
    items: _ItemsWithTargets
    expansion: ExpansionBatch
    prefill: _PrefillChunk | None


class DraftService(AuxWorkload):
    """The `AuxWorkload` of a server that has `--draft-listen`. It shares the engine's model and KV cache."""

    def __init__(
        self,
        options: ServiceOptions,
        model: ModelRunner,
        name: str,
        fingerprint: Fingerprint,
        latency_model: LatencyModel,
    ) -> None:
        self.sessions = SessionManager(options, model, name, fingerprint, latency_model)
        self.latency_model = latency_model
        self._listener = options.listener
        self._model = model
        self._fairness_policy = FairnessPolicy(latency_model, options.fairness)
        self._running_pass: _RunningPass | None = None

    def begin(self, demand: Demand) -> AuxBatch:
        """Handles new messages, sends the replies that are due, and returns the draft rows for this step."""
        sessions = self.sessions
        started = time.monotonic()
        sessions.poll(demand, started)
        plan = sessions.draft_scheduler.plan(time.monotonic())
        for identity, job in plan.replies.items():
            sessions.reply(identity, job, time.monotonic())

        items = self._reserve(plan)
        prefill_context = self._next_to_prefill()
        sessions.free_pages_for_local_requests()  # A session that this evicts is left with no pages.
        items = [(identity, item) for identity, item in items if item.context.num_pages]
        num_rows = count_rows(plan.all_leaves) if items else 0
        if plan.has_repair:
            chunk_rows = self.latency_model.rows_within(_MAX_REPAIR_PASS * self.latency_model.floor_seconds) - num_rows
        else:
            chunk_rows = self._fairness_policy.chunk_rows
        prefill = None
        if prefill_context and prefill_context.num_pages and chunk_rows > 0:
            prefill = _PrefillChunk(prefill_context, prefill_context.prefill_segment(chunk_rows))
            num_rows += len(prefill.segment.token_ids)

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
        vocab_size = min([self._model.vocab_size, *(sessions.targets[identity].vocab_size for identity, _ in items)])
        expansion = ExpansionBatch([item for _, item in items], vocab_size)
        self._running_pass = _RunningPass(started, items, expansion, prefill)
        return AuxBatch(SegmentBatch.of(expansion.segments + ([prefill.segment] if prefill else [])), max_local_rows)

    def finish(self, logits: Activations, segments: SegmentBatch) -> None:
        """Grows the draft trees from the logits of the pass, and updates the latency model."""
        finished = self._running_pass
        self._running_pass = None
        if finished is None:
            return
        jobs = self.sessions.draft_scheduler.jobs
        identities = [identity for identity, item in finished.items for _ in item.nodes]
        for identity, node in zip(identities, finished.expansion.finish(self._model.backend, logits), strict=True):
            job = jobs[identity]
            job.forecast.record(job.budget.acceptance, node.request_id, node.children)
        for identity in {identity for identity, _ in finished.items}:
            jobs[identity].num_passes += 1
        if finished.prefill:
            finished.prefill.context.finish_prefill(finished.prefill.segment)
        seconds = time.monotonic() - finished.started
        self.latency_model.observe_pass(list(segments), seconds)
        self.sessions.counts.busy_seconds += seconds

    def wait(self) -> bool:
        """Sleeps while there is no draft work, at most until the next sweep. Always asks for a step, to poll in."""
        sessions = self.sessions
        has_work = sessions.draft_scheduler.jobs or any(
            is_prefilling(session.context.draft_tree) for _, session in sessions.all_sessions()
        )
        if not has_work:
            self._listener.wait(sessions.last_sweep_at + SWEEP_SECONDS - time.monotonic())
        return True

    def wake(self) -> None:
        self._listener.wake()

    def close(self) -> None:
        self._listener.close()

    def _reserve(self, plan: StepPlan[bytes]) -> _ItemsWithTargets:
        """Groups the plan's leaves by session and reserves their pages. A session that gets none is declined."""
        nodes_by_session: dict[tuple[bytes, int], list[int]] = {}
        for identity, leaves in plan.leaves.items():
            for leaf in leaves:
                nodes_by_session.setdefault((identity, leaf.draft_tree.request_id), []).append(leaf.node)
        items = []
        for (identity, request_id), nodes in nodes_by_session.items():
            session = self.sessions.targets[identity].sessions[request_id]
            if session.context.reserve(len(nodes)):
                items.append((identity, NodesToExpand(session.context, session.sampler, nodes)))
            else:
                self.sessions.decline(identity, request_id, "overloaded")
        return items

    def _next_to_prefill(self) -> DraftContext | None:
        """Picks the context with the least prefill left, and reserves its pages. If there are none, it is declined."""
        prefilling = [
            (identity, session.context)
            for identity, session in self.sessions.all_sessions()
            if is_prefilling(session.context.draft_tree)
        ]
        if not prefilling:
            return None
        identity, context = min(prefilling, key=lambda pair: pair[1].draft_tree.num_uncomputed)
        if not context.reserve():
            self.sessions.decline(identity, context.draft_tree.request_id, "overloaded")
        return context if is_prefilling(context.draft_tree) else None  # Reserving may have hit the prefix cache.
