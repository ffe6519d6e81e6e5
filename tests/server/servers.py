"""Runs servers on loopback, and inspects them."""

import asyncio
import json
import socket
import threading
import time
from contextlib import asynccontextmanager, contextmanager
from functools import partial

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from paceline.hosting.channel import AsyncChannel, Channel
from paceline.hosting.host import EngineHost
from paceline.hosting.messages import Ready
from paceline.server.generation_service import GenerationService
from paceline.server.listener import bind
from paceline.server.options import ServerOptions
from paceline.server.pool import Pool
from paceline.server.router import Router
from paceline.server.run import Server
from paceline.server.service import Front, ModelEntry
from paceline.server.slot import Loaded, Slot

NAME = "test-model"
HELLO = [{"role": "user", "content": "Hello"}]


def eventually(condition, seconds=120):
    """Waits until the condition holds. The time limit only ends a test that would otherwise hang."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.01)


def read_metrics(http):
    """Returns each sample by its name, with any further labels in brackets, as in request_success_total[abort]."""
    samples = [one for family in text_string_to_metric_families(http.get("/metrics").text) for one in family.samples]
    return {
        one.name.removeprefix("paceline:")
        + "".join(f"[{value}]" for label, value in one.labels.items() if label not in ("model_name", "le")): one.value
        for one in samples
    }


def is_idle(http):
    gauges = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc", "draft_kv_cache_usage_perc"
    families = text_string_to_metric_families(http.get("/metrics").text)
    samples = [one for family in families for one in family.samples if one.name.removeprefix("paceline:") in gauges]
    return len(samples) >= len(gauges) and not any(one.value for one in samples)


def events(response):
    """Returns the JSON of each event of a streamed response, which must end with [DONE]."""
    lines = response.text.split("\n\n")
    assert lines[-2:] == ["data: [DONE]", ""]
    return [json.loads(line.removeprefix("data: ")) for line in lines[:-2]]


class Running:
    """A running server, with HTTP clients for it."""

    def __init__(self, runtime, front, slots, server, port):
        self.runtime, self.front, self.slots, self.server, self.port = runtime, front, slots, server, port
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    @property
    def service(self):
        return self.slots[0].loaded.service

    @property
    def dispatcher(self):
        return self.service.dispatcher

    def complete(self, prompt="abc", **fields):
        return self.http.post("/v1/completions", json={"prompt": prompt, "temperature": 0} | fields)

    def chat(self, messages=HELLO, **fields):
        return self.http.post("/v1/chat/completions", json={"messages": messages, "temperature": 0} | fields)

    def send_raw(self, body, path="/v1/completions", length=None):
        """Sends a POST over a plain socket, and returns the socket without reading the response."""
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(60)
        connection.connect(("127.0.0.1", self.port))
        data = json.dumps(body).encode()
        connection.sendall(
            f"POST {path} HTTP/1.1\r\nHost: t\r\nContent-Length: {length or len(data)}\r\n\r\n".encode() + data
        )
        return connection

    def wait_until_idle(self):
        eventually(lambda: not self.dispatcher.num_open_requests and is_idle(self.http))


@asynccontextmanager
async def open_on_thread(runtime, front, metrics, make_room):
    """Hosts an engine that is already loaded, so that a test can reach into it. The channel is the real one."""
    own, theirs = socket.socketpair()
    host = threading.Thread(target=EngineHost(runtime, Channel(theirs)).run, daemon=True)
    host.start()
    channel = await AsyncChannel.open(own)
    service = GenerationService(channel, Ready(runtime.input_processor, runtime.description), front, metrics)
    try:
        yield Loaded(service)
    finally:
        service.engine.close()
        channel.close()
        await asyncio.to_thread(host.join)
        theirs.close()


def slot_on_thread(runtime, front, name=NAME, **settings):
    adapters = {name: adapter.source for name, adapter in runtime.input_processor.adapters.items()}
    entry = ModelEntry((name,), "/the/root", adapters)
    return Slot(entry, partial(open_on_thread, runtime, front), front, Pool(), **settings)


def serving(runtime, **settings):
    front = Front(ServerOptions(**settings))
    return serving_slots(front, [slot_on_thread(runtime, front, reloads=False)], runtime)


@contextmanager
def serving_slots(front, slots, runtime=None):
    """A slot that does not reload is loaded first."""
    server = Server(Router(slots, front), slots)

    async def serve():
        await asyncio.gather(*(slot.load() for slot in slots if not slot.reloads))
        await server.serve([listener])
        await asyncio.gather(*(slot.close("the test has ended") for slot in slots))

    with bind("127.0.0.1", 0, front.options.client_timeout) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**14)
        listener.listen()
        running = Running(runtime, front, slots, server, listener.getsockname()[1])
        thread = threading.Thread(target=asyncio.run, args=[serve()], daemon=True)
        thread.start()
        try:
            eventually(lambda: server.started)
            with running.http, running.openai:
                yield running
        finally:
            server.should_exit = True
            thread.join(60)


class Turnstile:
    """Holds an engine between steps, so that a test decides what stage a request is in."""

    def __init__(self, engine):
        self._permits, self._step = threading.Semaphore(0), engine.step
        self.steps = 0
        self.is_holding = False
        self._is_open = False
        engine.step = self._wait_and_step

    def _wait_and_step(self):
        self.is_holding = True
        assert self._is_open or self._permits.acquire(timeout=60)
        self.is_holding = False
        outputs = self._step()
        self.steps += 1
        return outputs

    def allow(self, steps):
        goal = self.steps + steps
        self._permits.release(steps)
        eventually(lambda: self.steps >= goal)

    def open(self):
        self._is_open = True
        self._permits.release()
