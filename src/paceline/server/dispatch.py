"""Passes requests to the engine's thread and routes its outputs back. All state changes on the event loop."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from paceline.build import Runtime
from paceline.engine.outputs import RequestOutput, join_outputs
from paceline.engine.request import Request
from paceline.engine.request_spec import RequestSpec
from paceline.engine.thread import EngineThread
from paceline.errors import PacelineError
from paceline.server.errors import ApiError, bad_request
from paceline.server.metrics import Metrics, RequestRecorder

logger = logging.getLogger("paceline")


class OutputCollector:
    """Buffers the outputs for one HTTP request, so that the engine never waits for a slow client."""

    def __init__(self, num_requests: int) -> None:
        self.num_unfinished = num_requests
        self.num_output_tokens = 0
        self._pending: dict[int, list[RequestOutput]] = {}
        self._error: ApiError | None = None
        self._changed = asyncio.Event()

    def add(self, index: int, output: RequestOutput) -> None:
        if output.error:
            self.fail(ApiError(503, output.error) if output.is_engines_fault else bad_request(None, output.error))
        self._pending.setdefault(index, []).append(output)
        self.num_output_tokens += len(output.token_ids)
        self.num_unfinished -= output.is_last
        self._changed.set()

    def fail(self, error: ApiError) -> None:
        self._error = self._error or error
        self._changed.set()

    async def take(self, *, until_finished: bool) -> tuple[dict[int, RequestOutput], bool]:
        """Waits for outputs, and returns what each choice gained since the last call and whether all have finished."""
        while not self._error and (not self._pending or (until_finished and self.num_unfinished)):
            self._changed.clear()
            await self._changed.wait()
        if self._error:
            raise self._error
        pending, self._pending = self._pending, {}
        return {index: join_outputs(pending[index]) for index in sorted(pending)}, not self.num_unfinished


class _Subscriber(NamedTuple):
    """Where the outputs of one engine request go."""

    request: Request
    collector: OutputCollector
    choice_index: int
    recorder: RequestRecorder


class Dispatcher:
    """Admits requests up to a limit, submits them to the engine, and delivers each output to its HTTP request."""

    def __init__(self, runtime: Runtime, metrics: Metrics, max_open_requests: int) -> None:
        self.unavailable_reason: str | None = None  # While this is set, new requests get a 503.
        self.has_engine_failed = False
        # An engine request stays open until its response has been sent, so slow readers count against the limit.
        self.num_open_requests = 0
        self._runtime = runtime
        self._metrics = metrics
        self._max_open_requests = max_open_requests
        self._subscribers: dict[int, _Subscriber] = {}  # The key is the engine's request id.

    def start(self) -> None:
        call_on_loop = asyncio.get_running_loop().call_soon_threadsafe
        self._thread = EngineThread(
            self._runtime.engine,
            self._runtime.text_engine,
            lambda outputs: call_on_loop(self._deliver, outputs),
            lambda error: call_on_loop(self._on_engine_failure, error),
        )

    def stop(self) -> None:
        self._thread.stop()

    def check_capacity(self, num_requests: int, field: str) -> None:
        """Raises an ApiError unless this many more engine requests can be admitted. A 400 blames `field`."""
        if num_requests > self._max_open_requests:
            raise bad_request(
                field, f"{field} makes {num_requests:,} answers; ask for {self._max_open_requests:,} or fewer"
            )
        if self.unavailable_reason:
            raise ApiError(503, self.unavailable_reason)
        if self.num_open_requests + num_requests > self._max_open_requests:
            raise ApiError(429, "the queue is full; try again shortly")

    @contextmanager
    def open(self, specs: list[RequestSpec], arrival_time: float) -> Iterator[OutputCollector]:
        """Submits the requests to the engine. Leaving the block aborts those that have not finished."""
        requests = self._runtime.input_processor.requests_for(specs)
        self.check_capacity(len(requests), "n")
        collector = OutputCollector(len(requests))
        for index, request in enumerate(requests):
            recorder = RequestRecorder(self._metrics, request.prompt_length, arrival_time)
            self._subscribers[request.request_id] = _Subscriber(request, collector, index, recorder)
        request_ids = [request.request_id for request in requests]
        self.num_open_requests += len(request_ids)
        self._thread.add(list(requests))
        try:
            yield collector
        finally:
            self.num_open_requests -= len(request_ids)
            if unfinished := [self._subscribers.pop(id_).request for id_ in request_ids if id_ in self._subscribers]:
                self._metrics.finished_requests["abort"].inc(len(unfinished))
                self._thread.remove(unfinished)

    def fail_all(self, reason: str) -> None:
        """Fails every unfinished request with a 503, and refuses all later ones."""
        self.unavailable_reason = reason
        for subscriber in self._subscribers.values():
            subscriber.collector.fail(ApiError(503, reason))

    def _deliver(self, outputs: list[RequestOutput]) -> None:
        for output in outputs:
            if subscriber := self._subscribers.get(output.request_id):
                subscriber.collector.add(subscriber.choice_index, output)
                subscriber.recorder.observe(output)
                if output.is_last:
                    del self._subscribers[output.request_id]

    def _on_engine_failure(self, error: BaseException) -> None:
        self.has_engine_failed = True
        if isinstance(error, PacelineError):
            logger.error("the engine failed: %s", error)
        else:
            logger.error("the engine failed", exc_info=error)
        self.fail_all("the engine has failed; see the server's log")
