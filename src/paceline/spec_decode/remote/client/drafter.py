"""The `Drafter` that a target uses when its draft models run in other servers."""

import hmac
import secrets
import time
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from paceline.backends.rounds.tree import Source, TreeBatch
from paceline.backends.segments import ints
from paceline.spec_decode.policy.budget import Budget
from paceline.spec_decode.protocol import DraftBatch, Drafter, DraftRequest, Verifying
from paceline.spec_decode.remote import wire
from paceline.spec_decode.remote.client.drafter_client import DrafterClient
from paceline.spec_decode.remote.client.modes import AUTO_FANOUT, CATCH_UP_LEADS, REPAIR_SHARE, Mode, ModeController
from paceline.spec_decode.remote.client.pool import DrafterPool
from paceline.spec_decode.remote.sampling import sampler_to_wire

_LEAD_SMOOTHING = 0.15

_RowsByClient = Mapping[DrafterClient, Sequence[int]]  # The rows of a batch whose sessions each drafter holds.


@dataclass
class PredraftCounts:
    """How often a request had a pre-draft for the real outcome. The field names are Prometheus label values."""

    survived: int = 0
    rolled_back: int = 0


class RemoteDrafter(Drafter):
    """Runs the target's side of a SPECTRE round.

    `announce` opens sessions for new requests, and asks for pre-drafts as the target's pass starts. In the next step
    `draft` takes the pre-drafts that survived and, in ordinary mode, asks for repairs and waits for them. With a
    fan-out of 0 there are no pre-drafts, so every request needs a repair.

    The seat table takes the subtree under the real outcome. So if a round is expected to be parallel, a GPU is given
    the pre-drafts just before its pass ends, and the host stays one round behind.
    """

    is_remote = True

    def __init__(
        self,
        clients: DrafterPool,
        vocab_size: int,
        mode: str,
        fanout: int | None,
        context_ratio: float | None,
        *,
        is_asynchronous: bool,
    ) -> None:
        self.clients = clients
        self.modes = ModeController(mode)
        self.predrafts = PredraftCounts()
        self.wait_seconds = 0.0  # The total time that the target has spent waiting for replies.
        self.accepted_tokens: Counter[tuple[str, str]] = Counter()  # by the drafter's model and address
        self._new_names: dict[int, str] = {}  # of the drafters' models, by the request whose session has been opened
        self._is_own_source = np.isin(range(max(Source) + 1), self.sources)
        self.close = weakref.finalize(self, clients.close)
        self._vocab_size = vocab_size
        self._fanout = AUTO_FANOUT if fanout is None else fanout
        self._context_ratio = context_ratio
        self._is_asynchronous = is_asynchronous
        # A salt may stand for an API key, and a plain digest would let the drafter's operator try guesses at that.
        self._salt_key = secrets.token_bytes(32)
        # Pre-drafts are for the next step, whose budget is unknown. The last one that allowed drafts stands in for it.
        self._predraft_budget: Budget | None = None
        # The requests that had a draft in the last round, and those that had a repair, each with its length then.
        self._drafted: dict[int, int] = {}
        self._repaired: dict[int, int] = {}
        self._repairing: list[int] = []  # in this step
        self._num_verified_rows = 0
        self._uncounted: list[int] = []  # the requests whose pre-drafts the device has, and which may have survived
        self._taken_back: dict[int, tuple[int, list[int]]] = {}  # tokens that a drafter has, and where they began
        self._due_at = 0.0  # when the pre-drafts must be taken, if the device is not to wait for its next pass
        self._taken_at: float | None = None
        self._lead_seconds = 0.0  # that the host takes from then until that pass is queued

    def needs_host(self, requests: Sequence[DraftRequest]) -> bool:
        may_wait = bool(self._predraft_budget and self._predraft_budget.wait_seconds)  # If not, nothing is repaired.
        is_in_use = may_wait and self.modes.is_drafting and any(client.sessions for client in self.clients)
        return is_in_use and not (self._fanout and self.modes.expects_parallel(CATCH_UP_LEADS * self._lead_seconds))

    def draft(self, batch: DraftBatch, budget: Budget, deadline: float) -> None:
        self.modes.begin_round(len(batch.seats), budget.step_seconds, is_adaptive=budget.tokens_per_second > 0)
        if not budget.allows_drafts or not self.modes.is_drafting:
            return
        with self.clients.lock:
            self.clients.poll()
            if batch.is_caught_up:
                self._close_drifted_sessions(batch)
            if self._fanout and (ready := self._rows_by_client(batch, only_ready=True)):
                self._await_predrafts(list(ready), budget, is_behind=not batch.is_caught_up)
            if ready := self._rows_by_client(batch, only_ready=True):  # A reply may have changed which are.
                self._add_replies(batch, ready)
                if batch.is_caught_up:
                    self._repair(batch, ready, budget, deadline)
                else:
                    self._uncounted = [batch.requests[row].request_id for rows in ready.values() for row in rows]
            for client in self.clients:
                client.end_round()

    def announce(self, verifying: Verifying, budget: Budget) -> None:
        if budget.allows_drafts or self._predraft_budget is None:
            self._predraft_budget = budget
        if self._taken_at is not None and self._is_asynchronous:
            # One stall of the host must not cost the drafter its time for many rounds.
            lead_seconds = min(verifying.queued_at - self._taken_at, verifying.seconds / 2)
            self._lead_seconds += _LEAD_SMOOTHING * (lead_seconds - self._lead_seconds)
        self._due_at = verifying.started_at + verifying.seconds - self._lead_seconds
        with self.clients.lock:
            for client in self.clients:
                client.end_round()
            if self.modes.is_drafting:
                self._ask_for_predrafts(verifying, self._predraft_budget, budget.plain_seconds)
        self._observe_rounds(verifying)

    def credit(self, request_ids: NDArray[np.integer], sources: NDArray[np.integer]) -> None:
        counts = dict(zip(request_ids.tolist(), self._is_own_source[sources].sum(1).tolist(), strict=True))
        with self.clients.lock:
            for client in self.clients:
                if count := sum([counts.get(request_id, 0) for request_id in client.sessions]):
                    self.accepted_tokens[client.model, client.address] += count

    def take_new_names(self, request_ids: NDArray[np.integer]) -> Mapping[int, str]:
        names = self._new_names
        return {row: names.pop(one) for row, one in enumerate(request_ids.tolist() if names else ()) if one in names}

    def take_back(self, request: DraftRequest, tokens: list[int]) -> None:
        """The protocol can only append tokens. So the session stays only if the same tokens come back."""
        start = len(request.tokens)
        for client in self.clients:
            if (num_sent := client.sessions.get(request.request_id, 0) - start) > 0:
                self._taken_back.setdefault(request.request_id, (start, tokens[:num_sent]))
        self._drafted.pop(request.request_id, None)
        self._repaired.pop(request.request_id, None)

    def release(self, request: DraftRequest) -> None:
        self._taken_back.pop(request.request_id, None)
        self._new_names.pop(request.request_id, None)
        with self.clients.lock:
            for client in self.clients:
                client.close_session(request.request_id)

    def _ask_for_predrafts(self, verifying: Verifying, budget: Budget, plain_seconds: float) -> None:
        batch, count = verifying.batch, len(verifying.trees)
        self._close_drifted_sessions(batch)
        with_sessions = set().union(*[client.sessions for client in self.clients])
        for request in batch.requests:
            if request.request_id not in with_sessions:
                self._open_session(request, overlap_seconds=plain_seconds / count if self._fanout else 0.0)
        for client, rows in self._rows_by_client(batch).items():
            trees = verifying.trees if len(rows) == count else verifying.trees.take(rows)
            share = budget.share(len(rows) / count, len(rows) / count)
            seconds = min(self._due_at - time.monotonic(), verifying.seconds)
            self._send_round(client, batch.take(rows), trees, share, seconds, is_predraft=True)

    def _add_replies(self, batch: DraftBatch, rows_by_client: _RowsByClient) -> None:
        """Each text may have grown since the drafter was sent it, and then gets the subtree under its new tokens."""
        self._taken_at = time.monotonic()
        for client, all_rows in rows_by_client.items():
            rows = [row for row in all_rows if batch.requests[row].request_id in client.sessions]  # if not declined
            request_ids = [batch.requests[row].request_id for row in rows]
            lengths = ints([client.sessions[request_id] for request_id in request_ids])
            if client.reply and rows and (trees := client.drafts(request_ids)).width:
                batch.table.add_trees(batch.seats[rows], trees, lengths)

    def _repair(self, batch: DraftBatch, ready: _RowsByClient, budget: Budget, deadline: float) -> None:
        """Chooses the round's mode. If that is ordinary, it gets repairs for the requests that have rolled back."""
        candidates = batch.table.candidates(batch.seats)
        has_survived = np.any(candidates.sources * candidates.is_node >= Source.MODEL.value, axis=1).tolist()
        mode = self._choose_mode(sum(map(len, ready.values())), sum(has_survived), may_wait=True)
        rolled_back = {client: [row for row in rows if not has_survived[row]] for client, rows in ready.items()}
        to_repair = {client: rows for client, rows in rolled_back.items() if rows and client.is_up}
        if mode == "parallel" or not to_repair or (started := time.monotonic()) >= deadline:
            return
        self._repairing = [batch.requests[row].request_id for rows in to_repair.values() for row in rows]
        for client, rows in to_repair.items():
            # The whole batch waits for these requests, so they bear all the cost of the time.
            share = budget.share(len(rows) / len(batch.seats), len(rows) / len(self._repairing))
            seconds = REPAIR_SHARE * min(client.breaker.timeout, deadline - started)
            self._send_round(client, batch.take(rows), candidates.take(rows), share, seconds, is_predraft=False)
        self._wait(list(to_repair), deadline)
        self._add_replies(batch, to_repair)
        self.modes.observe_repair(time.monotonic() - started)

    def _choose_mode(self, num_ready: int, num_survivors: int, *, may_wait: bool) -> Mode:
        if self._fanout:
            self.predrafts.survived += num_survivors
            self.predrafts.rolled_back += num_ready - num_survivors
        return self.modes.choose(1 - num_survivors / num_ready, may_wait=may_wait)

    def _await_predrafts(self, clients: Sequence[DrafterClient], budget: Budget, *, is_behind: bool) -> None:
        """Later replies have larger trees, so a host that is behind takes the last that the device can have in time."""
        if is_behind:
            self.clients.poll_until(clients, self._due_at)
        for client in clients:
            if client.reply:
                client.breaker.record_reply()
        late = [client for client in clients if client.awaits_reply]
        if late and budget.wait_seconds and self.modes.awaits_late_predrafts(is_behind=is_behind):
            self._wait(late, time.monotonic() + budget.wait_seconds)
        if latencies := [client.first_reply_seconds for client in clients if client.reply]:
            self.modes.observe_predraft(max(latencies))

    def _wait(self, clients: Sequence[DrafterClient], deadline: float) -> None:
        started = time.monotonic()
        self.clients.wait_for_replies(clients, deadline)
        self.wait_seconds += time.monotonic() - started

    def _observe_rounds(self, verifying: Verifying) -> None:
        """Measures L, and the same for repairs, from how much the texts have grown. Then notes the new round."""
        requests = verifying.batch.requests
        lengths = {request.request_id: len(request.tokens) for request in requests}
        drafted, repaired = (
            [lengths[request_id] - before for request_id, before in noted.items() if request_id in lengths]
            for noted in (self._drafted, self._repaired)
        )
        # A text that has grown by more than a round can give has had steps without the drafter.
        is_one_round = max(drafted + repaired, default=0) <= self._num_verified_rows + 1
        if drafted and is_one_round:
            self.modes.observe_gain(sum(drafted) / len(drafted), self._num_verified_rows / len(self._drafted))
        if repaired and is_one_round:
            self.modes.observe_repair_gain(sum(repaired) / len(repaired))

        self._drafted = dict(compress(lengths.items(), verifying.has_model_draft.tolist()))
        self._repaired = {request_id: lengths[request_id] for request_id in self._repairing if request_id in lengths}
        self._num_verified_rows = int(verifying.trees.sizes.sum())
        if ready := lengths.keys() & self._uncounted:
            self._choose_mode(len(ready), len(ready & self._drafted.keys()), may_wait=False)
        self._repairing, self._uncounted, self._taken_at = [], [], None

    def _close_drifted_sessions(self, batch: DraftBatch) -> None:
        for request in batch.requests if self._taken_back else ():
            start, sent = self._taken_back.pop(request.request_id, (0, []))
            if request.tokens[start : start + len(sent)] != sent:
                self.release(request)

    def _open_session(self, request: DraftRequest, overlap_seconds: float) -> None:
        """Opens a session on the least loaded drafter. The request then stays with that drafter."""
        if len(request.tokens) <= wire.MAX_TEXT_TOKENS and (client := self.clients.least_loaded()):
            message = wire.OpenSession(
                request_id=request.request_id,
                prompt=request.tokens[: request.prompt_length],
                output=request.tokens[request.prompt_length :],
                sampling=sampler_to_wire(request.sampler, self._vocab_size),
                context_ratio=self._context_ratio,
                overlap_seconds=overlap_seconds,
                salt_digest=request.salt and hmac.digest(self._salt_key, request.salt, "sha256"),
            )
            client.open_session(message)
            self._new_names[request.request_id] = client.model

    def _rows_by_client(self, batch: DraftBatch, *, only_ready: bool = False) -> _RowsByClient:
        """Groups the requests by the drafter that holds their session. Those without a session are left out.

        A session is not ready while it is in prefill, or has tokens that the request has lost.
        """
        grouped = {}
        for client in self.clients:
            held = client.sessions.keys() - (client.prefilling | self._taken_back.keys() if only_ready else ())
            if rows := [row for row, request in enumerate(batch.requests) if request.request_id in held]:
                grouped[client] = rows
        return grouped

    def _send_round(
        self,
        client: DrafterClient,
        batch: DraftBatch,
        trees: TreeBatch,
        budget: Budget,
        seconds: float,
        *,
        is_predraft: bool,
    ) -> None:
        """Sends a drafter the new tokens of its requests, and asks for drafts within `seconds`.

        `trees` are those that the target verifies, or for a repair the hints.
        """
        request_ids = [request.request_id for request in batch.requests]
        starts = [client.sessions[request_id] for request_id in request_ids]
        client.send_round(
            partial(
                wire.ArrayRequest,
                is_predraft=is_predraft,
                seconds=max(seconds - client.round_trip, 0.0),
                fanout=self._fanout,
                max_tokens_per_request=budget.max_tokens_per_request,
                tokens_per_second=budget.tokens_per_second,
                row_costs=wire.pack_costs(budget.row_costs),
                request_ids=request_ids,
                starts=starts,
                tokens=[request.tokens[start:] for request, start in zip(batch.requests, starts, strict=True)],
                max_depths=batch.max_depths.tolist(),
                weights=budget.weights[batch.seats].tolist(),
                trees=wire.pack_trees(wire.within_limit(trees)),
            )
        )
