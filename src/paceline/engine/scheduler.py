"""Chooses each step's rows and finds pages for them: first come, first served."""

from collections import deque
from collections.abc import Callable

from paceline.engine.aux_workload import Demand
from paceline.engine.request import Request, ScheduledRequest
from paceline.errors import FileError
from paceline.kv_cache.manager import KvCacheManager
from paceline.spec_decode.tree import TokenTree

_HORIZON = 512  # tokens that an answer with a distant limit is expected to run for


class Scheduler:
    def __init__(
        self,
        kv_manager: KvCacheManager,
        *,
        max_num_seqs: int,
        max_num_batched_tokens: int,
        on_preempt: Callable[[Request], None],
    ) -> None:
        self.max_num_batched_tokens = max_num_batched_tokens
        self.preemptions = 0
        self.failures: list[tuple[Request, str]] = []  # taken out of the queue, and not yet told
        self._kv_manager = kv_manager
        self.max_num_seqs = min(max_num_seqs, max_num_batched_tokens)
        self._on_preempt = on_preempt
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []  # oldest first

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def concurrency(self) -> int:
        """How many requests will decode together once their prompts are read."""
        if self._waiting and self._missing_pages(self._waiting[0]) <= self._kv_manager.memory.pool.available:
            return min(len(self._running) + len(self._waiting), self.max_num_seqs)
        return len(self._running)

    @property
    def demand(self) -> Demand:
        decoding = sum(
            len(one.tokens) > one.prompt_length and one.kv.computed >= len(one.tokens) - 1 for one in self._running
        )
        pages = sum(map(self._missing_pages, self._running))
        may_admit = bool(self._waiting) and len(self._running) < self.max_num_seqs
        next_pages = self._missing_pages(self._waiting[0]) if may_admit else 0
        return Demand(decoding, may_admit or decoding < len(self._running), pages + next_pages)

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    def remove(self, request: Request) -> None:
        if request in self._running:
            self._running.remove(request)
        elif request in self._waiting:
            self._waiting.remove(request)
        self._kv_manager.release(request.kv)

    def schedule(self, rows: int) -> list[ScheduledRequest]:
        batch: list[ScheduledRequest] = []
        while rows > 0 and (request := self._next_in_line(len(batch))):
            try:
                if not (self._make_room(request) if len(batch) < len(self._running) else self._admit(request)):
                    break
            except FileError as error:
                self.remove(request)
                self.failures.append((request, str(error)))
                continue
            start, end = request.kv.computed, request.chunk_end(rows)
            samples = end == len(request.tokens)
            selection = request.view.select(request.kv, end, samples=samples)
            checked = range(0) if selection.kind == "partial" else request.checkable(end)
            batch.append(ScheduledRequest(request, start, end, samples, selection, request.unscored(end), checked))
            rows -= end - start
        return batch

    def attach_draft(self, work: ScheduledRequest, draft: TokenTree) -> None:
        """Cuts the draft to the pages that are to be had: nothing is preempted for a guess."""
        kv, allocator = work.request.kv, self._kv_manager.allocator_of(work.request.kv)
        work.draft = TokenTree(draft.nodes[: allocator.room(kv) - work.end])
        allocator.resize(kv, work.end + len(work.draft))

    def settle(self, work: ScheduledRequest, computed: int) -> None:
        """After a step: returns the pages of rejected drafts, and shares the full ones."""
        request, kv = work.request, work.request.kv
        request.view.advance(kv, work.selection, computed, work.chosen)
        self._kv_manager.allocator_of(kv).resize(kv, max(computed, len(request.tokens) - 1))
        self._kv_manager.publish(kv, request.tokens)

    def _next_in_line(self, scheduled: int) -> Request | None:
        if scheduled < len(self._running):
            return self._running[scheduled]
        return self._waiting[0] if self._waiting and len(self._running) < self.max_num_seqs else None

    def _missing_pages(self, request: Request) -> int:
        return self._kv_manager.missing_pages(request.kv, len(request.tokens), _expected_tokens(request))

    def _admit(self, request: Request) -> bool:
        if not self._kv_manager.admit(request.kv, request.tokens, request.first_needed, _expected_tokens(request)):
            return False
        request.view.restart()
        if request.cached_tokens is None:
            request.cached_tokens = request.kv.computed
        self._running.append(self._waiting.popleft())
        return True

    def _make_room(self, request: Request) -> bool:
        """Preempts the youngest until the sequence's tokens fit. False if that was the sequence itself."""
        while not self._kv_manager.reserve(request.kv, len(request.tokens)):
            youngest = self._running.pop()
            self._kv_manager.release(youngest.kv)
            self._waiting.appendleft(youngest)
            self.preemptions += 1
            self._on_preempt(youngest)
            if youngest is request:
                return False
        return True


def _expected_tokens(request: Request) -> int:
    return min(max(request.output_state.remaining - 1, 0), _HORIZON)
