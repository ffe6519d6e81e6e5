"""A target's dealings with one drafter: the handshake, what the drafter holds, and the order that is outstanding."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import zmq

from paceline.spec_decode.remote import wire
from paceline.spec_decode.remote.client.breaker import Breaker, State
from paceline.spec_decode.remote.sockets import Connection
from paceline.spec_decode.tree import TokenTree

_SILENT_SECONDS = 3.0  # a drafter sends its status every second, between steps
_FULL_SECONDS = 1.0
_RATE = 0.2

logger = logging.getLogger("paceline")


@dataclass
class Placement:
    sent: int  # tokens
    is_reading: bool = False


@dataclass
class LinkCounts:
    stale_replies: int = 0
    missed_deadlines: int = 0
    declined_requests: int = 0
    failures: int = 0


class DrafterClient:
    def __init__(self, address: str, connect: Callable[[], Connection], hello: wire.Hello) -> None:
        self.address = address
        self.breaker = Breaker()
        self.counts = LinkCounts()
        self.placed: dict[int, Placement] = {}
        self.connection: Connection | None = None
        self.reply: wire.Drafts | None = None  # to the outstanding order
        self.first_reply_seconds = 0.0
        self.round_trip = 0.0
        self.problem: str | None = None
        self._connect = connect
        self._hello = hello
        self._round = 0
        self._is_outstanding = False
        self._ordered_at = self._full_until = 0.0
        self._unanswered_since: float | None = None
        self._load_of_others = 0

    @property
    def is_up(self) -> bool:
        return self.breaker.state is not State.OPEN

    @property
    def has_room(self) -> bool:
        return self.is_up and len(self.placed) < wire.MAX_REQUESTS and time.monotonic() >= self._full_until

    @property
    def load(self) -> int:
        return self._load_of_others + len(self.placed)

    @property
    def owes_reply(self) -> bool:
        return self._is_outstanding and self.reply is None

    def pump(self) -> None:
        """Takes what has come, and connects again when the rest is over. Never waits."""
        now = time.monotonic()
        if self.connection is None:
            if now >= self.breaker.rest_until:
                try:
                    self.connection = self._connect()
                    self.connection.send(self._hello)
                except zmq.ZMQError as error:
                    self.fail(f"no socket could be opened ({error})")
            return
        try:
            for frame in self.connection.receive():
                self._unanswered_since = None
                self._take(wire.decode_for_target(frame))
        except wire.WireError as error:
            self.fail(str(error))
            return
        if trouble := self.connection.trouble():
            self.fail(trouble)
        elif self._unanswered_since is not None and now - self._unanswered_since > _SILENT_SECONDS:
            self.fail("it has gone silent")

    def open(self, message: wire.Open) -> None:
        if self.connection and self.connection.send(message):
            self.placed[message.request] = Placement(len(message.prompt) + len(message.answer))
        else:
            self._full_until = time.monotonic() + _FULL_SECONDS

    def release(self, request_id: int) -> None:
        if self.placed.pop(request_id, None) and self.connection:
            self.connection.send(wire.Close(request_id))

    def order(self, make: Callable[[int], wire.Order]) -> None:
        self._round += 1
        order = make(self._round)
        if not (self.connection and self.connection.send(order)):
            self.fail("it takes no more messages")
            return
        for item in order.items:
            self.placed[item.request].sent = item.start + len(item.tokens)
        self.reply, self._is_outstanding, self._ordered_at = None, True, time.monotonic()
        self._unanswered_since = self._unanswered_since or self._ordered_at

    def settle(self) -> None:
        """The round is over, so whatever still comes for it is stale."""
        self.reply, self._is_outstanding = None, False

    def end_wait(self, waited: float) -> None:
        if self.reply:
            self.breaker.answered(waited)
            in_transit = max(time.monotonic() - self._ordered_at - self.reply.seconds, 0.0)
            self.round_trip += _RATE * (in_transit - self.round_trip)
        elif self.is_up:
            self.counts.missed_deadlines += 1
            if self.breaker.missed(waited):
                self.fail("it keeps missing its deadlines")

    def draft(self, request_id: int, tokens: Sequence[int]) -> TokenTree | None:
        """The reply's draft for a text that has since become `tokens`."""
        if not (self.reply and request_id in self.placed and (draft := self.reply.drafts.get(request_id))):
            return None
        raw = draft.branches.get(tuple(tokens[self.placed[request_id].sent :]))
        try:
            return None if raw is None else wire.decode_tree(raw, self._hello.vocab_size)
        except wire.WireError as error:
            self.fail(str(error))
            return None

    def fail(self, problem: str) -> None:
        """Hangs up, which frees all that the drafter holds for this target."""
        if problem != self.problem:
            logger.warning("not using the drafter at %s: %s; trying again in the background", self.address, problem)
        self.problem = problem
        self.counts.failures += 1
        self.breaker.open(time.monotonic())
        self.close()

    def close(self) -> None:
        if self.connection:
            self.connection.close()
        self.connection, self._unanswered_since, self.breaker.state = None, None, State.OPEN
        self.placed.clear()
        self.settle()

    def _take(self, message: wire.ToTarget) -> None:
        match message:
            case wire.Refusal():
                raise wire.WireError(f"it refuses: {message.reason!r}")
            case wire.Welcome() if not self.is_up:
                logger.info("drafting with %r at %s", message.model, self.address)
                self._load_of_others, self.problem = message.load, None
                self.breaker.greeted()
            case wire.Status():
                self._load_of_others = message.load
            case wire.Declined() if self.placed.pop(message.request, None):
                self.counts.declined_requests += 1
                if message.reason == "overloaded":
                    self._full_until = time.monotonic() + _FULL_SECONDS
            case wire.Drafts():
                self._take_drafts(message)

    def _take_drafts(self, message: wire.Drafts) -> None:
        for request_id, draft in message.drafts.items():
            if placement := self.placed.get(request_id):
                placement.is_reading = draft.is_reading
        if not self._is_outstanding or message.round != self._round:
            self.counts.stale_replies += 1
            return
        if self.reply is None:
            self.first_reply_seconds = message.seconds + self.round_trip
        self.reply = message
