"""Steps an engine on a thread of its own, for callers that must never wait for it."""

import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue

from paceline.engine.engine import Engine
from paceline.engine.outputs import RequestOutput
from paceline.engine.request import Request

_Change = tuple[Callable[[Request], None], Sequence[Request]]


class EngineThread:
    """The callbacks run on the engine's thread. After a failure it steps no more, since its state is in doubt."""

    def __init__(
        self,
        engine: Engine,
        on_updates: Callable[[list[RequestOutput]], object],
        on_failure: Callable[[BaseException], object],
    ) -> None:
        self._engine = engine
        self._on_updates = on_updates
        self._on_failure = on_failure
        self._changes: SimpleQueue[_Change | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="paceline-engine", daemon=True)
        self._thread.start()

    def add(self, requests: Sequence[Request]) -> None:
        self._put((self._engine.add, requests))

    def remove(self, requests: Sequence[Request]) -> None:
        self._put((self._engine.remove, requests))

    def stop(self) -> None:
        """Waits for the current step."""
        self._put(None)
        self._thread.join()

    def _put(self, change: _Change | None) -> None:
        self._changes.put(change)
        self._engine.aux_workload.wake()

    def _run(self) -> None:
        try:
            while self._take_changes():
                if updates := self._engine.step():
                    self._on_updates(updates)
        except BaseException as error:  # a panic in a Rust library is no Exception
            self._on_failure(error)
        finally:
            self._engine.aux_workload.close()

    def _take_changes(self) -> bool:
        """Sleeps while there is no work. False when told to stop."""
        scheduler = self._engine.scheduler
        while True:
            while not self._changes.empty():
                if (change := self._changes.get()) is None:
                    return False
                apply, requests = change
                for request in requests:
                    apply(request)
            if scheduler.running or scheduler.waiting or self._engine.aux_workload.wait():
                return True
