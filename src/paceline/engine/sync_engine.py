"""Drives an engine from the threads of its callers. The Python API and the command line use this."""

import gc
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import islice

from paceline.engine.outputs import RequestOutput, engine_error
from paceline.engine.request import Request
from paceline.engine.results import Result, join_result
from paceline.engine.text_engine import TextEngine
from paceline.errors import PacelineError
from paceline.utils.interrupts import deferring_interrupts

_OBJECTS_PER_COLLECTION = 100_000
_INTERRUPTED = "the engine was interrupted in the middle of a step; send the request again"

_Inbox = deque[RequestOutput]


class SyncEngine:
    """Has no thread of its own. A caller that waits for an output runs a step, for the requests of all callers."""

    def __init__(self, engine: TextEngine) -> None:
        self._engine = engine
        self._lock = threading.Lock()
        self._is_closed = False
        self._active: dict[int, tuple[Request, _Inbox]] = {}
        # Any thread may append to these. Only the thread that holds the lock applies them to the engine.
        self._added: deque[tuple[Request, _Inbox]] = deque()
        self._aborted: deque[Request] = deque()

    def run(
        self, requests: Iterable[Request], max_unfinished: int = sys.maxsize
    ) -> Generator[RequestOutput, None, None]:
        """Yields the requests' outputs as they come. Closing the generator aborts the unfinished requests.

        No more than `max_unfinished` requests are taken from `requests` before they are finished.
        """
        inbox: _Inbox = deque()
        unfinished: dict[int, Request] = {}
        pending = _as_one_caller(requests)
        try:
            while True:
                taken = list(islice(pending, max_unfinished - len(unfinished)))
                unfinished |= {request.request_id: request for request in taken}
                self._added.extend([(request, inbox) for request in taken])
                if not unfinished:
                    return
                # The lock is not fair, so a caller whose output has arrived must not have to win it.
                while not inbox:
                    if self._lock.acquire(timeout=0.005):
                        try:
                            with deferring_interrupts():
                                self._step()
                        finally:
                            self._lock.release()
                output = inbox.popleft()
                if output.is_last:
                    del unfinished[output.request_id]
                yield output
        finally:
            # The garbage collector may close a generator in the middle of a step. The next step then cleans up.
            self._aborted.extend(unfinished.values())
            if self._lock.acquire(blocking=False):
                try:
                    with deferring_interrupts():
                        self._apply_changes()
                finally:
                    self._lock.release()

    def complete(self, prompts: list[list[Request]]) -> Generator[tuple[int, Result | PacelineError], None, None]:
        """Runs prompts, each given as the requests of its `n` choices. Yields (index, outcome) as each one ends."""
        prompt_token_ids = [list(choices[0].tokens) for choices in prompts]
        with closing(self.outputs_by_prompt(prompts)) as outcomes:
            for index, outcome in outcomes:
                yield (
                    index,
                    outcome if isinstance(outcome, PacelineError) else join_result(prompt_token_ids[index], outcome),
                )

    def outputs_by_prompt(
        self, prompts: Iterable[list[Request]], max_unfinished: int = sys.maxsize
    ) -> Generator[tuple[int, list[list[RequestOutput]] | PacelineError], None, None]:
        """As `complete`, but an outcome has the outputs of each choice. `max_unfinished` is as in `run`."""
        places: dict[int, tuple[int, int]] = {}  # each unfinished request's prompt and choice
        received: dict[int, list[list[RequestOutput]]] = {}
        num_unfinished: dict[int, int] = {}

        def requests() -> Iterator[Request]:
            for index, choices in enumerate(prompts):
                received[index] = [[] for _ in choices]
                num_unfinished[index] = len(choices)
                places.update({request.request_id: (index, choice) for choice, request in enumerate(choices)})
                yield from choices

        with closing(self.run(requests(), max_unfinished)) as outputs:
            for output in outputs:
                index, choice = places.pop(output.request_id) if output.is_last else places[output.request_id]
                received[index][choice].append(output)
                num_unfinished[index] -= output.is_last
                if num_unfinished[index] == 0:
                    del num_unfinished[index]
                    by_choice = received.pop(index)
                    error = next((choice[-1].error for choice in by_choice if choice[-1].error), None)
                    yield index, PacelineError(error) if error else by_choice

    def results(self, prompts: list[list[Request]], on_result: Callable[[], object] = lambda: None) -> list[Result]:
        """Returns the results in the order of the prompts. The first failure is raised, and aborts the rest."""
        results: dict[int, Result] = {}
        with _rare_collections(), closing(self.complete(prompts)) as outcomes:
            for index, outcome in outcomes:
                if isinstance(outcome, PacelineError):
                    raise outcome
                results[index] = outcome
                on_result()
        return [results[index] for index in range(len(prompts))]

    def close(self) -> None:
        """Waits for a step on another thread to end, and lets no further step begin."""
        self._is_closed = True
        with self._lock:
            pass

    def _apply_changes(self) -> None:
        # The aborts are taken first: each request among them was added before, so it is added below at the latest.
        aborted = [self._aborted.popleft() for _ in range(len(self._aborted))]
        while self._added:
            request, inbox = self._added.popleft()
            self._active[request.request_id] = request, inbox
            self._engine.add(request)
        for request in aborted:
            self._active.pop(request.request_id, None)
            self._engine.remove(request)

    def _step(self) -> None:
        if self._is_closed:
            raise PacelineError("the model was closed before the answer was finished")
        self._apply_changes()
        try:
            for output in self._engine.step():
                _, inbox = self._active[output.request_id]
                inbox.append(output)
                if output.is_last:
                    del self._active[output.request_id]
        except BaseException:
            # An interrupted step may have lost tokens of any request, so every request fails.
            for request, inbox in self._active.values():
                self._engine.remove(request)
                inbox.append(engine_error(request.request_id, _INTERRUPTED))
            self._active.clear()
            raise


@contextmanager
def _rare_collections() -> Iterator[None]:
    """A large batch's outputs set off full collections, each of which walks all of torch and transformers."""
    usual, *older = gc.get_threshold()
    if not 0 < usual < _OBJECTS_PER_COLLECTION:  # It is off, or another thread has raised it and will put it back.
        yield
        return
    gc.set_threshold(_OBJECTS_PER_COLLECTION, *older)
    try:
        yield
    finally:
        gc.set_threshold(usual, *older)


def _as_one_caller(requests: Iterable[Request]) -> Iterator[Request]:
    caller_id = None
    for request in requests:
        request.caller_id = caller_id = request.caller_id if caller_id is None else caller_id
        yield request
