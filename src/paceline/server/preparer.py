"""Parses and tokenizes requests on worker threads, so that this never blocks the event loop."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from starlette.requests import Request

from paceline.server.errors import ApiError
from paceline.server.middleware import SMALL_BODY_BYTES
from paceline.server.request_log import CLIENT_LEFT

_Result = TypeVar("_Result")


class Preparer:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(thread_name_prefix="paceline-prepare")
        # Large bodies take turns on a thread of their own, so that they delay no small one.
        self._large_body_thread = ThreadPoolExecutor(1, "paceline-prepare-large")
        self._jobs: set[Future[Any]] = set()
        self._closed = asyncio.Event()

    @property
    def is_busy(self) -> bool:
        """Whether a thread is still at work. It cannot be interrupted, even if its request has been given up."""
        return bool(self._jobs)

    async def run(self, http_request: Request, prepare: Callable[[], _Result]) -> _Result:
        """A job that is still queued when `wait` gives up is dropped."""
        is_large = len(http_request.state.body) > SMALL_BODY_BYTES
        job = (self._large_body_thread if is_large else self._threads).submit(prepare)
        self._jobs.add(job)
        job.add_done_callback(self._jobs.discard)
        return await self.wait(http_request, asyncio.wrap_future(job))

    async def wait(self, http_request: Request, awaitable: Awaitable[_Result]) -> _Result:
        """Cancels `awaitable` and raises an ApiError as soon as the client leaves or the server shuts down."""
        result = asyncio.ensure_future(awaitable)
        waits: list[asyncio.Future[Any]] = [
            result,
            asyncio.ensure_future(self._closed.wait()),
            asyncio.ensure_future(http_request.receive()),  # After the body, only a disconnect can come.
        ]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            if result.done():
                return result.result()
            self.check_open()
            raise ApiError(CLIENT_LEFT, "the client has left", code="client_left")
        finally:
            for wait in waits:
                wait.cancel()

    def check_open(self) -> None:
        if self._closed.is_set():
            raise ApiError(503, "the server is shutting down")

    def close(self) -> None:
        self._closed.set()
