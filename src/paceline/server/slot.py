"""One copy of a model, which is loaded when a request needs it."""

import asyncio
import gc
import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, contextmanager
from functools import partial
from typing import NamedTuple

from prometheus_client import Metric
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from paceline.errors import PacelineError, first_line
from paceline.server.errors import ApiError, bad_request
from paceline.server.metrics import Metrics, loading_families
from paceline.server.pool import MakeRoom, Pool, UnwantedError
from paceline.server.reply import AsgiResponse, Json
from paceline.server.service import Front, ModelEntry, Service

RETRY_SECONDS = 5.0  # After a load has failed, the model's requests fail at once for as long as Retry-After says.

logger = logging.getLogger("paceline")


class Loaded(NamedTuple):
    service: Service
    promised_bytes: Callable[[], int] = int  # as in `Resident`


# Entering it loads the model, and leaving it frees the model's memory.
Opener = Callable[[Metrics, MakeRoom], AbstractAsyncContextManager[Loaded]]


class Slot:
    """A request counts as open while it waits for the load, so a model serves those that it was loaded for."""

    def __init__(
        self,
        entry: ModelEntry,
        opener: Opener,
        front: Front,
        pool: Pool,
        *,
        idle_seconds: float | None = None,
        reloads: bool = True,
    ) -> None:
        """Without `reloads` a failure is final, and whatever supervises the process must replace it."""
        self.entry = entry
        self.reloads = reloads
        self.num_open_requests = 0
        self.last_used = 0.0
        self.is_unloading = False
        self.loaded: Loaded | None = None
        self.failure: Exception | None = None  # of the last load, or of the model that it gave
        self._opener = opener
        self._front = front
        self._pool = pool
        self._idle_seconds = idle_seconds
        self._metrics = Metrics(entry.names[0])
        self._max_model_len: int | None = None
        self._num_loads = 0
        self._retry_time = 0.0
        self._is_held = False
        self._life: asyncio.Task[None] | None = None  # from the start of a load until the memory is free again
        self._idle_timer: asyncio.TimerHandle | None = None
        self._must_unload = asyncio.Event()
        self._changed = asyncio.Event()

    async def respond(self, http_request: Request) -> Response:
        return AsgiResponse(partial(self._serve, http_request))

    async def status(self) -> Json:
        return {"loaded": bool(self.loaded), "max_model_len": self._max_model_len}

    async def metrics(self) -> list[Metric]:
        readings = await self.loaded.service.readings() if self.loaded else []
        families = loading_families(self.entry.names[0], bool(self.loaded), self._num_loads)
        return families + self._metrics.families(readings) if self._num_loads else families

    async def page_state(self, name: str) -> Json:
        return {"loaded": True, **await self.loaded.service.page_state(name)} if self.loaded else {"loaded": False}

    async def load(self) -> Service:
        """Returns the model once it is loaded. Raises the error that keeps it from loading."""
        while not self.loaded:
            if not self._life:
                if self.failure and time.monotonic() < self._retry_time:
                    raise self.failure.with_traceback(None)
                self._life = asyncio.create_task(self._live())
            await self._changed.wait()
        return self.loaded.service

    async def wait_until_unloaded(self) -> None:
        while self._life:
            await self._changed.wait()

    def unload(self, reason: str) -> None:
        if self.loaded:
            logger.info("unloading %s: %s", self.entry.names[0], reason)
            self._begin_unloading(reason)

    async def close(self, reason: str) -> None:
        """Fails the open requests, and waits until the model's process has ended."""
        self._begin_unloading(reason)
        if life := self._life:
            if not self.is_unloading:
                life.cancel()
            await asyncio.wait([life])

    def promised_bytes(self) -> int:
        return self.loaded.promised_bytes() if self.loaded else 0

    @contextmanager
    def holding_new_requests(self) -> Iterator[None]:
        self._is_held = True
        try:
            yield
        finally:
            self._is_held = False
            self._wake()

    async def _serve(self, http_request: Request, scope: Scope, receive: Receive, send: Send) -> None:
        wait = partial(self._front.preparer.wait, http_request)
        while self._is_held:
            await wait(self._changed.wait())
        with self._counting_request():
            service = self.loaded.service if self.loaded else await wait(self._load_for_request())
            if not (handle := service.handlers.get(scope["path"])):
                message = f"{self.entry.names[0]!r} cannot answer {scope['path']}; it has {', '.join(service.handlers)}"
                raise bad_request("model", message, "unsupported_route")
            await (await handle(http_request))(scope, receive, send)

    async def _load_for_request(self) -> Service:
        try:
            return await self.load()
        except Exception as error:
            cause = first_line(error) if isinstance(error, PacelineError) else "see the server's log"
            message = f"{self.entry.names[0]!r} could not be loaded: {cause}"
            raise ApiError(503, message, code="model_not_loaded") from None

    @contextmanager
    def _counting_request(self) -> Iterator[None]:
        self.num_open_requests += 1
        self._note_use()
        try:
            yield
        finally:
            self.num_open_requests -= 1
            self._note_use()

    def _note_use(self) -> None:
        self.last_used = time.monotonic()
        if self._idle_timer:
            self._idle_timer.cancel()
        if not self.num_open_requests:
            self._pool.note_change()
            if self._idle_seconds is not None:
                reason = f"it was idle for {self._idle_seconds:g} s"
                self._idle_timer = asyncio.get_running_loop().call_later(self._idle_seconds, self.unload, reason)

    def _begin_unloading(self, reason: str) -> None:
        if self.loaded:
            self.loaded.service.fail_all(reason)
            self.loaded, self.is_unloading = None, True
            self._must_unload.set()

    async def _live(self) -> None:
        self.failure, has_loaded = None, False
        try:
            async with AsyncExitStack() as stack:
                stack.callback(self._leave_pool)
                service = await self._open(stack)
                has_loaded = True
                await self._wait_for_the_end(service)
        except UnwantedError:
            logger.info("not loading %s: no request waits for it any more", self.entry.names[0])
        except Exception as error:
            self.failure = error
            self._retry_time = time.monotonic() + (RETRY_SECONDS * (not has_loaded) if self.reloads else math.inf)
            if self.reloads:
                trace = None if isinstance(error, PacelineError) else error
                logger.error("%s has failed: %s", self.entry.names[0], first_line(error), exc_info=trace)
        finally:
            self._life, self.is_unloading = None, False
            self._must_unload.clear()
            self._wake()
            asyncio.get_running_loop().call_soon(gc.collect)  # The collector cannot know how large a tokenizer is.

    async def _open(self, stack: AsyncExitStack) -> Service:
        started = time.monotonic()
        async with self._pool.admission(lambda: self.num_open_requests > 0) as make_room:
            self.loaded = await stack.enter_async_context(self._opener(self._metrics, make_room))
            self._pool.residents.append(self)
        if self.reloads:
            logger.info("loaded %s in %.1f s", self.entry.names[0], time.monotonic() - started)
        self._max_model_len = self.loaded.service.max_model_len
        self._num_loads += 1
        self._note_use()
        self._wake()
        return self.loaded.service

    async def _wait_for_the_end(self, service: Service) -> None:
        """Returns when the model is to be unloaded, and raises if it fails."""
        failing = asyncio.create_task(service.wait_for_failure())
        unloading = asyncio.create_task(self._must_unload.wait())
        try:
            await asyncio.wait([failing, unloading], return_when=asyncio.FIRST_COMPLETED)
            if failing.done():
                raise PacelineError(failing.result().last_words)
        finally:
            self.loaded, self.is_unloading = None, True
            failing.cancel()
            unloading.cancel()

    def _leave_pool(self) -> None:
        if self in self._pool.residents:
            self._pool.residents.remove(self)
            self._pool.note_change()

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
