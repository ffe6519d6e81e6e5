"""Steps an engine on a thread of its own, for callers that must never wait for it."""

import threading
from collections.abc import Callable
from collections.abc import Sequence as SequenceOf
from queue import SimpleQueue

from paceline.engine.engine import Engine
from paceline.engine.outputs import Update
from paceline.engine.request import Sequence

_Change = tuple[Callable[[Sequence], None], SequenceOf[Sequence]]


class EngineThread:
    """The callbacks run on the engine's thread. After a failure it steps no more, since its state is in doubt."""

    def __init__(
        self,
        engine: Engine,
        on_updates: Callable[[list[Update]], object],
        on_failure: Callable[[BaseException], object],
    ) -> None:
        self._engine = engine
        self._on_updates = on_updates
        self._on_failure = on_failure
        self._changes: SimpleQueue[_Change | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="paceline-engine", daemon=True)
        self._thread.start()

    def add(self, sequences: SequenceOf[Sequence]) -> None:
        self._put((self._engine.add, sequences))

    def remove(self, sequences: SequenceOf[Sequence]) -> None:
        self._put((self._engine.remove, sequences))

    def stop(self) -> None:
        """Waits for the current step."""
        self._put(None)
        self._thread.join()

    def _put(self, change: _Change | None) -> None:
        self._changes.put(change)
        self._engine.guest.wake()

    def _run(self) -> None:
        try:
            while self._take_changes():
                if updates := self._engine.step():
                    self._on_updates(updates)
        except BaseException as error:  # a panic in a Rust library is no Exception
            self._on_failure(error)
        finally:
            self._engine.guest.close()

    def _take_changes(self) -> bool:
        """Sleeps while there is no work. False when told to stop."""
        scheduler = self._engine.scheduler
        while True:
            while not self._changes.empty():
                if (change := self._changes.get()) is None:
                    return False
                apply, sequences = change
                for sequence in sequences:
                    apply(sequence)
            if scheduler.running or scheduler.waiting or self._engine.guest.wait():
                return True
