"""Runs a prepared request, and sends its response whole or as server-sent events."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from paceline.engine.outputs import RequestOutput
from paceline.engine.request_spec import RequestSpec
from paceline.server.dispatch import Dispatcher, OutputCollector
from paceline.server.errors import ApiError
from paceline.server.request_log import log_fields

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
        with self._dispatcher.open(specs, self._arrival_time) as collector:
            try:
                if self._prepared.is_streamed:
                    await cancel_on_disconnect(self._stream(collector, scope, send), receive)
                else:
                    await cancel_on_disconnect(self._send_whole(collector, scope, receive, send), receive)
            finally:
                fields["output_tokens"] = collector.num_output_tokens
                fields["outcome"] = "aborted" if collector.num_unfinished else "finished"

    async def _send_whole(self, collector: OutputCollector, scope: Scope, receive: Receive, send: Send) -> None:
        outputs, _ = await collector.take(until_finished=True)
        content = await _serialize(lambda: _encode(self._prepared.writer.whole(outputs)), outputs)
        await Response(content, media_type="application/json")(scope, receive, send)

    async def _stream(self, collector: OutputCollector, scope: Scope, send: Send) -> None:
        writer, is_finished = self._prepared.writer, False
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        while not is_finished:
            events = b""
            deadline = asyncio.get_running_loop().time() + KEEP_ALIVE_SECONDS
            try:
                while not (events or is_finished):  # Tokens that a parser holds back are silence too.
                    async with asyncio.timeout_at(deadline):
                        outputs, is_finished = await collector.take(until_finished=False)
                    events = await _serialize(partial(writer.events, outputs, is_finished), outputs)
            except TimeoutError:
                events = writer.keep_alive
            except ApiError as error:
                error.log(scope)
                events, is_finished = writer.failure(error), True
            await send({"type": "http.response.body", "body": events, "more_body": not is_finished})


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
    return name + b"data: " + _encode(value) + b"\n\n"


async def _serialize(write: Callable[[], bytes], outputs: Outputs) -> bytes:
    logprob_lists = [one for output in outputs.values() for one in (output.logprobs, output.prompt_logprobs) if one]
    if sum(len(logprobs) * (1 + len(logprobs[0].top)) for logprobs in logprob_lists) > _MAX_INLINE_ENTRIES:
        return await asyncio.to_thread(write)
    return write()


def _encode(value: Json) -> bytes:
    # The JSON is ASCII, because some clients also split events at Unicode's line separators.
    return json.dumps(value, separators=(",", ":")).encode()
