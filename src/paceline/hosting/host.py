"""Steps an engine, and obeys the client at the other end of a channel."""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue

from paceline.build import Runtime
from paceline.engine.request import Request
from paceline.engine.request_spec import RequestSpec
from paceline.errors import ModelError, PacelineError
from paceline.hosting.channel import Channel
from paceline.hosting.messages import Add, AskForStats, EngineStats, Failed, NotAdded, Remove, UseDrafters
from paceline.hosting.stats import read_stats

_RANK_CHECK_SECONDS = 0.1

logger = logging.getLogger("paceline")


class EngineHost:
    """Another thread reads the channel, so that the stepping thread only applies changes and sends outputs."""

    def __init__(self, runtime: Runtime, channel: Channel) -> None:
        self._runtime = runtime
        self._engine = runtime.engine
        self._channel = channel
        self._changes: SimpleQueue[Callable[[], None] | None] = SimpleQueue()  # None ends `run`.
        self._requests: dict[int, Request] = {}
        self._compiler = ThreadPoolExecutor(1, "paceline-compile")
        self._compiling: set[Future[None]] = set()
        self._is_stopping = threading.Event()

    def run(self) -> None:
        """Returns once the client has closed the channel. After a failure it steps no more, but still answers."""
        reader = threading.Thread(target=self._read, name="paceline-channel", daemon=True)
        reader.start()
        if self._runtime.tp_group.shard.size > 1:
            threading.Thread(target=self._watch_ranks, name="paceline-ranks", daemon=True).start()
        try:
            while self._apply_changes():
                if output := self._engine.step():
                    self._channel.send(output)
        except BaseException as error:  # a panic in a Rust library is no Exception
            self._fail(error)
        finally:
            self._engine.aux_workload.close()
        reader.join()

    def _apply_changes(self) -> bool:
        """Applies the queued changes, and sleeps while there is no work. Returns False if it is time to stop."""
        scheduler = self._engine.scheduler
        while True:
            while not self._changes.empty():
                if (change := self._changes.get()) is None:
                    return False
                change()
            num_unfinished = scheduler.running + scheduler.waiting
            if len(self._requests) > 2 * num_unfinished:  # Looking for the finished ones in each step would cost more.
                self._requests = {id_: request for id_, request in self._requests.items() if not request.is_removed}
            if num_unfinished or self._engine.aux_workload.wait():
                return True

    def _add(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self._requests[request.request_id] = request
            self._engine.add(request)

    def _remove(self, request_ids: Sequence[int]) -> None:
        for request_id in request_ids:
            if (request := self._requests.pop(request_id, None)) and not request.is_removed:
                self._engine.remove(request)

    def _queue(self, change: Callable[[], None] | None) -> None:
        self._changes.put(change)
        self._engine.aux_workload.wake()

    def _read(self) -> None:
        try:
            while (message := self._channel.receive()) is not None:
                self._obey(message)
        except BaseException as error:
            self._fail(error)
        finally:
            self._is_stopping.set()
            self._compiler.shutdown(wait=False, cancel_futures=True)
            self._queue(None)

    def _obey(self, message: object) -> None:
        match message:
            case Add(specs) if specs[0].grammar:  # Compiling may take seconds, for which no other message may wait.
                job = self._compiler.submit(self._make_requests, specs)
                self._compiling.add(job)
                job.add_done_callback(self._compiling.discard)
            case Add(specs):
                self._make_requests(specs)
            case Remove(request_ids):
                remove = partial(self._remove, request_ids)
                for job in self._compiling.copy():  # It may be about to add these very requests.
                    job.add_done_callback(lambda _: self._queue(remove))
                self._queue(remove)
            case UseDrafters(addresses) if self._runtime.remote:  # The engine may hold the clients' lock for a while.
                self._compiler.submit(self._runtime.remote.clients.update_addresses, addresses)
            case AskForStats():
                self._channel.send(self._stats())

    def _stats(self) -> EngineStats:
        try:
            return read_stats(self._runtime)
        except Exception:  # A scrape must not be able to end the engine.
            logger.exception("the engine's metrics could not be read")
            return EngineStats()

    def _make_requests(self, specs: Sequence[RequestSpec]) -> None:
        try:
            requests = self._runtime.input_processor.requests_for(specs)
        except BaseException:
            logger.exception("a request could not be added to the engine")
            self._channel.send(NotAdded([spec.request_id for spec in specs]))
        else:
            self._queue(partial(self._add, requests))

    def _watch_ranks(self) -> None:
        """The engine would not notice a lost rank while it is idle, nor while it waits for NCCL."""
        while not self._is_stopping.wait(_RANK_CHECK_SECONDS) and not self._reports_lost_rank():
            pass

    def _reports_lost_rank(self) -> bool:
        try:
            self._runtime.tp_group.check()
        except ModelError as error:
            self._channel.send(Failed(str(error), str(error)))
            return True
        return False

    def _fail(self, error: BaseException) -> None:
        if isinstance(error, PacelineError):
            logger.error("the engine failed: %s", error)
        else:
            logger.error("the engine failed", exc_info=error)
        if not self._reports_lost_rank():
            self._channel.send(Failed())
