"""The target's side: a drafter whose model runs in other processes."""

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
from paceline.spec_decode.remote.sampling import describe
from paceline.spec_decode.tree import TokenTree


@dataclass
class PredraftCounts:
    survived: int = 0
    rolled_back: int = 0


class RemoteDrafter(Drafter):
    def __init__(
        self, links: DrafterPool, vocab_size: int, mode: str, fanout: int | None, context_ratio: float | None
    ) -> None:
        self.clients = links
        self.modes = ModeController(mode)
        self.predrafts = PredraftCounts()
        self.wait_seconds = 0.0
        self.close = weakref.finalize(self, links.close)
        self._vocab_size = vocab_size
        self._fanout = AUTO_FANOUT if fanout is None else fanout
        self._context_ratio = context_ratio
        self._texts: dict[int, list[int]] = {}
        self._pending: tuple[Sequence[DraftRequest], Budget] | None = None
        self._prices: Budget | None = None  # of the last step that could verify a draft
        self._offered: dict[int, int] = {}  # for each request that had a valid draft, the length of its text then
        self._verified_rows = 0

    def observe(self, request_id: int, token_ids: Sequence[int]) -> None:
        self._texts.setdefault(request_id, []).extend(token_ids)

    def submit(self, orders: Sequence[DraftRequest], budget: Budget) -> None:
        self._pending = orders, budget

    def collect(self, deadline: float) -> dict[int, TokenTree]:
        pending, self._pending = self._pending, None
        if pending is None:
            return {}
        orders, budget = pending
        self._learn_from_last_round()
        self.modes.begin_round(len(orders), budget.step_seconds, is_adaptive=budget.tokens_per_second > 0)
        if len(budget.row_prices) == 1 or not self.modes.is_drafting:
            return {}
        with self.clients.lock:
            self.clients.pump()
            drafts = self._gather(orders, budget, deadline)
            for link in self.clients:
                link.settle()
        self._offered = {request_id: len(self._texts[request_id]) for request_id in drafts}
        return drafts

    def predraft(self, orders: Sequence[DraftRequest], verifying: Mapping[int, TokenTree], budget: Budget) -> None:
        self._verified_rows = sum(len(verifying.get(request_id, ())) for request_id in self._offered)
        if len(budget.row_prices) > 1 or self._prices is None:
            self._prices = budget
        seconds = budget.step_seconds(sum(map(len, verifying.values())))
        with self.clients.lock:
            for link in self.clients:
                link.settle()
            if not self.modes.is_drafting:
                return
            for order in orders:
                self._place(order, hidden_seconds=float(budget.plain_seconds) / len(orders) if self._fanout else 0.0)
            for link, own in self._by_link(orders).items():
                trees = [verifying.get(order.request_id, TokenTree()) for order in own]
                self._order(link, own, trees, self._prices, len(own) / len(orders), seconds, is_ahead=True)

    def release(self, request_id: int) -> None:
        self._texts.pop(request_id, None)
        self._offered.pop(request_id, None)
        with self.clients.lock:
            for link in self.clients:
                link.release(request_id)

    def _gather(self, orders: Sequence[DraftRequest], budget: Budget, deadline: float) -> dict[int, TokenTree]:
        if self._fanout:
            self._take_predrafts(list(self._by_link(orders, ready=True)), deadline)
        ready = self._by_link(orders, ready=True)
        if not ready:
            return {}
        drafts, count = self._drafts(ready), sum(map(len, ready.values()))
        if self._fanout:
            self.predrafts.survived += len(drafts)
            self.predrafts.rolled_back += count - len(drafts)
        if self.modes.choose(1 - len(drafts) / count) == "parallel" or (started := time.monotonic()) >= deadline:
            return drafts
        # Requests whose pre-drafts survived go along, since the drafter may as well extend them.
        needy = {
            link: own for link, own in ready.items() if link.is_up and any(one.request_id not in drafts for one in own)
        }
        for link, own in needy.items():
            seconds = REPAIR_SHARE * min(link.breaker.patience, deadline - started)
            self._order(link, own, [one.hint for one in own], budget, len(own) / len(orders), seconds, is_ahead=False)
        if needy:
            self.modes.observe_repair(self._wait(list(needy), deadline))
        return drafts | self._drafts(needy)

    def _take_predrafts(self, links: Sequence[DrafterClient], deadline: float) -> None:
        for link in links:
            if link.reply:
                link.breaker.answered()
        late = [link for link in links if link.owes_reply]
        if late and time.monotonic() < deadline and self.modes.awaits_late_predrafts():
            self._wait(late, deadline)
        if times := [link.first_reply_seconds for link in links if link.reply]:
            self.modes.observe_ahead(max(times))

    def _wait(self, links: Sequence[DrafterClient], deadline: float) -> float:
        started = time.monotonic()
        self.clients.wait_for_replies(links, deadline)
        self.wait_seconds += (waited := time.monotonic() - started)
        return waited

    def _drafts(self, orders_by_link: Mapping[DrafterClient, Sequence[DraftRequest]]) -> dict[int, TokenTree]:
        return {
            order.request_id: tree
            for link, own in orders_by_link.items()
            for order in own
            if (tree := link.draft(order.request_id, self._texts[order.request_id]))
        }

    def _learn_from_last_round(self) -> None:
        offered, self._offered = self._offered, {}
        if offered:
            gained = sum(len(self._texts[request_id]) - length for request_id, length in offered.items())
            self.modes.observe_gain(gained / len(offered), self._verified_rows / len(offered))

    def _place(self, order: DraftRequest, hidden_seconds: float) -> None:
        """A request stays with its drafter. A new one, or one whose drafter was lost, goes to the least loaded."""
        tokens, split = self._texts[order.request_id], order.sampler.prompt_length
        if self.clients.holder_of(order.request_id) or len(tokens) > wire.MAX_TEXT_TOKENS:
            return
        if link := self.clients.least_loaded():
            sampling = describe(order.sampler, self._vocab_size)
            link.open(
                wire.Open(
                    order.request_id, tokens[:split], tokens[split:], sampling, self._context_ratio, hidden_seconds
                )
            )

    def _by_link(
        self, orders: Sequence[DraftRequest], *, ready: bool = False
    ) -> dict[DrafterClient, list[DraftRequest]]:
        grouped: dict[DrafterClient, list[DraftRequest]] = {}
        for order in orders:
            link = self.clients.holder_of(order.request_id)
            if link and not (ready and link.placed[order.request_id].is_reading):
                grouped.setdefault(link, []).append(order)
        return grouped

    def _order(
        self,
        link: DrafterClient,
        orders: Sequence[DraftRequest],
        trees: Sequence[TokenTree],
        budget: Budget,
        share: float,
        seconds: float,
        *,
        is_ahead: bool,
    ) -> None:
        items = []
        for order, tree in zip(orders, trees, strict=True):
            request_id, sent = order.request_id, link.placed[order.request_id].sent
            weight, nodes = budget.weights.get(request_id, 1.0), tree.nodes[: wire.MAX_NODES]
            items.append(wire.Item(request_id, sent, self._texts[request_id][sent:], order.max_depth, weight, nodes))
        # This drafter sees only its share of the batch, and the others are taken to draft as much.
        rows = np.arange(len(budget.row_prices))
        prices = share * np.interp(rows[: 1 + int(share * rows[-1])] / share, rows, budget.row_prices)
        link.order(
            partial(
                wire.Order,
                is_ahead=is_ahead,
                seconds=max(seconds - link.round_trip, 0.0),
                fanout=self._fanout,
                max_tokens_each=budget.max_tokens_each,
                tokens_per_second=float(share * budget.tokens_per_second),
                row_prices=prices.clip(0).tolist(),
                items=items,
            )
        )
