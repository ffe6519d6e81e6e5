"""Runs a prepared request, and sends its response whole or as server-sent events."""

import asyncio
import json
import time
from collections.abc import Awaitable, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Protocol

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from paceline.engine.outputs import RequestOutput
from paceline.engine.request_spec import RequestSpec
from paceline.server.dispatch import Dispatcher, OutputCollector
from paceline.server.errors import ApiError
from paceline.server.request_log import log_fields
from paceline.server.watchdog import Watchdog

Json = dict[str, Any]
Outputs = Mapping[int, RequestOutput]  # by the index of the choice

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
# Outputs with more logprobs than this are serialized on a worker thread, to keep the event loop responsive.
_MAX_INLINE_ENTRIES = 512
# Proxies and Node's fetch cut a silent stream after a minute or so. Some load generators cannot read a comment,
# so one is sent no sooner than it must be.
KEEP_ALIVE_SECONDS = 30.0
# The JSON is ASCII, because some clients also split events at Unicode's line separators.
_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False)


class ResponseWriter(Protocol):
    """Writes the outputs of one HTTP request as its API has them."""

    response_id: str
    keep_alive: bytes = b": keep-alive\n\n"

    def whole(self, outputs: Outputs) -> Json:
        """Takes all that each choice has generated."""

    def events(self, outputs: Outputs, is_finished: bool) -> bytes:
        """Takes what the choices have gained since the last call. The last call ends the stream."""

    def failure(self, error: ApiError) -> bytes:
        """Returns the events that end a stream which has failed."""


@dataclass(frozen=True, kw_only=True)
class PreparedRequest:
    """A validated HTTP request: the engine requests that serve it, and how its endpoint formats their outputs."""

    specs: list[RequestSpec]  # The `n` choices of the first prompt come first, then those of the next.
    writer: ResponseWriter
    is_streamed: bool


class AsgiResponse(Response):
    """A response that an ASGI application writes."""

    def __init__(self, app: ASGIApp) -> None:
        super().__init__()
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)


class GenerationResponse(Response):
    """A response that submits its requests to the engine when it is sent, and aborts them if the client disconnects."""

    def __init__(self, prepared: PreparedRequest, dispatcher: Dispatcher, arrival_time: float) -> None:
        super().__init__()
        self._prepared = prepared
        self._dispatcher = dispatcher
        self._arrival_time = arrival_time

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        specs, fields = self._prepared.specs, log_fields(scope)
        fields["id"] = self._prepared.writer.response_id
        fields["prompt_tokens"] = sum(len(spec.prompt) for spec in specs[:: specs[0].params.n])
        with self._dispatcher.open(specs, self._arrival_time, is_streamed=self._prepared.is_streamed) as collector:
            try:
                if self._prepared.is_streamed:
                    await cancel_on_disconnect(self._stream(collector, scope, send), receive)
                else:
                    await cancel_on_disconnect(self._send_whole(collector, scope, receive, send), receive)
            finally:
                fields["output_tokens"] = collector.num_output_tokens
                fields["outcome"] = "aborted" if collector.num_unfinished else "finished"

    async def _send_whole(self, collector: OutputCollector, scope: Scope, receive: Receive, send: Send) -> None:
        outputs, _ = await collector.take()

        def write() -> bytes:
            return encode_json(self._prepared.writer.whole(outputs))

        content = await asyncio.to_thread(write) if _is_large(outputs) else write()
        await Response(content, media_type="application/json")(scope, receive, send)

    async def _stream(self, collector: OutputCollector, scope: Scope, send: Send) -> None:
        writer, is_finished = self._prepared.writer, False
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        with closing(Watchdog(KEEP_ALIVE_SECONDS, collector.wake)) as silence:
            silence.since = last_sent = time.monotonic()
            while not is_finished:
                try:
                    outputs, is_finished = await collector.take()
                    if _is_large(outputs):
                        events = await asyncio.to_thread(writer.events, outputs, is_finished)
                    else:
                        events = writer.events(outputs, is_finished) if outputs else b""
                except ApiError as error:
                    error.log(scope)
                    events, is_finished = writer.failure(error), True
                if not (events or is_finished):  # Tokens that a parser holds back are silence too.
                    if time.monotonic() - last_sent < KEEP_ALIVE_SECONDS:
                        continue
                    events = writer.keep_alive
                await send({"type": "http.response.body", "body": events, "more_body": not is_finished})
                silence.since = last_sent = time.monotonic()


async def cancel_on_disconnect(send_response: Awaitable[None], receive: Receive) -> None:
    """Awaits `send_response`, and cancels it if the client disconnects.

    The request's body must already have been read, so that the only message left to receive is a disconnect.
    """
    response_task = asyncio.ensure_future(send_response)
    disconnect_task = asyncio.ensure_future(receive())
    try:
        await asyncio.wait([response_task, disconnect_task], return_when=asyncio.FIRST_COMPLETED)
        if response_task.done():
            response_task.result()
    finally:
        response_task.cancel()
        disconnect_task.cancel()


def event(value: Json) -> bytes:
    """An object that has a type is sent as an event of that name."""
    name = b"event: %s\n" % value["type"].encode() if "type" in value else b""
    return name + b"data: " + encode_json(value) + b"\n\n"


def _is_large(outputs: Outputs) -> bool:
    num_entries = 0
    for output in outputs.values():
        for logprobs in output.logprobs, output.prompt_logprobs:
            if logprobs:
                num_entries += len(logprobs) * (1 + len(logprobs[0].top))
    return num_entries > _MAX_INLINE_ENTRIES


def encode_json(value: Json) -> bytes:
    return _ENCODER.encode(value).encode()
