"""Steps an engine on behalf of callers that each wait for their own requests, from one thread or several."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import closing

from paceline.engine.engine import Engine
from paceline.engine.outputs import RequestOutput
from paceline.engine.request import Request
from paceline.engine.results import Result, join_result
from paceline.errors import PacelineError

_INTERRUPTED = "the engine was interrupted in the middle of a step; send the request again"


class SyncEngine:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._lock = threading.Lock()
        self._is_closed = False
        self._open: dict[int, tuple[Request, deque[RequestOutput]]] = {}
        self._arrivals: deque[tuple[Request, deque[RequestOutput]]] = deque()
        self._departures: deque[Request] = deque()

    def run(self, sequences: Iterable[Request]) -> Generator[RequestOutput, None, None]:
        """Yields the sequences' updates as they come. Closing the generator aborts what is unfinished."""
        inbox: deque[RequestOutput] = deque()
        unfinished = {sequence.request_id: sequence for sequence in sequences}
        self._arrivals.extend((sequence, inbox) for sequence in unfinished.values())
        try:
            while unfinished:
                # The lock is not fair, so a caller whose news has come must not have to win it.
                while not inbox:
                    if self._lock.acquire(timeout=0.005):
                        try:
                            self._step()
                        finally:
                            self._lock.release()
                update = inbox.popleft()
                if update.is_last:
                    del unfinished[update.request_id]
                yield update
        finally:
            # The garbage collector may close a generator in the middle of a step; then the next step clears up.
            self._departures.extend(unfinished.values())
            if self._lock.acquire(blocking=False):
                try:
                    self._take_changes()
                finally:
                    self._lock.release()

    def complete(self, requests: list[list[Request]]) -> Generator[tuple[int, Result | PacelineError], None, None]:
        """Runs requests, each a list of choices, and yields each one's index and outcome as soon as it has one."""
        prompts = [list(choices[0].tokens) for choices in requests]
        places = {sequence.request_id: index for index, choices in enumerate(requests) for sequence in choices}
        news: dict[int, list[RequestOutput]] = {request_id: [] for request_id in places}
        unfinished = [len(choices) for choices in requests]
        with closing(self.run(sequence for choices in requests for sequence in choices)) as updates:
            for update in updates:
                news[update.request_id].append(update)
                index = places[update.request_id]
                unfinished[index] -= update.is_last
                if unfinished[index] == 0:
                    told = [news.pop(sequence.request_id) for sequence in requests[index]]
                    error = next((choice[-1].error for choice in told if choice[-1].error), None)
                    yield index, PacelineError(error) if error else join_result(prompts[index], told)

    def results(self, requests: list[list[Request]], on_result: Callable[[], object] = lambda: None) -> list[Result]:
        """In the order of the requests. The first failure is raised, and aborts the rest."""
        results: dict[int, Result] = {}
        with closing(self.complete(requests)) as outcomes:
            for index, outcome in outcomes:
                if isinstance(outcome, PacelineError):
                    raise outcome
                results[index] = outcome
                on_result()
        return [results[index] for index in range(len(requests))]

    def close(self) -> None:
        """Waits for another thread's step. No later one begins, since what it needs is about to go."""
        self._is_closed = True
        with self._lock:
            pass

    def _take_changes(self) -> None:
        departures = [self._departures.popleft() for _ in range(len(self._departures))]
        while self._arrivals:
            sequence, inbox = self._arrivals.popleft()
            self._open[sequence.request_id] = sequence, inbox
            self._engine.add(sequence)
        for sequence in departures:
            self._open.pop(sequence.request_id, None)
            self._engine.remove(sequence)

    def _step(self) -> None:
        if self._is_closed:
            raise PacelineError("the model was closed before the answer was finished")
        self._take_changes()
        try:
            for update in self._engine.step():
                self._open[update.request_id][1].append(update)
                if update.is_last:
                    del self._open[update.request_id]
        except BaseException:
            # Half a step may have lost any request's tokens, so none goes on as if nothing had happened.
            for sequence, inbox in self._open.values():
                self._engine.remove(sequence)
                inbox.append(sequence.fault(_INTERRUPTED))
            self._open.clear()
            raise
