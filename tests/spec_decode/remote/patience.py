"""Takes the machine's speed out of the tests of remote drafting.

A real target goes on without a drafter that is late or still in prefill. Tiny models decode a whole answer in the time
that a busy machine may leave the drafter's thread waiting.
"""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import zmq

from paceline.draft_service import service, sessions
from paceline.spec_decode.remote.client import breaker, drafter, drafter_client, pool

_PATIENT_BREAKER = {"_MIN_TIMEOUT": 30.0, "MAX_LOST_SECONDS": 300.0}
_REAL_BREAKER = {name: getattr(breaker, name) for name in _PATIENT_BREAKER}


def make_targets_patient(patch):
    """They wait for every handshake and reply, and their pass lasts until the drafter has finished its prefills."""
    for name, seconds in _PATIENT_BREAKER.items():
        patch.setattr(breaker, name, seconds)
    patch.setattr(pool, "_HANDSHAKE_SECONDS", 60.0)
    patch.setattr(pool, "_TOKENIZER_SECONDS", 60.0)
    patch.setattr(drafter_client, "_MAX_SILENT_SECONDS", 60.0)
    shorten_intervals(patch)
    announce = drafter.RemoteDrafter.announce

    def announce_until_prefilled(remote, *arguments):
        with remote.clients.lock:
            announce(remote, *arguments)
            while clients := [client for client in remote.clients if client.prefilling and client.awaits_reply]:
                while any(client.awaits_reply for client in clients):
                    _wait_briefly(clients)
                    remote.clients.poll()
                if not any(client.reply.prefilling for client in clients if client.reply):
                    return
                announce(remote, *arguments)

    patch.setattr(drafter.RemoteDrafter, "announce", announce_until_prefilled)


def shorten_intervals(patch):
    """Both sides notice sooner that the other has come or gone."""
    for module in service, sessions:
        patch.setattr(module, "SWEEP_SECONDS", 0.1)
    patch.setattr(pool, "_POLL_INTERVAL_SECONDS", 0.02)
    patch.setattr(breaker, "_MAX_BACKOFF", 0.25)
    patch.setattr(drafter_client, "_OVERLOAD_PAUSE_SECONDS", 0.1)


def expect_no_drafter_at_start(patch):
    patch.setattr(pool, "_HANDSHAKE_SECONDS", 0.0)


@contextmanager
def real_timeouts(will_not_come):
    """Gives a patient target its real timeouts, on a clock that moves only for a reply that `will_not_come`.

    That function takes the number of the round. The target must have a fixed policy, which sets no deadline.
    """
    clock = SimpleNamespace(now=0.0)

    def wait_for_activity(clients, deadline):
        if all(will_not_come(client._round) for client in clients):
            clock.now = deadline + 1e-6
        else:
            _wait_briefly(clients)

    with pytest.MonkeyPatch.context() as patch:
        for name, seconds in _REAL_BREAKER.items():
            patch.setattr(breaker, name, seconds)
        for module in pool, drafter:
            patch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
        patch.setattr(pool, "_wait_for_activity", wait_for_activity)
        patch.setattr(pool.DrafterPool, "poll_until", lambda *arguments: None)  # On this clock a pass takes no time.
        yield


def _wait_briefly(clients):
    sockets = [socket for client in clients if client.connection for socket in client.connection.pollable]
    zmq.select(sockets, [], [], 0.005)
