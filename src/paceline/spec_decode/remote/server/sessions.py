"""The drafter's end of the protocol. It admits targets and sessions, turns round requests into jobs, and expires state.

A target is identified by the ZeroMQ identity of its connection, so one that reconnects is a new target.
"""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from paceline.config import DRAFT_FAIRNESS, DRAFT_MAX_REQUESTS
from paceline.engine.aux_workload import Demand
from paceline.engine.model_runner import ModelRunner
from paceline.loader.fingerprint import Fingerprint
from paceline.spec_decode.drafters.draft_context import DraftContext
from paceline.spec_decode.policy.compression import compress_prompt
from paceline.spec_decode.policy.latency_model import LatencyModel
from paceline.spec_decode.remote import wire
from paceline.spec_decode.remote.sampling import sampler_from_wire
from paceline.spec_decode.remote.server.scheduler import DraftJob, DraftScheduler, is_prefilling
from paceline.spec_decode.remote.server.targets import DraftSession, ServiceCounts, Target
from paceline.spec_decode.remote.sockets import Listener

MAX_TARGETS = 1024
SWEEP_SECONDS = 1.0  # How often idle sessions are expired, and each target is sent the drafter's status.
_IDLE_SECONDS = 60.0  # A session that no round has named for this long expires.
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
        fingerprint: Fingerprint,
        latency_model: LatencyModel,
    ) -> None:
        self.targets: dict[bytes, Target] = {}  # By identity.
        self.draft_scheduler: DraftScheduler[bytes] = DraftScheduler(latency_model)
        self.counts = ServiceCounts()
        self.open_requests = 0  # How many sessions there are, over all targets.
        self.last_sweep_at = -math.inf
        self.last_round_at = -math.inf
        self._listener = options.listener
        self._max_requests = options.max_requests
        self._model = model
        self._name = name[-200:]
        self._fingerprint = fingerprint
        self._latency_model = latency_model
        self._local_demand = Demand()

    def all_sessions(self) -> Iterator[tuple[bytes, DraftSession]]:
        """Yields every session with its target's identity."""
        for identity, target in self.targets.items():
            for session in target.sessions.values():
                yield identity, session

    def poll(self, local_demand: Demand, now: float) -> None:
        """Handles the messages that have arrived. A target that breaks the protocol is told why, and is dropped."""
        self._local_demand = local_demand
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

    def reply(self, identity: bytes, job: DraftJob, now: float) -> None:
        """Sends a target what its job has drafted so far."""
        drafts = job.drafts()
        encoded = {}
        for draft_tree in job.trees:
            trees = drafts.get(draft_tree.request_id, {})
            by_outcome = {outcome: wire.encode_tree(tree) for outcome, tree in trees.items()}
            encoded[draft_tree.request_id] = wire.RequestDrafts(is_prefilling(draft_tree), by_outcome)
        self._listener.send(identity, wire.RoundReply(job.round, now - job.started, encoded))

    def free_pages_for_local_requests(self) -> None:
        """Evicts the largest sessions until local requests have their pages. Drafts have priority only for time."""
        while self._model.allocator.pool.available < self._local_demand.pages and self.open_requests:
            identity, session = max(self.all_sessions(), key=lambda pair: pair[1].context.num_pages)
            self.decline(identity, session.context.draft_tree.request_id, "overloaded")

    def decline(self, identity: bytes, request_id: int, reason: Literal["overloaded", "unknown"]) -> None:
        """Closes a request's session if it has one, and tells the target."""
        self._close_session(identity, request_id)
        self.counts.ended[reason] += 1
        self._listener.send(identity, wire.Declined(request_id, reason))

    def _handle(self, identity: bytes, message: wire.ToDrafter, now: float) -> None:
        if isinstance(message, wire.Hello):
            self._admit_target(identity, message)
        elif identity not in self.targets:
            raise wire.WireError("a message came before the handshake")
        elif isinstance(message, wire.OpenSession):
            self._open_session(identity, message, now)
        elif isinstance(message, wire.CloseSession):
            self.counts.ended["closed"] += self._close_session(identity, message.request_id)
        else:
            self._start_round(identity, message, now)

    def _admit_target(self, identity: bytes, hello: wire.Hello) -> None:
        if difference := self._fingerprint.difference_from(hello.fingerprint):
            raise wire.WireError(f"the tokenizers differ ({difference[:200]}); choose a drafter of the same family")
        self._drop_target(identity)
        if len(self.targets) >= MAX_TARGETS:
            raise wire.WireError(f"the drafter already has {MAX_TARGETS:,} targets")
        self.targets[identity] = Target(hello.vocab_size, self.counts)
        self._listener.send(identity, wire.Welcome(self._name, self._load_excluding(identity)))

    def _open_session(self, identity: bytes, message: wire.OpenSession, now: float) -> None:
        target = self.targets[identity]
        request_id = message.request_id
        wire.check_tokens(message.prompt, target.vocab_size)
        wire.check_tokens(message.output, target.vocab_size)
        sampler = sampler_from_wire(message.sampling, message.prompt, self._model.vocab_size)
        self._close_session(identity, request_id)
        num_uncomputed = sum(session.context.draft_tree.num_uncomputed for _, session in self.all_sessions())
        backlog_seconds = num_uncomputed * self._latency_model.row_seconds
        if self.open_requests >= self._max_requests or backlog_seconds > _MAX_PREFILL_BACKLOG_SECONDS:
            self.decline(identity, request_id, "overloaded")
            return
        sampler.commit(message.output)
        prompt = compress_prompt(message.prompt, message.context_ratio, self._latency_model, message.overlap_seconds)
        context = DraftContext(self._model, request_id, prompt + message.output)
        num_tokens = len(message.prompt) + len(message.output)
        target.sessions[request_id] = DraftSession(context, sampler, num_tokens, used_at=now)
        self.open_requests += 1
        if not context.reserve() or self._model.allocator.pool.available < self._local_demand.pages:
            self.decline(identity, request_id, "overloaded")

    def _start_round(self, identity: bytes, request: wire.RoundRequest, now: float) -> None:
        target = self.targets[identity]
        target.validate(request)
        for item in request.items:
            session = target.sessions.get(item.request_id)
            if session is None or session.num_tokens != item.start:  # The target will send the whole text again.
                self.decline(identity, item.request_id, "unknown")
        self.draft_scheduler.jobs[identity] = target.start_job(request, now)
        self.last_round_at = now

    def _close_session(self, identity: bytes, request_id: int) -> bool:
        """Returns whether there was such a session."""
        target = self.targets[identity]
        if session := target.sessions.pop(request_id, None):
            self.open_requests -= 1
            session.context.release()
            target.acceptance.release(request_id)
            if job := self.draft_scheduler.jobs.get(identity):
                job.remove(session.context.draft_tree)
        return session is not None

    def _drop_target(self, identity: bytes) -> None:
        if target := self.targets.get(identity):
            for request_id in list(target.sessions):
                self.counts.ended["expired"] += self._close_session(identity, request_id)
            del self.targets[identity]
            self.draft_scheduler.jobs.pop(identity, None)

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
