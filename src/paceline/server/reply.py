"""Runs a prepared request and sends its answers, whole or as events, for as long as the client listens."""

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

from paceline.engine.outputs import PartialMetrics, PredictionUse, RequestOutput, SpeculationMetrics, partial_figures
from paceline.engine.request import Request
from paceline.server.dispatch import Dispatcher, Job
from paceline.server.errors import ApiError
from paceline.server.protocol import Generation, StreamOptions

Json = dict[str, Any]

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_MAX_INLINE_ENTRIES = 512  # more logprobs than these are written on a worker thread

logger = logging.getLogger("paceline")


@dataclass(frozen=True)
class Prepared:
    """A checked request, and how its endpoint words the answers."""

    body: Generation
    sequences: list[Request]  # each prompt's `n` choices in turn
    id_prefix: str
    object_name: str
    write_choice: Callable[[int, RequestOutput], Json | None]  # None if a stream has nothing to say yet
    write_prompt: Callable[[RequestOutput], Json] = field(default=lambda first: {})  # fields of the first event


class Reply(Response):
    def __init__(self, prepared: Prepared, dispatcher: Dispatcher, model_name: str, arrived: float) -> None:
        super().__init__()
        self._prepared = prepared
        self._dispatcher = dispatcher
        self._arrived = arrived
        self._head: Json = {"id": f"{prepared.id_prefix}-{uuid.uuid4().hex}", "object": prepared.object_name}
        self._head |= {"created": int(time.time()), "model": model_name}
        self._prompt_fields: Json | None = None
        self._latest: dict[int, RequestOutput] = {}
        self._tokens = 0
        self._prompt_tokens = sum(sequence.prompt_length for sequence in prepared.sequences[:: prepared.body.n or 1])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._dispatcher.open(self._prepared.sequences, self._arrived) as job:
            streams = self._prepared.body.stream
            try:
                sending = self._stream(job, send) if streams else self._send_whole(job, scope, receive, send)
                await while_client_listens(sending, receive)
            finally:
                self._log(job)

    async def _send_whole(self, job: Job, scope: Scope, receive: Receive, send: Send) -> None:
        updates, _ = await job.take(to_the_end=True)
        await Response(await self._write(self._whole, updates), media_type="application/json")(scope, receive, send)

    async def _stream(self, job: Job, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        try:
            while True:
                updates, ended = await job.take(to_the_end=False)
                events = await self._write(self._events, updates)
                if ended:
                    break
                await send({"type": "http.response.body", "body": events, "more_body": True})
            if self._stream_options.include_usage:
                events += _event({**self._head, "choices": [], **self._totals()})
        except ApiError as error:
            await send(last_events(error))
        else:
            await send(last_events(events))

    @property
    def _stream_options(self) -> StreamOptions:
        return self._prepared.body.stream_options or StreamOptions()

    async def _write(
        self, writer: Callable[[dict[int, RequestOutput]], bytes], updates: dict[int, RequestOutput]
    ) -> bytes:
        scored = [part for update in updates.values() for part in (update.logprobs, update.prompt_logprobs) if part]
        if sum(len(part) * (1 + len(part[0].top)) for part in scored) > _MAX_INLINE_ENTRIES:
            return await asyncio.to_thread(writer, updates)
        return writer(updates)

    def _whole(self, updates: dict[int, RequestOutput]) -> bytes:
        choices = [self._choice(index, update) for index, update in updates.items()]
        return _encode({**self._head, "choices": choices, **self._totals(), **(self._prompt_fields or {})})

    def _events(self, updates: dict[int, RequestOutput]) -> bytes:
        events = []
        for index, update in updates.items():
            if choice := self._choice(index, update):
                chunk = {**self._head, "choices": [choice], **(self._prompt_fields or {})}
                self._prompt_fields = {}
                if self._stream_options.include_usage and self._stream_options.continuous_usage_stats:
                    chunk["usage"] = self._token_counts()
                events.append(_event(chunk))
        return b"".join(events)

    def _choice(self, index: int, update: RequestOutput) -> Json | None:
        if self._prompt_fields is None:
            self._prompt_fields = self._prepared.write_prompt(update)
        self._latest[index] = update
        self._tokens += len(update.token_ids)
        return self._prepared.write_choice(index, update)

    def _token_counts(self) -> Json:
        prompt, answer = self._prompt_tokens, self._tokens
        return {"prompt_tokens": prompt, "completion_tokens": answer, "total_tokens": prompt + answer}

    def _totals(self) -> Json:
        body, latest = self._prepared.body, self._latest
        cached = sum(update.cached_tokens for index, update in latest.items() if index % (body.n or 1) == 0)
        usage = self._token_counts() | {"prompt_tokens_details": {"cached_tokens": cached}}
        if body.prediction:
            use = sum((update.prediction_use for update in latest.values()), PredictionUse())
            usage["completion_tokens_details"] = {
                "accepted_prediction_tokens": use.accepted,
                "rejected_prediction_tokens": use.rejected,
            }
        drafts = sum((update.speculation for update in latest.values()), SpeculationMetrics())
        figures = asdict(drafts) | {
            "mean_acceptance_length": drafts.mean_acceptance_length,
            "draft_acceptance_rate": drafts.draft_acceptance_rate,
        }
        metrics: Json = {"speculative_decoding": figures}
        if partial := [update.partial for update in latest.values() if update.partial]:
            metrics["partial_verification"] = partial_figures(sum(partial, PartialMetrics()))
        return {"usage": usage, "metrics": metrics}

    def _log(self, job: Job) -> None:
        outcome, seconds = "aborted" if job.unfinished else "finished", time.monotonic() - self._arrived
        line = "%s %s: %d prompt tokens, %d answer tokens, %.2f s"
        logger.info(line, self._head["id"], outcome, self._prompt_tokens, job.tokens, seconds)


def _encode(value: Json) -> bytes:
    # ASCII, since some clients split events at Unicode's other line ends.
    return json.dumps(value, separators=(",", ":")).encode()


async def while_client_listens(work: Awaitable[None], receive: Receive) -> None:
    """The request's body must have been read, so that only a disconnect can come."""
    sending, leaving = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([sending, leaving], return_when=asyncio.FIRST_COMPLETED)
        if sending.done():
            sending.result()
    finally:
        sending.cancel()
        leaving.cancel()


def last_events(last: bytes | ApiError) -> Message:
    events = last if isinstance(last, bytes) else _event(last.body())
    return {"type": "http.response.body", "body": events + b"data: [DONE]\n\n"}


def _event(value: Json) -> bytes:
    return b"data: " + _encode(value) + b"\n\n"
