"""Drives an engine on a thread of its own. The server uses this, since its event loop must never wait for a step."""

import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue

from paceline.engine.engine import Engine
from paceline.engine.outputs import RequestOutput
from paceline.engine.request import Request
from paceline.engine.text_engine import TextEngine

_Change = tuple[Callable[[Request], None], Sequence[Request]]


class EngineThread:
    """Steps the engine while it has work, and adds and removes requests between steps.

    The callbacks run on the engine's thread. After an exception the thread ends, since the engine's state is in doubt.
    """

    def __init__(
        self,
        engine: Engine,
        text_engine: TextEngine,
        on_outputs: Callable[[list[RequestOutput]], object],
        on_failure: Callable[[BaseException], object],
    ) -> None:
        self._engine = engine
        self._text_engine = text_engine
        self._on_outputs = on_outputs
        self._on_failure = on_failure
        self._changes: SimpleQueue[_Change | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="paceline-engine", daemon=True)
        self._thread.start()

    def add(self, requests: Sequence[Request]) -> None:
        self._put((self._text_engine.add, requests))

    def remove(self, requests: Sequence[Request]) -> None:
        self._put((self._text_engine.remove, requests))

    def stop(self) -> None:
        """Ends the thread, once the current step is done."""
        self._put(None)
        self._thread.join()

    def _put(self, change: _Change | None) -> None:
        self._changes.put(change)
        self._engine.aux_workload.wake()

    def _run(self) -> None:
        try:
            while self._apply_changes():
                if outputs := self._text_engine.step():
                    self._on_outputs(outputs)
        except BaseException as error:  # a panic in a Rust library is no Exception
            self._on_failure(error)
        finally:
            self._engine.aux_workload.close()

    def _apply_changes(self) -> bool:
        """Applies the queued changes, and sleeps while there is no work. Returns False once `stop` was called."""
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
