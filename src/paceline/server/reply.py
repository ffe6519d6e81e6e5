"""Runs a prepared request, and sends its response whole or as server-sent events."""

import asyncio
import json
import logging
import time
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass, field
from typing import Any

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from paceline.engine.outputs import PredictionUse, RequestOutput, SpeculationMetrics
from paceline.engine.request import Request
from paceline.kv_cache.partial.drift import PartialMetrics, partial_figures
from paceline.server.dispatch import Dispatcher, OutputCollector
from paceline.server.errors import ApiError
from paceline.server.protocol import Generation, StreamOptions

Json = dict[str, Any]

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
# Outputs with more logprobs than this are serialized on a worker thread, to keep the event loop responsive.
_MAX_INLINE_ENTRIES = 512

logger = logging.getLogger("paceline")


@dataclass(frozen=True, kw_only=True)
class PreparedRequest:
    """A validated HTTP request: the engine requests that serve it, and how its endpoint formats their outputs."""

    body: Generation
    requests: list[Request]  # The `n` choices of the first prompt come first, then those of the next.
    id_prefix: str
    object_name: str
    # Formats an output of the choice with the given index, or returns None if it adds nothing to a stream.
    write_choice: Callable[[int, RequestOutput], Json | None]
    # Returns the top-level fields about the prompt. A stream sends them in its first event.
    write_prompt_fields: Callable[[RequestOutput], Json] = field(default=lambda first_output: {})


class GenerationResponse(Response):
    """A response that submits its requests to the engine when it is sent, and aborts them if the client disconnects."""

    def __init__(self, prepared: PreparedRequest, dispatcher: Dispatcher, model_name: str, arrival_time: float) -> None:
        super().__init__()
        self._prepared = prepared
        self._dispatcher = dispatcher
        self._arrival_time = arrival_time
        self._common_fields: Json = {"id": f"{prepared.id_prefix}-{uuid.uuid4().hex}", "object": prepared.object_name}
        self._common_fields |= {"created": int(time.time()), "model": model_name}
        self._prompt_fields: Json | None = None
        self._latest_outputs: dict[int, RequestOutput] = {}
        self._num_output_tokens = 0
        self._num_prompt_tokens = sum(request.prompt_length for request in prepared.requests[:: prepared.body.n or 1])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._dispatcher.open(self._prepared.requests, self._arrival_time) as collector:
            try:
                if self._prepared.body.stream:
                    await cancel_on_disconnect(self._stream(collector, send), receive)
                else:
                    await cancel_on_disconnect(self._send_whole(collector, scope, receive, send), receive)
            finally:
                self._log(collector)

    async def _send_whole(self, collector: OutputCollector, scope: Scope, receive: Receive, send: Send) -> None:
        outputs, _ = await collector.take(until_finished=True)
        content = await self._serialize(self._encode_response, outputs)
        await Response(content, media_type="application/json")(scope, receive, send)

    async def _stream(self, collector: OutputCollector, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        try:
            while True:
                outputs, is_finished = await collector.take(until_finished=False)
                events = await self._serialize(self._encode_events, outputs)
                if is_finished:
                    break
                await send({"type": "http.response.body", "body": events, "more_body": True})
            if self._stream_options.include_usage:
                events += _event({**self._common_fields, "choices": [], **self._usage_and_metrics()})
        except ApiError as error:
            await send(end_of_stream(error))
        else:
            await send(end_of_stream(events))

    @property
    def _stream_options(self) -> StreamOptions:
        return self._prepared.body.stream_options or StreamOptions()

    async def _serialize(
        self, writer: Callable[[dict[int, RequestOutput]], bytes], outputs: dict[int, RequestOutput]
    ) -> bytes:
        logprob_lists = [
            logprobs
            for output in outputs.values()
            for logprobs in (output.logprobs, output.prompt_logprobs)
            if logprobs
        ]
        if sum(len(logprobs) * (1 + len(logprobs[0].top)) for logprobs in logprob_lists) > _MAX_INLINE_ENTRIES:
            return await asyncio.to_thread(writer, outputs)
        return writer(outputs)

    def _encode_response(self, outputs: dict[int, RequestOutput]) -> bytes:
        choices = [self._choice(index, output) for index, output in outputs.items()]
        return _encode(
            {**self._common_fields, "choices": choices, **self._usage_and_metrics(), **(self._prompt_fields or {})}
        )

    def _encode_events(self, outputs: dict[int, RequestOutput]) -> bytes:
        events = []
        for index, output in outputs.items():
            if choice := self._choice(index, output):
                chunk = {**self._common_fields, "choices": [choice], **(self._prompt_fields or {})}
                self._prompt_fields = {}
                if self._stream_options.include_usage and self._stream_options.continuous_usage_stats:
                    chunk["usage"] = self._token_counts()
                events.append(_event(chunk))
        return b"".join(events)

    def _choice(self, index: int, output: RequestOutput) -> Json | None:
        if self._prompt_fields is None:
            self._prompt_fields = self._prepared.write_prompt_fields(output)
        self._latest_outputs[index] = output
        self._num_output_tokens += len(output.token_ids)
        return self._prepared.write_choice(index, output)

    def _token_counts(self) -> Json:
        return {
            "prompt_tokens": self._num_prompt_tokens,
            "completion_tokens": self._num_output_tokens,
            "total_tokens": self._num_prompt_tokens + self._num_output_tokens,
        }

    def _usage_and_metrics(self) -> Json:
        body = self._prepared.body
        latest_outputs = self._latest_outputs
        # Each prompt is counted once, by its first choice.
        num_cached_tokens = sum(
            output.cached_tokens for index, output in latest_outputs.items() if index % (body.n or 1) == 0
        )
        usage = self._token_counts() | {"prompt_tokens_details": {"cached_tokens": num_cached_tokens}}
        if body.prediction:
            prediction_use = sum((output.prediction_use for output in latest_outputs.values()), PredictionUse())
            usage["completion_tokens_details"] = {
                "accepted_prediction_tokens": prediction_use.accepted,
                "rejected_prediction_tokens": prediction_use.rejected,
            }
        speculation = sum((output.speculation for output in latest_outputs.values()), SpeculationMetrics())
        speculation_fields = asdict(speculation) | {
            "mean_acceptance_length": speculation.mean_acceptance_length,
            "draft_acceptance_rate": speculation.draft_acceptance_rate,
        }
        metrics: Json = {"speculative_decoding": speculation_fields}
        if partial := [output.partial for output in latest_outputs.values() if output.partial]:
            metrics["partial_verification"] = partial_figures(sum(partial, PartialMetrics()))
        return {"usage": usage, "metrics": metrics}

    def _log(self, collector: OutputCollector) -> None:
        outcome = "aborted" if collector.num_unfinished else "finished"
        seconds = time.monotonic() - self._arrival_time
        line = "%s %s: %d prompt tokens, %d answer tokens, %.2f s"
        logger.info(
            line, self._common_fields["id"], outcome, self._num_prompt_tokens, collector.num_output_tokens, seconds
        )


def _encode(value: Json) -> bytes:
    # The JSON is ASCII, because some clients also split events at Unicode's line separators.
    return json.dumps(value, separators=(",", ":")).encode()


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


def end_of_stream(last: bytes | ApiError) -> Message:
    """Returns the ASGI message that ends a stream: the last events or an error, followed by [DONE]."""
    events = last if isinstance(last, bytes) else _event(last.body())
    return {"type": "http.response.body", "body": events + b"data: [DONE]\n\n"}


def _event(value: Json) -> bytes:
    return b"data: " + _encode(value) + b"\n\n"
