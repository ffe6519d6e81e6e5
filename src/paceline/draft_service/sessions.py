"""The drafter's end of the protocol. It admits targets and sessions, turns round requests into jobs, and expires state.

A target is identified by the ZeroMQ identity of its connection, so one that reconnects is a new target.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from paceline.backends.growth import BRANCHES
from paceline.config import DRAFT_FAIRNESS, DRAFT_MAX_REQUESTS
from paceline.draft_service.scheduler import DraftJob, DraftScheduler
from paceline.draft_service.targets import MAX_INLINE_PREFILL, DraftSession, ServiceCounts, Target
from paceline.draft_service.vocabularies import Vocabularies
from paceline.engine.aux_workload import Demand
from paceline.runner.latency_model import LatencyModel
from paceline.runner.model_runner import ModelRunner
from paceline.spec_decode.drafters.draft_context import DraftContext
from paceline.spec_decode.drafters.translated_text import TranslatedText
from paceline.spec_decode.policy.compression import omitted_tokens
from paceline.spec_decode.policy.planner import DraftPlanner
from paceline.spec_decode.remote import wire
from paceline.spec_decode.remote.sampling import sampler_from_wire
from paceline.spec_decode.remote.sockets import Listener
from paceline.spec_decode.translation import Translation

MAX_TARGETS = 1024
SWEEP_SECONDS = 1.0  # How often idle sessions are expired, and each target is sent the drafter's status.
_IDLE_SECONDS = 60.0  # A session that no round has named for this long expires.
_REPEAT_SECONDS = 60.0  # A refused target keeps trying, so the same failed handshake is logged only this often.
_MAX_PREFILL_BACKLOG_SECONDS = 20.0  # With more prefill than this waiting, new sessions are declined.

logger = logging.getLogger("paceline")


@dataclass(frozen=True)
class ServiceOptions:
    """The settings of `--draft-listen`, `--draft-fairness` and `--draft-max-requests`."""

    listener: Listener
    fairness: int = DRAFT_FAIRNESS
    max_requests: int = DRAFT_MAX_REQUESTS


class SessionManager:
    """Handles the targets' messages between steps, in the engine's thread. It runs no forward pass itself."""

    def __init__(
        self,
        options: ServiceOptions,
        model: ModelRunner,
        name: str,
        vocabularies: Vocabularies,
        latency_model: LatencyModel,
    ) -> None:
        self.targets: dict[bytes, Target] = {}  # By identity.
        self.draft_scheduler: DraftScheduler[bytes] = DraftScheduler(latency_model)
        self.prefilling: dict[tuple[bytes, int], DraftContext] = {}  # By the target's identity and the request id.
        self.unstarted: set[bytes] = set()  # The targets whose latest round request has no job yet.
        self.counts = ServiceCounts()
        self.open_requests = 0  # How many sessions there are, over all targets.
        self.last_sweep_at = -math.inf
        self.last_round_at = -math.inf
        self._listener = options.listener
        self._max_requests = options.max_requests
        self._model = model
        self._name = name[-200:]
        self._vocabularies = vocabularies
        self._latency_model = latency_model
        self._level_model = replace(latency_model)
        self._local_demand = Demand()
        self._logged_at: dict[str, float] = {}  # For each kind of failed handshake.

    def poll(self, local_demand: Demand, now: float) -> None:
        """Handles the messages that have arrived. A target that breaks the protocol is told why, and is dropped.

        Afterwards every job and every context in prefill has its pages, and local requests can have theirs.
        """
        self._local_demand = local_demand
        for problem in self._listener.failed_handshakes():
            self._record_failed_handshake(problem, now)
        for identity, frame in self._listener.receive():
            try:
                self._handle(identity, wire.decode_for_drafter(frame), now)
            except wire.WireError as error:
                logger.warning("refused a target: %s", error)
                self.counts.refusals += 1
                self._drop_target(identity)
                self._listener.send(identity, wire.Refusal(str(error)[:1000]))
        if now >= self.last_sweep_at + SWEEP_SECONDS:
            self._sweep(now)
        self._free_pages_for_local_requests()
        self._start_jobs(now)

    def reply(self, identity: bytes, job: DraftJob | None, now: float) -> None:
        """Sends a target what its job has drafted so far."""
        self._listener.send(identity, self.targets[identity].reply(job, now))
        self.targets[identity].learn()

    def drop_all_targets(self) -> None:
        """Returns every session's pages. The jobs go first, since a fault may have left one half grown."""
        self.draft_scheduler.jobs.clear()
        for identity in list(self.targets):
            self._drop_target(identity)

    def _record_failed_handshake(self, problem: str, now: float) -> None:
        self.counts.refusals += 1
        if now >= self._logged_at.get(problem, -math.inf) + _REPEAT_SECONDS:
            self._logged_at[problem] = now
            logger.warning("refused a target: %s", problem)

    def _free_pages_for_local_requests(self) -> None:
        """Evicts the largest sessions until local requests have their pages. Drafts have priority only for time."""
        while self._num_free_pages < 0 and self.open_requests:
            _, identity, request_id = max(
                (len(session.context.kv.pages), identity, request_id)
                for identity, target in self.targets.items()
                for request_id, session in target.sessions.items()
            )
            self._decline(identity, request_id, "overloaded")

    @property
    def _num_free_pages(self) -> int:
        return self._model.allocator.pool.available - self._local_demand.pages

    def _start_jobs(self, now: float) -> None:
        """A round for pre-drafts whose requests are all in prefill waits for the first of them, while it has time."""
        for identity in list(self.unstarted):
            target = self.targets[identity]
            assert target.round is not None
            request = target.round.request
            prefilling = {request_id for owner, request_id in self.prefilling if owner == identity}
            if prefilling and request.is_predraft and request.fanout and now < target.round.started + request.seconds:
                held = target.sessions.keys() & request.request_ids
                if held and held <= prefilling:
                    continue
            self.unstarted.remove(identity)
            if job := target.start_job(target.round, prefilling, self._num_free_pages):
                self.draft_scheduler.jobs[identity] = job
            else:
                self.reply(identity, None, now)

    def _decline(self, identity: bytes, request_id: int, reason: Literal["overloaded", "unknown"]) -> None:
        """Closes a request's session if it has one, and tells the target."""
        self._close_session(identity, request_id)
        self.counts.ended[reason] += 1
        self._listener.send(identity, wire.Declined(request_id, reason))

    def _handle(self, identity: bytes, message: wire.ToDrafter, now: float) -> None:
        if isinstance(message, wire.Hello):
            self._greet(identity, message)
        elif isinstance(message, wire.TokenizerMessage):
            self._admit_target(identity, message.vocab_size, self._vocabularies.translation(message))
        elif identity not in self.targets:
            raise wire.WireError("a message came before the handshake")
        elif isinstance(message, wire.OpenSession):
            self._open_session(identity, message, now)
        elif isinstance(message, wire.CloseSession):
            self.counts.ended["closed"] += self._close_session(identity, message.request_id)
        else:
            self._start_round(identity, message, now)

    def _greet(self, identity: bytes, hello: wire.Hello) -> None:
        wire.check_version(hello.version, "target")
        if hello.fingerprint.digest == self._vocabularies.fingerprint.digest:
            self._admit_target(identity, hello.vocab_size)
        else:
            self._drop_target(identity)
            self._listener.send(identity, wire.AskTokenizer())

    def _admit_target(self, identity: bytes, vocab_size: int, translation: Translation | None = None) -> None:
        self._drop_target(identity)
        if len(self.targets) >= MAX_TARGETS:
            raise wire.WireError(f"the drafter already has {MAX_TARGETS:,} targets")
        branches = min(BRANCHES, vocab_size, self._model.vocab_size)
        stops_early = not self._model.backend.traits.is_asynchronous
        self.targets[identity] = Target(
            vocab_size=vocab_size,
            translation=translation,
            model=self._model,
            planner=DraftPlanner(self._latency_model, branches, stops_early=stops_early, level_model=self._level_model),
            counts=self.counts,
            max_sessions=self._max_requests,
        )
        self._listener.send(identity, wire.Welcome(self._name, self._load_excluding(identity), wire.VERSION))

    def _open_session(self, identity: bytes, message: wire.OpenSession, now: float) -> None:
        target = self.targets[identity]
        request_id = message.request_id
        wire.check_tokens(message.prompt, target.vocab_size)
        wire.check_tokens(message.output, target.vocab_size)
        sampler = sampler_from_wire(message.sampling, message.prompt, self._model.vocab_size)
        self._close_session(identity, request_id)
        num_uncomputed = sum(context.num_uncomputed for context in self.prefilling.values())
        backlog_seconds = num_uncomputed * self._latency_model.row_seconds
        if self.open_requests >= self._max_requests or backlog_seconds > _MAX_PREFILL_BACKLOG_SECONDS:
            self._decline(identity, request_id, "overloaded")
            return
        own_tokens = tokens = message.prompt + message.output
        prompt_length, text = len(message.prompt), None
        if target.translation:
            text = TranslatedText(target.translation, tokens, prompt_length)
            own_tokens, prompt_length = text.tokens, text.tail_start
            text.extend()
            sampler = text.sampler(sampler)
        else:
            sampler.commit(message.output)
        num_requests = len(target.sessions) + 1
        gap = omitted_tokens(
            prompt_length, message.context_ratio, self._latency_model, num_requests, message.overlap_seconds
        )
        # The prefix keeps the targets' prompts from this server's own clients, who would see them in `cached_tokens`.
        context = DraftContext(self._model, own_tokens, gap, b"target" + message.salt_digest)
        target.sessions[request_id] = DraftSession(target.free_seats.pop(), tokens, context, sampler, now, text)
        self.open_requests += 1
        self._reserve(identity, [request_id])
        if self._num_free_pages < 0 and request_id in target.sessions:
            self._decline(identity, request_id, "overloaded")

    def _start_round(self, identity: bytes, message: wire.ArrayRequest, now: float) -> None:
        target = self.targets[identity]
        round_, request_ids = target.checked_round(message, now), message.request_ids
        # A target does not wait for a request in prefill. If its passes are shorter than a pre-draft, each round
        # cancels the last before its reply, so the target would never hear that the prefill has ended.
        if target.has_unreported_ready_session:
            self.reply(identity, None, now)
        self.draft_scheduler.jobs.pop(identity, None)
        for request_id, start in zip(request_ids, message.starts, strict=True):
            if (session := target.sessions.get(request_id)) is None or len(session.tokens) != start:
                self._decline(identity, request_id, "unknown")  # The target will send the whole text again.
        target.commit(round_)
        self._reserve(identity, request_ids)
        self.unstarted.add(identity)
        self.last_round_at = now

    def _reserve(self, identity: bytes, request_ids: Sequence[int]) -> None:
        """Finds pages for the sessions' texts, and notes which need a prefill. A session that gets none is declined."""
        for request_id, session in zip(request_ids, map(self.targets[identity].sessions.get, request_ids), strict=True):
            if session is None:
                continue
            if not session.context.reserve():
                self._decline(identity, request_id, "overloaded")
            elif session.context.needs_prefill(MAX_INLINE_PREFILL):
                self.prefilling[identity, request_id] = session.context
            elif self.prefilling:
                self.prefilling.pop((identity, request_id), None)

    def _close_session(self, identity: bytes, request_id: int) -> bool:
        """Returns whether there was such a session."""
        target = self.targets[identity]
        if session := target.sessions.pop(request_id, None):
            self.open_requests -= 1
            self.prefilling.pop((identity, request_id), None)
            target.reported_prefilling.discard(request_id)
            session.context.close()
            target.acceptance.release(session.seat)
            target.free_seats.append(session.seat)
            job = self.draft_scheduler.jobs.get(identity)
            if job and (is_its_tree := job.trees.seats == session.seat).any():
                job.trees.growth.max_slots[is_its_tree] = 0
                if not job.trees.is_started:  # A first pass has a row for every tree, so the job is made again.
                    del self.draft_scheduler.jobs[identity]
                    self.unstarted.add(identity)
        return session is not None

    def _drop_target(self, identity: bytes) -> None:
        if target := self.targets.get(identity):
            for request_id in list(target.sessions):
                self.counts.ended["expired"] += self._close_session(identity, request_id)
            del self.targets[identity]
            self.draft_scheduler.jobs.pop(identity, None)
            self.unstarted.discard(identity)

    def _sweep(self, now: float) -> None:
        """Expires idle sessions, and sends each target the status. A failed send shows that a target has gone."""
        self.last_sweep_at = now
        for identity, target in list(self.targets.items()):
            for request_id, session in list(target.sessions.items()):
                if now - session.used_at > _IDLE_SECONDS:
                    self.counts.ended["expired"] += self._close_session(identity, request_id)
            if not self._listener.send(identity, wire.Status(self._load_excluding(identity))):
                self._drop_target(identity)

    def _load_excluding(self, identity: bytes) -> int:
        """Counts the requests of everyone but this target, which has a more recent count of those that it sent."""
        num_local = self._local_demand.decoding + self._local_demand.has_prompts
        return num_local + self.open_requests - len(self.targets[identity].sessions)
