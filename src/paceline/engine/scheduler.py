"""Chooses each step's rows and finds pages for them: first come, first served."""

from collections import deque
from collections.abc import Callable

from paceline.engine.aux_workload import Demand
from paceline.engine.request import Sequence, Work
from paceline.errors import FileError
from paceline.kv_cache.manager import KvSpace
from paceline.spec_decode.tree import TokenTree

_HORIZON = 512  # tokens that an answer with a distant limit is expected to run for


class Scheduler:
    def __init__(
        self, space: KvSpace, *, max_sequences: int, max_rows: int, on_preempt: Callable[[Sequence], None]
    ) -> None:
        self.max_rows = max_rows
        self.preemptions = 0
        self.failures: list[tuple[Sequence, str]] = []  # taken out of the queue, and not yet told
        self._space = space
        self.max_sequences = min(max_sequences, max_rows)
        self._on_preempt = on_preempt
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []  # oldest first

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def concurrency(self) -> int:
        """How many requests will decode together once their prompts are read."""
        if self._waiting and self._missing_pages(self._waiting[0]) <= self._space.memory.pool.available:
            return min(len(self._running) + len(self._waiting), self.max_sequences)
        return len(self._running)

    @property
    def demand(self) -> Demand:
        decoding = sum(
            len(one.tokens) > one.prompt_length and one.kv.computed >= len(one.tokens) - 1 for one in self._running
        )
        pages = sum(map(self._missing_pages, self._running))
        may_admit = bool(self._waiting) and len(self._running) < self.max_sequences
        next_pages = self._missing_pages(self._waiting[0]) if may_admit else 0
        return Demand(decoding, may_admit or decoding < len(self._running), pages + next_pages)

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self._running:
            self._running.remove(sequence)
        elif sequence in self._waiting:
            self._waiting.remove(sequence)
        self._space.release(sequence.kv)

    def schedule(self, rows: int) -> list[Work]:
        batch: list[Work] = []
        while rows > 0 and (sequence := self._next_in_line(len(batch))):
            try:
                if not (self._make_room(sequence) if len(batch) < len(self._running) else self._admit(sequence)):
                    break
            except FileError as error:
                self.remove(sequence)
                self.failures.append((sequence, str(error)))
                continue
            start, end = sequence.kv.computed, sequence.chunk_end(rows)
            samples = end == len(sequence.tokens)
            sight = sequence.view.sight(sequence.kv, end, samples=samples)
            checked = range(0) if sight.kind == "partial" else sequence.checkable(end)
            batch.append(Work(sequence, start, end, samples, sight, sequence.unscored(end), checked))
            rows -= end - start
        return batch

    def attach_draft(self, work: Work, draft: TokenTree) -> None:
        """Cuts the draft to the pages that are to be had: nothing is preempted for a guess."""
        kv, pager = work.sequence.kv, self._space.pager_of(work.sequence.kv)
        work.draft = TokenTree(draft.nodes[: pager.room(kv) - work.end])
        pager.resize(kv, work.end + len(work.draft))

    def settle(self, work: Work, computed: int) -> None:
        """After a step: returns the pages of rejected drafts, and shares the full ones."""
        sequence, kv = work.sequence, work.sequence.kv
        sequence.view.advance(kv, work.sight, computed, work.chosen)
        self._space.pager_of(kv).resize(kv, max(computed, len(sequence.tokens) - 1))
        self._space.publish(kv, sequence.tokens)

    def _next_in_line(self, scheduled: int) -> Sequence | None:
        if scheduled < len(self._running):
            return self._running[scheduled]
        return self._waiting[0] if self._waiting and len(self._running) < self.max_sequences else None

    def _missing_pages(self, sequence: Sequence) -> int:
        return self._space.missing_pages(sequence.kv, len(sequence.tokens), _expected_tokens(sequence))

    def _admit(self, sequence: Sequence) -> bool:
        if not self._space.admit(sequence.kv, sequence.tokens, sequence.first_needed, _expected_tokens(sequence)):
            return False
        sequence.view.restart()
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.kv.computed
        self._running.append(self._waiting.popleft())
        return True

    def _make_room(self, sequence: Sequence) -> bool:
        """Preempts the youngest until the sequence's tokens fit. False if that was the sequence itself."""
        while not self._space.reserve(sequence.kv, len(sequence.tokens)):
            youngest = self._running.pop()
            self._space.release(youngest.kv)
            self._waiting.appendleft(youngest)
            self.preemptions += 1
            self._on_preempt(youngest)
            if youngest is sequence:
                return False
        return True


def _expected_tokens(sequence: Sequence) -> int:
    return min(max(sequence.answer.remaining - 1, 0), _HORIZON)
