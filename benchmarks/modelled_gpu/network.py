"""Connects a target to a drafter in one thread. The messages are really encoded and decoded."""

import math
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from unittest import mock

from benchmarks.modelled_gpu.clock import Host
from paceline.build import Runtime
from paceline.spec_decode.remote import wire
from paceline.spec_decode.remote.client import pool
from paceline.spec_decode.remote.client.drafter_client import DrafterClient, Handshake

_SEND_SECONDS = 20e-6
_TRANSIT_SECONDS = 100e-6
_BYTES_PER_SECOND = 1.25e9  # ten-gigabit Ethernet
_IDENTITY = b"target"


class _Queue:
    """The frames that travel one way, each with the time of its arrival."""

    def __init__(self, sender: Host, receiver: Host) -> None:
        self._frames: deque[tuple[float, bytes]] = deque()
        self._sender, self._receiver = sender, receiver

    @property
    def next_arrival(self) -> float:
        return self._frames[0][0] if self._frames else math.inf

    def send(self, message: wire.Message) -> bool:
        frame = wire.encode(message)
        self._sender.spend(_SEND_SECONDS)
        self._frames.append((self._sender.now() + _TRANSIT_SECONDS + len(frame) / _BYTES_PER_SECOND, frame))
        return True

    def receive(self) -> Iterator[bytes]:
        while self.next_arrival <= self._receiver.now():
            yield self._frames.popleft()[1]


class Listener:
    """The drafter's end."""

    def __init__(self, target: Host, drafter: Host) -> None:
        self.inbox, self.outbox = _Queue(target, drafter), _Queue(drafter, target)

    def send(self, identity: bytes, message: wire.Message) -> bool:
        return self.outbox.send(message)

    def receive(self) -> Iterator[tuple[bytes, bytes]]:
        return ((_IDENTITY, frame) for frame in self.inbox.receive())

    def failed_handshakes(self) -> Iterator[str]:
        return iter(())

    def close(self) -> None:
        pass


class Connection:
    """The target's end. Whenever the target looks for messages, the drafter first catches up with it."""

    def __init__(self, listener: Listener, target: Host, drafter: Host, drafter_runtime: Runtime) -> None:
        self._listener = listener
        self._target, self._drafter = target, drafter
        self._runtime = drafter_runtime

    def send(self, message: wire.Message) -> bool:
        return self._listener.inbox.send(message)

    def receive(self) -> Iterator[bytes]:
        with self._target:
            while self._step_drafter(before=self._target.now()):
                pass
        return self._listener.outbox.receive()

    def wait(self, deadline: float) -> None:
        outbox = self._listener.outbox
        with self._target:
            while self._step_drafter(before=min(deadline, outbox.next_arrival)):
                pass
            self._target.wait_until(min(deadline, outbox.next_arrival) + 1e-9)

    def problem(self) -> None:
        return None

    def close(self) -> None:
        pass

    def _step_drafter(self, before: float) -> bool:
        """Runs the drafter's next step if that begins before this time, up to which the target has sent all it will."""
        sessions = self._runtime.service.sessions
        start = self._drafter.now()
        if not (sessions.draft_scheduler.jobs or sessions.prefilling or sessions.unstarted):
            start = max(start, self._listener.inbox.next_arrival)
        if start >= before:
            return False
        self._drafter.wait_until(start + 1e-6)  # Even where Python is free, a step that only waits must take some time.
        with self._drafter.running():
            self._runtime.engine.step()
        return True


class Pool(pool.DrafterPool):
    """Has one drafter, and no thread."""

    def __init__(self, connection: Connection, handshake: Handshake) -> None:
        self.lock = threading.RLock()
        self._closing = threading.Event()
        self._clients = [DrafterClient("the modelled drafter", lambda: connection, handshake)]
        self.poll()

    def close(self) -> None:
        pass


@contextmanager
def modelled_waits() -> Iterator[None]:
    def wait(clients: Sequence[DrafterClient], deadline: float) -> None:
        clients[0].connection.wait(deadline)

    with mock.patch.object(pool, "_wait_for_activity", wait):
        yield
