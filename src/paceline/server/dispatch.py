"""Passes requests to the engine, and turns its tokens into each response's outputs. It runs on the event loop."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from paceline.engine.output_processor import OutputProcessor
from paceline.engine.outputs import RequestOutput, join_outputs
from paceline.engine.request_spec import RequestSpec
from paceline.engine.step_output import StepOutput
from paceline.hosting.client import EngineClient
from paceline.hosting.messages import Failed
from paceline.loader.tokenizer import Tokenizer
from paceline.server.errors import ApiError, bad_request, server_error
from paceline.server.metrics import Metrics, RequestRecorder


class OutputCollector:
    """Buffers the outputs for one HTTP request, so that the engine never waits for a slow client."""

    def __init__(self, num_requests: int, *, is_streamed: bool) -> None:
        self.num_unfinished = num_requests
        self.num_output_tokens = 0
        self._is_streamed = is_streamed
        self._pending: dict[int, list[RequestOutput]] = {}
        self._error: ApiError | None = None
        self._waiter: asyncio.Future[None] | None = None

    def add(self, index: int, output: RequestOutput) -> None:
        self._pending.setdefault(index, []).append(output)
        self.num_output_tokens += len(output.token_ids)
        if output.finish_reason or output.error:
            self.num_unfinished -= 1
            if output.error:
                self.fail(ApiError(503, output.error) if output.is_engines_fault else bad_request(None, output.error))
        if self._waiter and (self._is_streamed or not self.num_unfinished):
            self.wake()

    def fail(self, error: ApiError) -> None:
        self._error = self._error or error
        self.wake()

    def wake(self) -> None:
        """Ends the wait in `take`, whether or not there is anything to take."""
        waiter, self._waiter = self._waiter, None
        if waiter and not waiter.done():
            waiter.set_result(None)

    async def take(self) -> tuple[dict[int, RequestOutput], bool]:
        """Returns what each choice gained since the last call, and whether all have finished.

        It waits until they have, or for a stream until there is any output.
        """
        if self.num_unfinished and not self._error and not (self._is_streamed and self._pending):
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        if self._error:
            raise self._error
        pending, self._pending = self._pending, {}
        return {index: join_outputs(pending[index]) for index in sorted(pending)}, not self.num_unfinished


class _Subscriber(NamedTuple):
    """Where the outputs of one engine request go."""

    collector: OutputCollector
    choice_index: int
    recorder: RequestRecorder


class Dispatcher:
    """Admits requests up to a limit, submits them to the engine, and delivers each output to its HTTP request."""

    def __init__(self, engine: EngineClient, tokenizer: Tokenizer, metrics: Metrics, max_open_requests: int) -> None:
        self.unavailable_reason: str | None = None  # While this is set, new requests get a 503.
        # An engine request stays open until its response has been sent, so slow readers count against the limit.
        self.num_open_requests = 0
        self._engine = engine
        self._output_processor = OutputProcessor(tokenizer)
        self._metrics = metrics
        self._max_open_requests = max_open_requests
        self._subscribers: dict[int, _Subscriber] = {}  # The key is the engine's request id.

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
    def open(
        self, specs: Sequence[RequestSpec], arrival_time: float, *, is_streamed: bool
    ) -> Iterator[OutputCollector]:
        """Submits the requests to the engine. Leaving the block aborts those that have not finished."""
        self.check_capacity(len(specs), "n")
        collector = OutputCollector(len(specs), is_streamed=is_streamed)
        self.num_open_requests += len(specs)
        try:
            self._engine.add(specs)
            for index, spec in enumerate(specs):
                recorder = RequestRecorder(self._metrics, len(spec.prompt), arrival_time)
                self._subscribers[spec.request_id] = _Subscriber(collector, index, recorder)
                self._output_processor.add(spec)
            yield collector
        finally:
            self.num_open_requests -= len(specs)
            if unfinished := [spec.request_id for spec in specs if self._forget(spec.request_id)]:
                self._metrics.finished_requests["abort"].inc(len(unfinished))
                self._engine.remove(unfinished)

    def fail_all(self, reason: str) -> None:
        """Fails every unfinished request with a 503, and refuses all later ones."""
        self.unavailable_reason = reason
        for subscriber in self._subscribers.values():
            subscriber.collector.fail(ApiError(503, reason))

    def on_step(self, step: StepOutput) -> None:
        now, subscribers, stopped = time.monotonic(), self._subscribers, []
        for output in self._output_processor.process(step):
            collector, choice_index, recorder = subscribers[output.request_id]
            collector.add(choice_index, output)
            recorder.observe(output, now)
            if output.finish_reason or output.error:
                del subscribers[output.request_id]
                if output.has_met_stop_string:
                    stopped.append(output.request_id)
        if stopped:
            self._engine.remove(stopped)

    def on_not_added(self, request_ids: Sequence[int]) -> None:
        for subscriber in filter(None, map(self._forget, request_ids)):
            subscriber.collector.fail(server_error())
            self._metrics.finished_requests["error"].inc()

    def on_failure(self, failure: Failed) -> None:
        self.fail_all(failure.reason)

    def _forget(self, request_id: int) -> _Subscriber | None:
        self._output_processor.remove(request_id)
        return self._subscribers.pop(request_id, None)
