"""The handlers of a loaded embedding or reranking model."""

import asyncio
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from paceline.encoders.client import EncoderClient
from paceline.encoders.messages import BadLength, Encoded, EncoderReady, Input
from paceline.hosting.channel import AsyncChannel
from paceline.hosting.messages import Failed, Reading
from paceline.server.encoder_requests import EmbeddingRequest, EncoderRequest, RerankRequest
from paceline.server.errors import ApiError, server_error
from paceline.server.metrics import Metrics
from paceline.server.reply import AsgiResponse, Json, cancel_on_disconnect
from paceline.server.request_log import log_fields
from paceline.server.service import Front

RERANK_PATHS = "/v1/rerank", "/rerank", "/v2/rerank"
# So the queue's limit bounds the memory of the vectors, and one request of the largest size leaves most of it free.
_INPUTS_PER_PLACE = 32


class EncoderService:
    def __init__(self, channel: AsyncChannel, ready: EncoderReady, front: Front, metrics: Metrics) -> None:
        self.max_model_len = ready.max_model_len
        self.client = EncoderClient(channel)
        if ready.kind == "embedding":
            self.handlers = {"/v1/embeddings": partial(self._handle, EmbeddingRequest)}
        else:
            self.handlers = dict.fromkeys(RERANK_PATHS, partial(self._handle, RerankRequest))
        self._model = ready
        self._front = front
        self._metrics = metrics
        self._num_open_requests = self._num_taken_places = 0

    async def readings(self) -> list[Reading]:
        """Every open request gets its turn in each step, so none counts as waiting."""
        description = "Number of requests that are running."
        return [Reading("gauge", "num_requests_running", description, self._num_open_requests)]

    async def page_state(self, name: str) -> Json:
        return {"generates": False, "engine": self._model.description}

    async def wait_for_failure(self) -> Failed:
        return await self.client.wait_for_failure()

    def fail_all(self, reason: str) -> None:
        self.client.fail_all(Failed(reason))

    async def _handle(self, body_type: type[EncoderRequest], http_request: Request) -> Response:
        def check(body: EncoderRequest) -> tuple[EncoderRequest, int | None, Sequence[Input]]:
            return body, body.truncate_to(self._model), body.checked_inputs(self._model)

        body, truncate_to, inputs = await self._front.prepare(http_request, body_type, check)

        async def answer(scope: Scope, receive: Receive, send: Send) -> None:
            with self._holding_places(len(inputs)):
                encoded = await self._encode(body, inputs, truncate_to, http_request.state.arrival_time)
                log_fields(scope)["prompt_tokens"] = encoded.num_tokens
                await _send_json(body.response(encoded, self._model), scope, receive, send)

        log_fields(http_request.scope)["inputs"] = len(inputs)
        return AsgiResponse(lambda scope, receive, send: cancel_on_disconnect(answer(scope, receive, send), receive))

    @contextmanager
    def _holding_places(self, num_inputs: int) -> Iterator[None]:
        """A request holds them until its response has been sent, so slow readers count against the limit."""
        limit = self._front.options.max_num_queued_reqs
        num_places = min(limit, math.ceil(num_inputs / _INPUTS_PER_PLACE))
        if self._num_taken_places + num_places > limit:
            raise ApiError(429, "the queue is full; try again shortly")
        self._num_open_requests += 1
        self._num_taken_places += num_places
        try:
            yield
        finally:
            self._num_open_requests -= 1
            self._num_taken_places -= num_places

    async def _encode(
        self, body: EncoderRequest, inputs: Sequence[Input], truncate_to: int | None, arrival_time: float
    ) -> Encoded:
        metrics = self._metrics
        try:
            answer = await self.client.encode(inputs, truncate_to)
        except asyncio.CancelledError:
            metrics.finished_requests["abort"].inc()
            raise
        if isinstance(answer, BadLength):
            raise body.length_error(answer, self._model)
        if not isinstance(answer, Encoded):
            metrics.finished_requests["error"].inc()
            raise ApiError(503, answer.reason) if isinstance(answer, Failed) else server_error()
        metrics.finished_requests["stop"].inc()
        metrics.prompt_tokens.inc(answer.num_tokens)
        metrics.prompt_length.observe(answer.num_tokens)
        metrics.e2e_latency.observe(time.monotonic() - arrival_time)
        return answer


async def _send_json(chunks: Iterator[bytes], scope: Scope, receive: Receive, send: Send) -> None:
    """A large response is never whole in memory, and other requests go on between its chunks."""
    if len(first_chunks := list(islice(chunks, 2))) == 1:
        await Response(first_chunks[0], media_type="application/json")(scope, receive, send)
        return
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"application/json")]})
    for chunk in chain(first_chunks, chunks):
        await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await asyncio.sleep(0)
    await send({"type": "http.response.body", "body": b""})
