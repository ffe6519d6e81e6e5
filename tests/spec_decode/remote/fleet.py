"""Drafting servers on loopback: in threads, in processes, and behind a proxy that tampers with their replies."""

import atexit
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from contextlib import closing, contextmanager

import httpx
import psutil
import pytest
import zmq

from paceline.build import build
from paceline.config import EngineOptions
from paceline.draft_service.sessions import ServiceOptions
from paceline.spec_decode.remote import wire
from paceline.spec_decode.remote.keys import read_keys
from paceline.spec_decode.remote.sockets import Listener
from tests.engine_on_thread import keep_engines_in_this_process
from tests.engines import complete, endless, outcome, random_prompt, runtime_with
from tests.server.servers import eventually, is_idle, read_metrics, serving
from tests.spec_decode.remote.patience import make_targets_patient

# Forked from a process that has imported everything, so that a server starts in a fraction of a second.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["paceline.cli.main", "paceline.server.run", __name__, "transformers.models.llama"])
_PORTS = range(21_000, 32_000)


def free_port():
    """Returns a port that stays free until a server takes it, however much later that is.

    The system never hands out ports in this range by itself. A UDP socket claims the port against other test processes.
    """
    for port in _PORTS:
        claim = socket.socket(type=socket.SOCK_DGRAM)
        try:
            claim.bind(("127.0.0.1", port))
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
        except OSError:
            claim.close()
        else:
            atexit.register(claim.close)
            return port
    raise OSError("no port is free")


def free_address():
    return f"tcp://127.0.0.1:{free_port()}"


def target_of(model, *addresses, **options):
    return closing(runtime_with(model, **{"draft": addresses, "draft_tokens": 4, "threads": 1} | options))


def drafting_runtime(model, address="tcp://127.0.0.1:0", key=None, fairness=10, max_requests=256, **options):
    service = ServiceOptions(Listener(address, read_keys(key)), fairness, max_requests)
    options = EngineOptions(**{"quiet": True, "threads": 1, "draft": "lookup"} | options)
    return build(str(model), options, service=service), service.listener


@contextmanager
def drafter_thread(model, **options):
    runtime, listener = drafting_runtime(model, **options)
    with serving(runtime) as running:
        running.address, running.sessions = listener.address, runtime.service.sessions
        yield running


def wait_until_empty(http):
    eventually(lambda: is_idle(http) and not read_metrics(http).get("draft_service_requests"))


def accepted_with_same_tokens(target, plain, variant=0, requests=2, tokens=40, **settings):
    """Runs a batch, holds it against plain decoding, and returns how many drafts were accepted."""
    prompts = [random_prompt(10 + 9 * index, variant + index) for index in range(requests)]
    params = endless(tokens, **settings)
    results = complete(target, prompts, [params] * requests)
    assert list(map(outcome, results)) == list(map(outcome, plain.generate(prompts, params)))
    assert target.engine.runner.allocator.pool.held == 0
    return sum(result.speculation.num_accepted_draft_tokens for result in results)


def wait_until_drafting(target, plain):
    eventually(lambda: accepted_with_same_tokens(target, plain) > 10)


def _serve(arguments, log):
    from paceline.cli.main import main

    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), sys.stderr.fileno())
    make_targets_patient(pytest.MonkeyPatch())
    keep_engines_in_this_process(pytest.MonkeyPatch())  # so that freezing the server freezes its drafting
    main(arguments)


class ServerProcess:
    def __init__(self, model, log, *flags):
        port = free_port()
        self.log = log
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False)
        self._arguments = ["serve", *map(str, [model, "--port", port, "--threads", 1, *flags])]
        self.process = None

    def start(self):
        self.process = _FORKS.Process(target=_serve, args=[self._arguments, self.log], daemon=True)
        self.process.start()
        eventually(self._is_healthy)
        return self

    def signal(self, number):
        os.kill(self.process.pid, number)

    def freeze(self):
        self.signal(signal.SIGSTOP)
        eventually(lambda: psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED)

    def kill(self):
        if self.process and self.process.is_alive():
            self.signal(signal.SIGKILL)
            self.process.join()

    def _is_healthy(self):
        assert self.process.is_alive(), self.log.read_text()
        try:
            return self.http.get("/health").is_success
        except httpx.TransportError:
            return False


class Proxy:
    """`tamper` takes a frame that holds drafts, and gives the frames to deliver, each with its delay."""

    def __init__(self, drafter_address):
        self.tamper = None
        self.tampered = 0
        self.withheld_rounds = set()  # for which a reply was not delivered at once
        self._upstream = drafter_address
        self._context = zmq.Context()
        self._context.linger = 0
        self._front = self._context.socket(zmq.ROUTER)
        self._front.router_mandatory = True
        self.address = f"tcp://127.0.0.1:{self._front.bind_to_random_port('tcp://127.0.0.1')}"
        self._backs, self._due = {}, []
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def close(self):
        self._closing.set()
        self._thread.join()
        self._context.destroy()

    def _run(self):
        while not self._closing.is_set():
            readable = zmq.select([self._front, *self._backs.values()], [], [], 0.002)[0]
            for identity, back in list(self._backs.items()):
                if back in readable:
                    self._due += [
                        (time.monotonic() + delay, identity, frame) for delay, frame in self._treat(back.recv())
                    ]
            if self._front in readable:
                identity, frame = self._front.recv_multipart()
                if identity not in self._backs:
                    self._backs[identity] = self._context.socket(zmq.DEALER)
                    self._backs[identity].connect(self._upstream)
                self._backs[identity].send(frame)
            now, due = time.monotonic(), self._due
            self._due = [entry for entry in due if entry[0] > now]
            for _, identity, frame in (entry for entry in due if entry[0] <= now):
                try:
                    self._front.send_multipart([identity, frame], zmq.NOBLOCK)
                except zmq.ZMQError:
                    if back := self._backs.pop(identity, None):
                        back.close()

    def _treat(self, frame):
        if (tamper := self.tamper) and isinstance(reply := wire.decode_for_target(frame), wire.ArrayReply):
            self.tampered += 1
            frames = tamper(frame)
            if all(delay for delay, _ in frames):
                self.withheld_rounds.add(reply.round)
            return frames
        return [(0, frame)]
