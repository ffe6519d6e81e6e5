"""The `Drafter` that a target uses when its draft models run in other servers."""

import hmac
import secrets
import time
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress

import numpy as np

from paceline.sampling.sampler import RequestSampler
from paceline.spec_decode.policy.budget import Budget
from paceline.spec_decode.protocol import DraftBatch, Drafter
from paceline.spec_decode.remote import wire
from paceline.spec_decode.remote.client.drafter_client import DrafterClient
from paceline.spec_decode.remote.client.modes import AUTO_FANOUT, REPAIR_SHARE, ModeController
from paceline.spec_decode.remote.client.pool import DrafterPool
from paceline.spec_decode.remote.sampling import sampler_to_wire
from paceline.spec_decode.tree import TreeBatch

_RowsByClient = Mapping[DrafterClient, Sequence[int]]  # The rows of a batch whose sessions each drafter holds.


@dataclass
class PredraftCounts:
    """How often a request had a pre-draft for the real outcome. The field names are Prometheus label values."""

    survived: int = 0
    rolled_back: int = 0


class RemoteDrafter(Drafter):
    """Runs the target's side of a SPECTRE round.

    `predraft` opens sessions for new requests, and asks for pre-drafts as the target's pass starts. In the next step
    `propose` takes the pre-drafts that survived and, in ordinary mode, asks for repairs and waits for them. With a
    fan-out of 0 there are no pre-drafts, so every request needs a repair.
    """

    def __init__(
        self, clients: DrafterPool, vocab_size: int, mode: str, fanout: int | None, context_ratio: float | None
    ) -> None:
        self.clients = clients
        self.modes = ModeController(mode)
        self.predrafts = PredraftCounts()
        self.wait_seconds = 0.0  # The total time that the target has spent waiting for replies.
        self.close = weakref.finalize(self, clients.close)
        self._vocab_size = vocab_size
        self._fanout = AUTO_FANOUT if fanout is None else fanout
        self._context_ratio = context_ratio
        # A salt may stand for an API key, and a plain digest would let the drafter's operator try guesses at that.
        self._salt_key = secrets.token_bytes(32)
        self._tokens: dict[int, list[int]] = {}
        # Pre-drafts are for the next step, whose budget is unknown. The last one that allowed drafts stands in for it.
        self._predraft_budget: Budget | None = None
        # The requests that had a draft in the last round, and those for which a repair was asked.
        self._drafted: list[int] = []
        self._repaired: list[int] = []
        self._num_verified_rows = 0
        self._new_tokens: Mapping[int, Sequence[int]] = {}  # What the last round has committed.

    def observe(self, new_tokens: Mapping[int, Sequence[int]]) -> None:
        self._new_tokens = new_tokens
        for request_id, token_ids in new_tokens.items():
            if request_id in self._tokens:
                self._tokens[request_id] += token_ids
            else:
                self._tokens[request_id] = list(token_ids)

    def truncate(self, request_id: int, num_tokens: int) -> None:
        """The protocol can only append tokens, so this closes the session. The next `predraft` opens a new one."""
        if num_tokens < len(self._tokens.get(request_id, ())):
            del self._tokens[request_id][num_tokens:]
            self._close_session(request_id)

    def propose(self, batch: DraftBatch, budget: Budget, deadline: float) -> TreeBatch:
        self._observe_last_round()
        self.modes.begin_round(len(batch), budget.step_seconds, is_adaptive=budget.tokens_per_second > 0)
        if not budget.allows_drafts or not self.modes.is_drafting:
            return TreeBatch.empty(len(batch))
        with self.clients.lock:
            self.clients.poll()
            drafts = self._collect_drafts(batch, budget, deadline)
            for client in self.clients:
                client.end_round()
        self._drafted = list(compress(batch.request_ids, drafts.sizes.tolist()))
        return drafts

    def predraft(self, batch: DraftBatch, verifying: TreeBatch, budget: Budget) -> None:
        self._num_verified_rows = int(verifying.sizes.sum())
        if budget.allows_drafts or self._predraft_budget is None:
            self._predraft_budget = budget
        with self.clients.lock:
            for client in self.clients:
                client.end_round()
            if not self.modes.is_drafting:
                return
            overlap_seconds = budget.plain_seconds / len(batch) if self._fanout else 0.0
            with_sessions = set().union(*[client.sessions for client in self.clients])
            for request_id, sampler in zip(batch.request_ids, batch.samplers, strict=True):
                if request_id not in with_sessions:
                    self._open_session(request_id, sampler, batch.salts[request_id], overlap_seconds)
            for client, rows in self._rows_by_client(batch).items():
                self._send_round(
                    client,
                    replace(batch, hints=verifying).take(rows),
                    budget=self._predraft_budget,
                    batch_share=len(rows) / len(batch),
                    time_share=len(rows) / len(batch),
                    seconds=budget.step_seconds(self._num_verified_rows),
                    is_predraft=True,
                )

    def release(self, request_id: int) -> None:
        self._tokens.pop(request_id, None)
        self._close_session(request_id)

    def _collect_drafts(self, batch: DraftBatch, budget: Budget, deadline: float) -> TreeBatch:
        """Returns the pre-drafts that survived and, if the round is ordinary, repairs for the other requests."""
        if self._fanout:
            self._await_predrafts(list(self._rows_by_client(batch, skip_prefilling=True)), deadline)
        ready = self._rows_by_client(batch, skip_prefilling=True)  # The replies may have changed this.
        drafts = TreeBatch.gather(len(batch), self._drafts_in_replies(batch, ready))
        if not ready:
            return drafts
        num_ready, num_survivors = sum(map(len, ready.values())), np.count_nonzero(drafts.sizes)
        if self._fanout:
            self.predrafts.survived += int(num_survivors)
            self.predrafts.rolled_back += num_ready - int(num_survivors)
        mode = self.modes.choose(rollback_ratio=1 - int(num_survivors) / num_ready)
        now = time.monotonic()
        if mode == "parallel" or now >= deadline:
            return drafts
        sizes = drafts.sizes.tolist()
        rolled_back = {
            client: [row for row in rows if not sizes[row]] for client, rows in ready.items() if client.is_up
        }
        to_repair = {client: rows for client, rows in rolled_back.items() if rows}
        if not to_repair:
            return drafts
        self._repaired = [batch.request_ids[row] for rows in to_repair.values() for row in rows]
        for client, rows in to_repair.items():
            self._send_round(
                client,
                batch.take(rows),
                budget=budget,
                batch_share=len(rows) / len(batch),
                time_share=len(rows) / len(self._repaired),  # The whole batch waits for these requests.
                seconds=REPAIR_SHARE * min(client.breaker.timeout, deadline - now),
                is_predraft=False,
            )
        self.modes.observe_repair(self._wait(list(to_repair), deadline))
        return TreeBatch.gather(len(batch), [(range(len(batch)), drafts), *self._drafts_in_replies(batch, to_repair)])

    def _await_predrafts(self, clients: Sequence[DrafterClient], deadline: float) -> None:
        """Waits for late pre-drafts if the mode controller wants to, and records how long the pre-drafts took."""
        for client in clients:
            if client.reply:
                client.breaker.record_reply()
        late = [client for client in clients if client.awaits_reply]
        if late and time.monotonic() < deadline and self.modes.awaits_late_predrafts():
            self._wait(late, deadline)
        if latencies := [client.first_reply_seconds for client in clients if client.reply]:
            self.modes.observe_predraft(max(latencies))

    def _wait(self, clients: Sequence[DrafterClient], deadline: float) -> float:
        """Waits for the clients' replies, and returns the seconds that it took."""
        started = time.monotonic()
        self.clients.wait_for_replies(clients, deadline)
        waited = time.monotonic() - started
        self.wait_seconds += waited
        return waited

    def _drafts_in_replies(
        self, batch: DraftBatch, rows_by_client: _RowsByClient
    ) -> list[tuple[Sequence[int], TreeBatch]]:
        parts: list[tuple[Sequence[int], TreeBatch]] = []
        for client, all_rows in rows_by_client.items():
            if client.reply:
                rows = [
                    row for row in all_rows if batch.request_ids[row] in client.sessions
                ]  # Some may have been declined.
                request_ids = [batch.request_ids[row] for row in rows]
                parts.append((rows, client.drafts(request_ids, self._unsent_tokens(client, request_ids))))
        return parts

    def _unsent_tokens(self, client: DrafterClient, request_ids: Sequence[int]) -> list[list[int]]:
        return [self._tokens[request_id][client.sessions[request_id] :] for request_id in request_ids]

    def _observe_last_round(self) -> None:
        """Measures L, and the same for repairs, from how much the texts have grown since."""
        drafted, repaired = (
            [len(self._new_tokens[request_id]) for request_id in request_ids if request_id in self._new_tokens]
            for request_ids in (self._drafted, self._repaired)
        )
        # A text that has grown by more than a round can give has had steps without the drafter.
        is_one_round = max(drafted + repaired, default=0) <= self._num_verified_rows + 1
        if drafted and is_one_round:
            self.modes.observe_gain(sum(drafted) / len(drafted), self._num_verified_rows / len(self._drafted))
        if repaired and is_one_round:
            self.modes.observe_repair_gain(sum(repaired) / len(repaired))
        self._drafted, self._repaired = [], []

    def _open_session(self, request_id: int, sampler: RequestSampler, salt: bytes, overlap_seconds: float) -> None:
        """Opens a session on the least loaded drafter. The request then stays with that drafter."""
        tokens = self._tokens[request_id]
        if len(tokens) <= wire.MAX_TEXT_TOKENS and (client := self.clients.least_loaded()):
            message = wire.OpenSession(
                request_id=request_id,
                prompt=tokens[: sampler.prompt_length],
                output=tokens[sampler.prompt_length :],
                sampling=sampler_to_wire(sampler, self._vocab_size),
                context_ratio=self._context_ratio,
                overlap_seconds=overlap_seconds,
                salt_digest=salt and hmac.digest(self._salt_key, salt, "sha256"),
            )
            client.open_session(message)

    def _close_session(self, request_id: int) -> None:
        # A request that comes back brings its whole text, which must not count as the gain of one round.
        self._drafted, self._repaired = (
            [id_ for id_ in ids if id_ != request_id] for ids in (self._drafted, self._repaired)
        )
        with self.clients.lock:
            for client in self.clients:
                client.close_session(request_id)

    def _rows_by_client(self, batch: DraftBatch, *, skip_prefilling: bool = False) -> _RowsByClient:
        """Groups the requests by the drafter that holds their session. Those without a session are left out."""
        grouped = {}
        for client in self.clients:
            held = (
                client.sessions.keys() - client.prefilling if skip_prefilling and client.prefilling else client.sessions
            )
            if rows := [row for row, request_id in enumerate(batch.request_ids) if request_id in held]:
                grouped[client] = rows
        return grouped

    def _send_round(
        self,
        client: DrafterClient,
        batch: DraftBatch,
        *,
        budget: Budget,
        batch_share: float,
        time_share: float,
        seconds: float,
        is_predraft: bool,
    ) -> None:
        """Sends a drafter the new tokens of its requests, and asks for drafts within `seconds`.

        The batch's hints are sent as the round's trees.
        """
        request_ids, trees = list(batch.request_ids), wire.within_limit(batch.hints)
        share = budget.share(batch_share, time_share)
        client.send_round(
            partial(
                wire.ArrayRequest,
                is_predraft=is_predraft,
                seconds=max(seconds - client.round_trip, 0.0),
                fanout=self._fanout,
                max_tokens_per_request=budget.max_tokens_per_request,
                tokens_per_second=share.tokens_per_second,
                row_costs=wire.pack_costs(share.row_costs),
                request_ids=request_ids,
                starts=[client.sessions[request_id] for request_id in request_ids],
                tokens=self._unsent_tokens(client, request_ids),
                max_depths=batch.max_depths.tolist(),
                weights=budget.weights_of(request_ids).tolist(),
                trees=wire.pack_trees(trees),
            )
        )
