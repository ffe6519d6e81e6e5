"""The drafter's side: draft work as a second kind of client in an ordinary engine's steps."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from paceline.backends.protocol import Activations, Segment
from paceline.engine.aux_workload import AuxBatch, Demand
from paceline.engine.model_runner import ModelRunner
from paceline.loader.fingerprint import Fingerprint
from paceline.spec_decode.drafters.draft_context import DraftContext
from paceline.spec_decode.drafters.expansion import Expansion, Part
from paceline.spec_decode.policy.latency_model import LatencyModel
from paceline.spec_decode.remote.server.fairness import FairnessPolicy
from paceline.spec_decode.remote.server.scheduler import Plan, is_reading, rows_of
from paceline.spec_decode.remote.server.sessions import SWEEP_SECONDS, ServiceOptions, SessionManager
from paceline.spec_decode.remote.server.targets import DraftSession

_LULL_SECONDS = 2.0  # after this long with no order, own prompts are read in full chunks again


@dataclass
class _Pass:
    started: float
    parts: list[tuple[bytes, Part[DraftContext]]]
    expansion: Expansion
    reading: tuple[DraftContext, Segment] | None


class DraftService:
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
        self._pass: _Pass | None = None

    def begin(self, demand: Demand) -> AuxBatch:
        sessions, started = self.sessions, time.monotonic()
        sessions.attend(demand, started)
        plan = sessions.draft_scheduler.plan(time.monotonic())
        for peer, job in plan.replies.items():
            sessions.reply(peer, job, time.monotonic())

        parts, reader = self._reserve(plan), self._next_reader()
        sessions.leave_pages_for_own_users()
        parts = [(peer, part) for peer, part in parts if part.context.pages]
        rows = rows_of(plan.all_leaves) if parts else 0
        # A prompt is read in what a repair leaves of a short pass, and in whole chunks at other times.
        chunk_rows = (
            self.latency_model.rows_within(1.1 * self.latency_model.floor_seconds) - rows
            if plan.is_urgent
            else self._fairness_policy.chunk_rows
        )
        reading = None
        if reader and reader.context.pages and chunk_rows > 0:
            reading = reader.context, reader.context.read(chunk_rows)
            rows += len(reading[1].token_ids)

        expects_orders = bool(sessions.open_requests) and started - sessions.ordered_at < _LULL_SECONDS
        turn = self._fairness_policy.turn(demand, rows, is_urgent=plan.is_urgent, expects_orders=expects_orders)
        has_own = bool(turn.own_rows and (demand.decoding or demand.has_prompts))
        if turn.drafts or has_own:
            sessions.counts.steps["own" if not turn.drafts else "shared" if has_own else "drafts"] += 1
        if not turn.drafts:
            return AuxBatch([], turn.own_rows)
        vocab_size = min([self._model.vocab_size, *(sessions.targets[peer].vocab_size for peer, _ in parts)])
        self._pass = _Pass(started, parts, Expansion([part for _, part in parts], vocab_size), reading)
        sessions.counts.rows += rows
        return AuxBatch(self._pass.expansion.segments + ([reading[1]] if reading else []), turn.own_rows)

    def finish(self, logits: Activations, segments: Sequence[Segment]) -> None:
        done, self._pass = self._pass, None
        if done is None:
            return
        peers = [peer for peer, part in done.parts for _ in part.nodes]
        for peer, family in zip(peers, done.expansion.finish(self._model.backend, logits), strict=True):
            job = self.sessions.draft_scheduler.jobs[peer]
            job.forecast.record(job.budget.acceptance, *family)
        for peer in {peer for peer, _ in done.parts}:
            self.sessions.draft_scheduler.jobs[peer].passes += 1
        if done.reading:
            done.reading[0].mark_read(len(done.reading[1].token_ids))
        seconds = time.monotonic() - done.started
        self.latency_model.observe_pass(segments, seconds)
        self.sessions.counts.busy_seconds += seconds

    def wait(self) -> bool:
        if not self.sessions.draft_scheduler.jobs and not any(
            is_reading(one.context.draft_tree) for _, one in self.sessions.requests()
        ):
            self._listener.wait(self.sessions.swept_at + SWEEP_SECONDS - time.monotonic())
        return True

    def wake(self) -> None:
        self._listener.wake()

    def close(self) -> None:
        self._listener.close()

    def _reserve(self, plan: Plan[bytes]) -> list[tuple[bytes, Part[DraftContext]]]:
        nodes_of: dict[tuple[bytes, int], list[int]] = {}
        for peer, leaves in plan.leaves.items():
            for leaf in leaves:
                nodes_of.setdefault((peer, leaf.draft_tree.request_id), []).append(leaf.node)
        parts = []
        for (peer, request_id), nodes in nodes_of.items():
            request = self.sessions.targets[peer].requests[request_id]
            if request.context.reserve(len(nodes)):
                parts.append((peer, Part(request.context, request.sampler, nodes)))
            else:
                self.sessions.decline(peer, request_id, "overloaded")
        return parts

    def _next_reader(self) -> DraftSession | None:
        """The prompt that is nearest to being read."""
        readers = [
            (peer, request) for peer, request in self.sessions.requests() if is_reading(request.context.draft_tree)
        ]
        if not readers:
            return None
        peer, request = min(readers, key=lambda pair: pair[1].context.draft_tree.num_uncomputed)
        if not request.context.reserve():
            self.sessions.decline(peer, request.context.draft_tree.request_id, "overloaded")
        return request if is_reading(request.context.draft_tree) else None  # the prefix cache may have had it
