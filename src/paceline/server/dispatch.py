"""Hands requests to the engine's thread, and its updates back to them. Everything here runs on the event loop."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager

from paceline.engine.engine import Engine
from paceline.engine.outputs import RequestOutput, join_outputs
from paceline.engine.request import Request
from paceline.engine.thread import EngineThread
from paceline.errors import PacelineError
from paceline.server.errors import ApiError, bad_request
from paceline.server.metrics import AnswerMeter, Metrics

logger = logging.getLogger("paceline")


class Job:
    """One HTTP request's answers. The engine never waits for it: unread updates stay here."""

    def __init__(self, answers: int) -> None:
        self.unfinished = answers
        self.tokens = 0
        self._unread: dict[int, list[RequestOutput]] = {}
        self._error: ApiError | None = None
        self._news = asyncio.Event()

    def add(self, index: int, update: RequestOutput) -> None:
        if update.error:
            self.fail(ApiError(503, update.error) if update.is_engines_fault else bad_request(None, update.error))
        self._unread.setdefault(index, []).append(update)
        self.tokens += len(update.token_ids)
        self.unfinished -= update.is_last
        self._news.set()

    def fail(self, error: ApiError) -> None:
        self._error = self._error or error
        self._news.set()

    async def take(self, *, to_the_end: bool) -> tuple[dict[int, RequestOutput], bool]:
        """Waits for news: what each answer has gained since the last call, and whether all have ended."""
        while not self._error and (not self._unread or (to_the_end and self.unfinished)):
            self._news.clear()
            await self._news.wait()
        if self._error:
            raise self._error
        unread, self._unread = self._unread, {}
        return {index: join_outputs(unread[index]) for index in sorted(unread)}, not self.unfinished


class Dispatcher:
    def __init__(self, engine: Engine, metrics: Metrics, max_answers: int) -> None:
        self.refusal: str | None = None  # why no more requests are taken
        self.open_answers = 0  # until they have been sent, so that slow readers count
        self._engine = engine
        self._metrics = metrics
        self._max_answers = max_answers
        self._routes: dict[int, tuple[Job, int, AnswerMeter]] = {}

    def start(self) -> None:
        soon = asyncio.get_running_loop().call_soon_threadsafe
        self._thread = EngineThread(
            self._engine, lambda news: soon(self._deliver, news), lambda error: soon(self._engine_died, error)
        )

    def stop(self) -> None:
        self._thread.stop()

    def check_room(self, answers: int, field: str) -> None:
        if answers > self._max_answers:
            raise bad_request(field, f"{field} makes {answers:,} answers; ask for {self._max_answers:,} or fewer")
        if self.refusal:
            raise ApiError(503, self.refusal)
        if self.open_answers + answers > self._max_answers:
            raise ApiError(429, "the queue is full; try again shortly")

    @contextmanager
    def open(self, sequences: list[Request], arrived: float) -> Iterator[Job]:
        """Leaving the block aborts what is unfinished."""
        self.check_room(len(sequences), "n")
        job = Job(len(sequences))
        for index, sequence in enumerate(sequences):
            self._routes[sequence.request_id] = job, index, AnswerMeter(self._metrics, sequence.prompt_length, arrived)
        self.open_answers += len(sequences)
        self._thread.add(sequences)
        try:
            yield job
        finally:
            self.open_answers -= len(sequences)
            if unfinished := [sequence for sequence in sequences if self._routes.pop(sequence.request_id, None)]:
                self._metrics.ended["abort"].inc(len(unfinished))
                self._thread.remove(unfinished)

    def fail_all(self, reason: str) -> None:
        self.refusal = reason
        for job, _, _ in self._routes.values():
            job.fail(ApiError(503, reason))

    def _deliver(self, updates: list[RequestOutput]) -> None:
        for update in updates:
            if route := self._routes.get(update.request_id):
                job, index, meter = route
                job.add(index, update)
                meter.observe(update)
                if update.is_last:
                    del self._routes[update.request_id]

    def _engine_died(self, error: BaseException) -> None:
        if isinstance(error, PacelineError):
            logger.error("the engine failed: %s", error)
        else:
            logger.error("the engine failed; restart the server", exc_info=error)
        self.fail_all("the engine has failed; see the server's log, and restart it")
