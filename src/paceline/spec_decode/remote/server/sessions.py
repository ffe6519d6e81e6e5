"""The drafter's end of the protocol: it admits targets and their requests, takes orders, and forgets."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from paceline.config import DRAFT_FAIRNESS, DRAFT_MAX_REQUESTS
from paceline.engine.aux_workload import Demand
from paceline.engine.model_runner import ModelRunner
from paceline.loader.fingerprint import Fingerprint
from paceline.spec_decode.drafters.draft_context import DraftContext
from paceline.spec_decode.policy.compression import compressed
from paceline.spec_decode.policy.latency_model import LatencyModel
from paceline.spec_decode.remote import wire
from paceline.spec_decode.remote.sampling import rebuild
from paceline.spec_decode.remote.server.scheduler import DraftScheduler, Job, is_reading
from paceline.spec_decode.remote.server.targets import DraftSession, ServiceCounts, Target
from paceline.spec_decode.remote.sockets import Listener

MAX_TARGETS = 1024
SWEEP_SECONDS = 1.0
_IDLE_SECONDS = 60.0
_MAX_READING_SECONDS = 20.0  # of prompts that wait to be read

logger = logging.getLogger("paceline")


@dataclass(frozen=True)
class ServiceOptions:
    listener: Listener
    fairness: int = DRAFT_FAIRNESS
    max_requests: int = DRAFT_MAX_REQUESTS


class SessionManager:
    def __init__(
        self,
        options: ServiceOptions,
        model: ModelRunner,
        name: str,
        fingerprint: Fingerprint,
        latency_model: LatencyModel,
    ) -> None:
        self.targets: dict[bytes, Target] = {}
        self.draft_scheduler: DraftScheduler[bytes] = DraftScheduler(latency_model)
        self.counts = ServiceCounts()
        self.open_requests = 0
        self.swept_at = self.ordered_at = -float("inf")
        self._listener = options.listener
        self._max_requests = options.max_requests
        self._model = model
        self._name = name[-200:]
        self._fingerprint = fingerprint
        self._latency_model = latency_model
        self._demand = Demand()

    def requests(self) -> Iterator[tuple[bytes, DraftSession]]:
        return ((peer, request) for peer, target in self.targets.items() for request in target.requests.values())

    def attend(self, demand: Demand, now: float) -> None:
        self._demand = demand
        for peer, frame in self._listener.receive():
            try:
                self._take(peer, wire.decode_for_drafter(frame), now)
            except wire.WireError as error:
                logger.warning("refused a target: %s", error)
                self.counts.refusals += 1
                self._forget(peer)
                self._listener.send(peer, wire.Refusal(str(error)[:1000]))
        if now >= self.swept_at + SWEEP_SECONDS:
            self._sweep(now)

    def reply(self, peer: bytes, job: Job, now: float) -> None:
        branches = job.branches()
        drafts = {
            draft_tree.request_id: wire.Draft(
                is_reading(draft_tree),
                {after: wire.encode_tree(tree) for after, tree in branches.get(draft_tree.request_id, {}).items()},
            )
            for draft_tree in job.trees
        }
        self._listener.send(peer, wire.Drafts(job.round, now - job.started, drafts))

    def leave_pages_for_own_users(self) -> None:
        """Drafts come first for time, but the server's own users come first for memory."""
        while self._model.allocator.pool.available < self._demand.pages and self.open_requests:
            peer, request = max(self.requests(), key=lambda pair: pair[1].context.pages)
            self.decline(peer, request.context.draft_tree.request_id, "overloaded")

    def decline(self, peer: bytes, request_id: int, reason: Literal["overloaded", "unknown"]) -> None:
        self._close(peer, request_id)
        self.counts.ended[reason] += 1
        self._listener.send(peer, wire.Declined(request_id, reason))

    def _take(self, peer: bytes, message: wire.ToDrafter, now: float) -> None:
        if isinstance(message, wire.Hello):
            self._greet(peer, message)
        elif peer not in self.targets:
            raise wire.WireError("a message came before the handshake")
        elif isinstance(message, wire.Open):
            self._open(peer, message, now)
        elif isinstance(message, wire.Close):
            self.counts.ended["closed"] += self._close(peer, message.request)
        else:
            target = self.targets[peer]
            target.check(message)
            for item in message.items:
                if item.request not in target.requests or target.requests[item.request].length != item.start:
                    self.decline(peer, item.request, "unknown")
            self.draft_scheduler.jobs[peer], self.ordered_at = target.take(message, now), now

    def _greet(self, peer: bytes, hello: wire.Hello) -> None:
        if difference := self._fingerprint.difference_from(hello.fingerprint):
            raise wire.WireError(f"the tokenizers differ ({difference[:200]}); choose a drafter of the same family")
        self._forget(peer)
        if len(self.targets) >= MAX_TARGETS:
            raise wire.WireError(f"the drafter already has {MAX_TARGETS:,} targets")
        self.targets[peer] = Target(hello.vocab_size, self.counts)
        self._listener.send(peer, wire.Welcome(self._name, self._load_beside(peer)))

    def _open(self, peer: bytes, message: wire.Open, now: float) -> None:
        target = self.targets[peer]
        wire.check_tokens(message.prompt, target.vocab_size)
        wire.check_tokens(message.answer, target.vocab_size)
        sampler = rebuild(message.sampling, message.prompt)
        self._close(peer, message.request)
        num_uncomputed = sum(request.context.draft_tree.num_uncomputed for _, request in self.requests())
        if (
            self.open_requests >= self._max_requests
            or num_uncomputed * self._latency_model.row_seconds > _MAX_READING_SECONDS
        ):
            self.decline(peer, message.request, "overloaded")
            return
        for token in message.answer:
            sampler.commit(token)
        prompt = compressed(message.prompt, message.context_ratio, self._latency_model, message.hidden_seconds)
        context = DraftContext(self._model, message.request, prompt + message.answer)
        target.requests[message.request] = DraftSession(
            context, sampler, len(message.prompt) + len(message.answer), now
        )
        self.open_requests += 1
        if not context.reserve() or self._model.allocator.pool.available < self._demand.pages:
            self.decline(peer, message.request, "overloaded")

    def _close(self, peer: bytes, request_id: int) -> bool:
        target = self.targets[peer]
        if request := target.requests.pop(request_id, None):
            self.open_requests -= 1
            request.context.release()
            target.acceptance.release(request_id)
            if job := self.draft_scheduler.jobs.get(peer):
                job.drop(request.context.draft_tree)
        return request is not None

    def _forget(self, peer: bytes) -> None:
        if target := self.targets.get(peer):
            self.counts.ended["expired"] += sum(self._close(peer, request_id) for request_id in list(target.requests))
            del self.targets[peer]
            self.draft_scheduler.jobs.pop(peer, None)

    def _sweep(self, now: float) -> None:
        self.swept_at = now
        for peer, target in list(self.targets.items()):
            for request_id in [key for key, one in target.requests.items() if now - one.used_at > _IDLE_SECONDS]:
                self.counts.ended["expired"] += self._close(peer, request_id)
            if not self._listener.send(peer, wire.Status(self._load_beside(peer))):
                self._forget(peer)

    def _load_beside(self, peer: bytes) -> int:
        own_users = self._demand.decoding + self._demand.has_prompts
        return own_users + self.open_requests - len(self.targets[peer].requests)
