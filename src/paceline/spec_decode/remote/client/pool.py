"""All of a target's drafters. A thread keeps them connected while the engine is idle, or deep in a step."""

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from functools import partial

import zmq

from paceline.spec_decode.remote.client.drafter_client import DrafterClient
from paceline.spec_decode.remote.keys import Keys
from paceline.spec_decode.remote.sockets import Connection
from paceline.spec_decode.remote.wire import Hello

_KEEPER_SECONDS = 0.1
_HANDSHAKE_SECONDS = 1.0

logger = logging.getLogger("paceline")


class DrafterPool:
    """Hold `lock` to use a link."""

    def __init__(self, addresses: Sequence[str], keys: Keys | None, hello: Hello) -> None:
        self.lock = threading.RLock()
        self._context = zmq.Context()
        self._keys, self._hello = keys, hello
        self._links = [self._new_link(address) for address in addresses]
        self._closing = threading.Event()
        self.pump()
        self._keeper = threading.Thread(target=self._keep, name="paceline-drafters", daemon=True)
        self._keeper.start()

    def __iter__(self) -> Iterator[DrafterClient]:
        return iter(self._links)

    def update_addresses(self, addresses: Sequence[str]) -> None:
        """Takes up those that are new. Others are dropped once they are down, since the list may be incomplete."""
        with self.lock:
            kept = [link for link in self._links if link.is_up or link.address in addresses]
            for link in set(self._links) - set(kept):
                link.close()
            known = {link.address for link in kept}
            self._links = kept + [self._new_link(address) for address in addresses if address not in known]

    def holder_of(self, request_id: int) -> DrafterClient | None:
        return next((link for link in self._links if request_id in link.placed), None)

    def least_loaded(self) -> DrafterClient | None:
        return min((link for link in self._links if link.has_room), key=lambda link: link.load, default=None)

    def pump(self) -> None:
        with self.lock:
            if not self._closing.is_set():
                for link in self._links:
                    link.pump()

    def wait_for_replies(self, links: Sequence[DrafterClient], deadline: float) -> None:
        """Waits for all at once, and for none past its own patience."""
        started = time.monotonic()
        ends = {link: min(deadline, started + link.breaker.patience) for link in links if link.owes_reply}
        while ends:
            _poll(list(ends), min(ends.values()))
            for link, end in list(ends.items()):
                link.pump()
                if (now := time.monotonic()) >= end or not link.owes_reply:
                    link.end_wait(now - started)
                    del ends[link]

    def greet(self) -> None:
        """Gives the drafters a moment, so that the first request has them."""
        deadline = time.monotonic() + _HANDSHAKE_SECONDS
        with self.lock:
            while time.monotonic() < deadline and (
                undecided := [link for link in self._links if not link.is_up and link.problem is None]
            ):
                _poll(undecided, deadline)
                self.pump()
            for link in self._links:
                if not link.is_up and link.problem is None:
                    logger.warning("the drafter at %s has not answered; it will be used once it does", link.address)

    def close(self) -> None:
        self._closing.set()
        if threading.current_thread() is not self._keeper:
            self._keeper.join()

    def _new_link(self, address: str) -> DrafterClient:
        return DrafterClient(address, partial(Connection, self._context, address, self._keys), self._hello)

    def _keep(self) -> None:
        while not self._closing.wait(_KEEPER_SECONDS):
            self.pump()
        with self.lock:
            for link in self._links:
                link.close()
            self._context.term()


def _poll(links: Sequence[DrafterClient], deadline: float) -> None:
    sockets = [(one, zmq.POLLIN) for link in links if link.connection for one in link.connection.pollable]
    zmq.zmq_poll(sockets, max(1, int(1000 * (deadline - time.monotonic()))))
