"""The clients for all of a target's drafters."""

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from functools import partial

import zmq

from paceline.spec_decode.remote.client.drafter_client import DrafterClient, Handshake
from paceline.spec_decode.remote.keys import Keys
from paceline.spec_decode.remote.sockets import Connection

_POLL_RESOLUTION = 1e-3  # ZeroMQ waits for whole milliseconds.
_POLL_INTERVAL_SECONDS = 0.1
_HANDSHAKE_SECONDS = 1.0
_TOKENIZER_SECONDS = 10.0  # For a drafter to index the target's tokenizer.

logger = logging.getLogger("paceline")


class DrafterPool:
    """Holds a client for each drafter. Hold `lock` while using a client.

    A background thread polls the clients, so they stay connected while the engine is idle or in a long step.
    """

    def __init__(self, addresses: Sequence[str], keys: Keys | None, handshake: Handshake) -> None:
        self.lock = threading.RLock()
        self._context = zmq.Context()
        self._keys = keys
        self._handshake = handshake
        self._clients = [self._new_client(address) for address in addresses]
        self._closing = threading.Event()
        self.poll()
        self._thread = threading.Thread(target=self._poll_until_closed, name="paceline-drafters", daemon=True)
        self._thread.start()

    def __iter__(self) -> Iterator[DrafterClient]:
        return iter(self._clients)

    def update_addresses(self, addresses: Sequence[str]) -> None:
        """Adds the drafters that are new. The list may be incomplete, so an unlisted one stays until it is down."""
        with self.lock:
            kept = [client for client in self._clients if client.is_up or client.address in addresses]
            for client in set(self._clients) - set(kept):
                client.close()
            known = {client.address for client in kept}
            self._clients = kept + [self._new_client(address) for address in addresses if address not in known]

    def least_loaded(self) -> DrafterClient | None:
        """Returns the client that should get the next new session, or None if no drafter accepts one."""
        candidates = (client for client in self._clients if client.accepts_sessions)
        return min(candidates, key=lambda client: client.load, default=None)

    def poll(self) -> None:
        with self.lock:
            if not self._closing.is_set():
                for client in self._clients:
                    client.poll()

    def poll_until(self, clients: Sequence[DrafterClient], moment: float) -> None:
        """Handles these clients' messages as they come, and returns shortly before a moment."""
        while time.monotonic() < moment - _POLL_RESOLUTION and any(client.connection for client in clients):
            _wait_for_activity(clients, moment)
            self.poll()

    def wait_for_replies(self, clients: Sequence[DrafterClient], deadline: float) -> None:
        """Waits for all of these clients at once, and for each at most until the deadline or its breaker's timeout."""
        started = time.monotonic()
        deadlines = {
            client: min(deadline, started + client.breaker.timeout) for client in clients if client.awaits_reply
        }
        while deadlines:
            _wait_for_activity(list(deadlines), min(deadlines.values()))
            for client, client_deadline in list(deadlines.items()):
                client.poll()
                if (now := time.monotonic()) >= client_deadline or not client.awaits_reply:
                    client.record_wait(now - started)
                    del deadlines[client]

    def greet(self) -> None:
        """Waits briefly for the handshakes at start-up, so that the first request already gets drafts."""
        started = time.monotonic()
        with self.lock:
            while unanswered := self._unanswered_handshakes():
                is_indexing = any(client.has_sent_tokenizer for client in unanswered)
                if time.monotonic() >= (
                    deadline := started + (_TOKENIZER_SECONDS if is_indexing else _HANDSHAKE_SECONDS)
                ):
                    break
                _wait_for_activity(unanswered, deadline)
                self.poll()
            for client in self._unanswered_handshakes():
                logger.warning("the drafter at %s has not answered; it will be used once it does", client.address)

    def close(self) -> None:
        """Stops the background thread, which closes the sockets. A finalizer may call this in that very thread."""
        self._closing.set()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _unanswered_handshakes(self) -> list[DrafterClient]:
        return [client for client in self._clients if not client.is_up and client.problem is None]

    def _new_client(self, address: str) -> DrafterClient:
        return DrafterClient(address, partial(Connection, self._context, address, self._keys), self._handshake)

    def _poll_until_closed(self) -> None:
        while not self._closing.wait(_POLL_INTERVAL_SECONDS):
            self.poll()
        with self.lock:
            for client in self._clients:
                client.close()
            self._context.term()


def _wait_for_activity(clients: Sequence[DrafterClient], deadline: float) -> None:
    """Blocks until one of the clients has a message or a connection event, or until the deadline."""
    connections = [client.connection for client in clients if client.connection]
    sockets = [(socket, zmq.POLLIN) for connection in connections for socket in connection.pollable]
    zmq.zmq_poll(sockets, max(1, int(1000 * (deadline - time.monotonic()))))
