"""The `Drafter` that a target uses when its draft models run in other servers."""

import time
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from paceline.spec_decode.policy.budget import Budget
from paceline.spec_decode.protocol import Drafter, DraftRequest
from paceline.spec_decode.remote import wire
from paceline.spec_decode.remote.client.drafter_client import DrafterClient
from paceline.spec_decode.remote.client.modes import AUTO_FANOUT, REPAIR_SHARE, ModeController
from paceline.spec_decode.remote.client.pool import DrafterPool
from paceline.spec_decode.remote.sampling import sampler_to_wire
from paceline.spec_decode.tree import TokenTree

_RequestsByClient = Mapping[DrafterClient, Sequence[DraftRequest]]


@dataclass
class PredraftCounts:
    """How often a request had a pre-draft for the real outcome. The field names are Prometheus label values."""

    survived: int = 0
    rolled_back: int = 0


class RemoteDrafter(Drafter):
    """Runs the target's side of a SPECTRE round.

    `predraft` opens sessions for new requests, and asks for pre-drafts just before the target's pass. In the next step
    `collect` takes the pre-drafts that survived and, in ordinary mode, asks for repairs and waits for them. With a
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
        self._tokens: dict[int, list[int]] = {}
        self._pending: tuple[Sequence[DraftRequest], Budget] | None = None
        # Pre-drafts are for the next step, whose budget is unknown. The last one that allowed drafts stands in for it.
        self._predraft_budget: Budget | None = None
        self._lengths_when_drafted: dict[int, int] = {}  # For each request that had a draft in the last round.
        self._num_verified_rows = 0  # How many tokens of those drafts were verified.

    def observe(self, request_id: int, token_ids: Sequence[int]) -> None:
        self._tokens.setdefault(request_id, []).extend(token_ids)

    def truncate(self, request_id: int, num_tokens: int) -> None:
        """The protocol can only append tokens, so this closes the session. The next `predraft` opens a new one."""
        if num_tokens < len(self._tokens.get(request_id, ())):
            del self._tokens[request_id][num_tokens:]
            self._close_session(request_id)

    def submit(self, requests: Sequence[DraftRequest], budget: Budget) -> None:
        self._pending = requests, budget

    def collect(self, deadline: float) -> dict[int, TokenTree]:
        if self._pending is None:
            return {}
        requests, budget = self._pending
        self._pending = None
        self._observe_last_round()
        self.modes.begin_round(len(requests), budget.step_seconds, is_adaptive=budget.tokens_per_second > 0)
        if not budget.allows_drafts or not self.modes.is_drafting:
            return {}
        with self.clients.lock:
            self.clients.poll()
            drafts = self._collect_drafts(requests, budget, deadline)
            for client in self.clients:
                client.end_round()
        self._lengths_when_drafted = {request_id: len(self._tokens[request_id]) for request_id in drafts}
        return drafts

    def predraft(self, requests: Sequence[DraftRequest], verifying: Mapping[int, TokenTree], budget: Budget) -> None:
        self._num_verified_rows = sum(len(verifying.get(request_id, ())) for request_id in self._lengths_when_drafted)
        if budget.allows_drafts or self._predraft_budget is None:
            self._predraft_budget = budget
        verify_seconds = budget.step_seconds(sum(map(len, verifying.values())))
        with self.clients.lock:
            for client in self.clients:
                client.end_round()
            if not self.modes.is_drafting:
                return
            for request in requests:
                overlap_seconds = float(budget.plain_seconds) / len(requests) if self._fanout else 0.0
                self._ensure_session(request, overlap_seconds)
            for client, client_requests in self._group_by_client(requests).items():
                self._send_round(
                    client,
                    client_requests,
                    trees=[verifying.get(request.request_id, TokenTree()) for request in client_requests],
                    budget=self._predraft_budget,
                    batch_share=len(client_requests) / len(requests),
                    seconds=verify_seconds,
                    is_predraft=True,
                )

    def release(self, request_id: int) -> None:
        self._tokens.pop(request_id, None)
        self._close_session(request_id)

    def _collect_drafts(
        self, requests: Sequence[DraftRequest], budget: Budget, deadline: float
    ) -> dict[int, TokenTree]:
        """Returns the pre-drafts that survived and, if the round is ordinary, the repairs."""
        if self._fanout:
            self._await_predrafts(list(self._group_by_client(requests, skip_prefilling=True)), deadline)
        ready = self._group_by_client(requests, skip_prefilling=True)  # The replies may have changed this.
        if not ready:
            return {}
        drafts = self._drafts_in_replies(ready)
        num_ready = sum(map(len, ready.values()))
        if self._fanout:
            self.predrafts.survived += len(drafts)
            self.predrafts.rolled_back += num_ready - len(drafts)
        mode = self.modes.choose(rollback_ratio=1 - len(drafts) / num_ready)
        now = time.monotonic()
        if mode == "parallel" or now >= deadline:
            return drafts
        # A drafter that has to repair one request gets all of its requests, since it may as well extend the others.
        to_repair = {
            client: client_requests
            for client, client_requests in ready.items()
            if client.is_up and any(request.request_id not in drafts for request in client_requests)
        }
        for client, client_requests in to_repair.items():
            self._send_round(
                client,
                client_requests,
                trees=[request.hint for request in client_requests],
                budget=budget,
                batch_share=len(client_requests) / len(requests),
                seconds=REPAIR_SHARE * min(client.breaker.timeout, deadline - now),
                is_predraft=False,
            )
        if to_repair:
            self.modes.observe_repair(self._wait(list(to_repair), deadline))
        return drafts | self._drafts_in_replies(to_repair)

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

    def _drafts_in_replies(self, requests_by_client: _RequestsByClient) -> dict[int, TokenTree]:
        return {
            request.request_id: tree
            for client, requests in requests_by_client.items()
            for request in requests
            if (tree := client.draft_for(request.request_id, self._tokens[request.request_id]))
        }

    def _observe_last_round(self) -> None:
        """Measures L from how much the texts that had a draft have grown since."""
        if lengths := self._lengths_when_drafted:
            self._lengths_when_drafted = {}
            num_gained = sum(len(self._tokens[request_id]) - length for request_id, length in lengths.items())
            self.modes.observe_gain(num_gained / len(lengths), self._num_verified_rows / len(lengths))

    def _ensure_session(self, request: DraftRequest, overlap_seconds: float) -> None:
        """Opens a session on the least loaded drafter, unless the request has one. It then stays with that drafter."""
        tokens = self._tokens[request.request_id]
        if self.clients.client_of(request.request_id) or len(tokens) > wire.MAX_TEXT_TOKENS:
            return
        if client := self.clients.least_loaded():
            prompt_length = request.sampler.prompt_length
            message = wire.OpenSession(
                request_id=request.request_id,
                prompt=tokens[:prompt_length],
                output=tokens[prompt_length:],
                sampling=sampler_to_wire(request.sampler, self._vocab_size),
                context_ratio=self._context_ratio,
                overlap_seconds=overlap_seconds,
            )
            client.open_session(message)

    def _close_session(self, request_id: int) -> None:
        self._lengths_when_drafted.pop(request_id, None)
        with self.clients.lock:
            for client in self.clients:
                client.close_session(request_id)

    def _group_by_client(self, requests: Sequence[DraftRequest], *, skip_prefilling: bool = False) -> _RequestsByClient:
        """Groups the requests by the drafter that holds their session. Those without a session are left out."""
        grouped: dict[DrafterClient, list[DraftRequest]] = {}
        for request in requests:
            client = self.clients.client_of(request.request_id)
            if client and not (skip_prefilling and client.sessions[request.request_id].is_prefilling):
                grouped.setdefault(client, []).append(request)
        return grouped

    def _send_round(
        self,
        client: DrafterClient,
        requests: Sequence[DraftRequest],
        *,
        trees: Sequence[TokenTree],
        budget: Budget,
        batch_share: float,
        seconds: float,
        is_predraft: bool,
    ) -> None:
        """Sends a drafter the new tokens of its requests, and asks for drafts within `seconds`."""
        items = []
        for request, tree in zip(requests, trees, strict=True):
            start = client.sessions[request.request_id].num_tokens_sent
            item = wire.RoundItem(
                request_id=request.request_id,
                start=start,
                tokens=self._tokens[request.request_id][start:],
                max_depth=request.max_depth,
                weight=budget.weights.get(request.request_id, 1.0),
                nodes=tree.nodes[: wire.MAX_NODES],
            )
            items.append(item)
        # This drafter sees only its share of the batch. The costs assume that the others draft as much per request.
        rows = np.arange(len(budget.row_costs))
        client_rows = rows[: 1 + int(batch_share * rows[-1])]
        row_costs = batch_share * np.interp(client_rows / batch_share, rows, budget.row_costs)
        client.send_round(
            partial(
                wire.RoundRequest,
                is_predraft=is_predraft,
                seconds=max(seconds - client.round_trip, 0.0),
                fanout=self._fanout,
                max_tokens_per_request=budget.max_tokens_per_request,
                tokens_per_second=float(batch_share * budget.tokens_per_second),
                row_costs=row_costs.clip(0).tolist(),
                items=items,
            )
        )
