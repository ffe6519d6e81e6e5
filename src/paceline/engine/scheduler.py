"""The first stage of a step: chooses the tokens to compute and finds pages for them, first come, first served."""

from collections import deque
from collections.abc import Iterable

from paceline.backends.segments import PAGE_TOKENS, ints
from paceline.engine.aux_workload import AuxBatch, Demand
from paceline.engine.batch import Batch
from paceline.engine.request import Request
from paceline.errors import FileError
from paceline.kv_cache.manager import KvCacheManager
from paceline.kv_cache.partial.protocol import KvSelection

# An answer is expected to end within this many tokens, however high its max_tokens. That decides whether to offload it.
_EXPECTED_ANSWER_TOKENS = 512


class Scheduler:
    """Keeps the waiting and the running requests.

    Prefill and decoding are not told apart: a request gets a row for each token that has no KV yet, as far as the
    step's budget goes. When pages run out, the youngest request is preempted, and is computed again later.
    """

    def __init__(self, kv_manager: KvCacheManager, *, max_num_seqs: int, max_num_batched_tokens: int) -> None:
        self.max_num_batched_tokens = max_num_batched_tokens
        self.max_num_seqs = min(max_num_seqs, max_num_batched_tokens)
        self.preemptions = 0
        self._kv_manager = kv_manager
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
        """The number of requests that will decode together once their prefill is done."""
        if self._waiting and self._missing_pages(self._waiting[0]) <= self._kv_manager.memory.pool.available:
            return min(len(self._running) + len(self._waiting), self.max_num_seqs)
        return len(self._running)

    @property
    def demand(self) -> Demand:
        num_decoding = sum(request.is_decoding for request in self._running)
        num_pages = sum(map(self._missing_pages, self._running))
        if admissible := self._next_to_admit():
            num_pages += self._missing_pages(admissible)
        return Demand(num_decoding, admissible is not None or num_decoding < len(self._running), num_pages)

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    def remove(self, request: Request) -> None:
        if request in self._running:
            self._running.remove(request)
        elif request in self._waiting:
            self._waiting.remove(request)
        self._kv_manager.release(request.kv)

    def schedule(self, aux_batch: AuxBatch) -> Batch:
        """Spends the step's rows on the running requests, oldest first, and then on those that can be admitted."""
        num_rows_left = min(self.max_num_batched_tokens, aux_batch.max_request_rows)
        starts: list[int] = []
        ends: list[int] = []
        selections: dict[int, KvSelection] = {}
        prompt_logprob_positions: dict[int, range] = {}
        preempted: list[Request] = []
        failed: dict[Request, str] = {}
        while num_rows_left > 0:
            index = len(starts)
            is_running = index < len(self._running)
            request = self._running[index] if is_running else self._next_to_admit()
            if request is None:
                break
            kv, num_tokens = request.kv, len(request.tokens)
            has_a_slot = num_tokens <= len(kv.pages) * PAGE_TOKENS and not (kv.ring or kv.window)
            if has_a_slot and kv.computed == num_tokens - 1 and request.view.is_trivial:
                # Most requests in most steps come this way, which does the same as the rest of the loop.
                starts.append(kv.computed)
                ends.append(num_tokens)
                num_rows_left -= 1
                continue
            try:
                has_pages = self._reserve_or_preempt(request, preempted) if is_running else self._admit(request)
            except FileError as error:
                self.remove(request)
                failed[request] = str(error)
                continue
            if not has_pages:
                break
            allocator = self._kv_manager.memory
            max_rows = allocator.extend_window(kv, min(kv.computed + num_rows_left, num_tokens)) - kv.computed
            end = request.view.chunk_end(kv, num_tokens, max_rows)
            allocator.plan_pass(kv, end)
            starts.append(kv.computed)
            ends.append(end)
            num_rows_left -= end - kv.computed + (len(request.unconfirmed) if end == num_tokens else 0)
            if kv.is_offloaded or not request.view.is_trivial:
                selections[index] = request.view.select(kv, end, num_tokens)
            if positions := request.missing_prompt_logprobs(end):
                prompt_logprob_positions[index] = positions
        requests = self._running[: len(starts)]
        return Batch(
            requests=requests,
            starts=ints(starts),
            ends=ints(ends),
            samples_token=ints([len(request.tokens) for request in requests]) == ends,
            selections=selections,
            prompt_logprob_positions=prompt_logprob_positions,
            aux_segments=aux_batch.segments,
            num_spare_rows=max(num_rows_left, 0),
            concurrency=self.concurrency,
            preempted=preempted,
            failed=failed,
        )

    def finish_step(self, requests: Iterable[Request]) -> None:
        """Settles the pages of requests that were in the step, once their tokens are committed."""
        for request in requests:
            self._kv_manager.finish_step(request.kv, request.tokens)

    def _next_to_admit(self) -> Request | None:
        return self._waiting[0] if self._waiting and len(self._running) < self.max_num_seqs else None

    def _missing_pages(self, request: Request) -> int:
        return self._kv_manager.missing_pages(request.kv, len(request.tokens), _expected_growth(request))

    def _admit(self, request: Request) -> bool:
        if not self._kv_manager.admit(request.kv, request.tokens, request.first_uncached, _expected_growth(request)):
            return False
        request.view.restart()
        if request.num_cached_tokens is None:
            request.num_cached_tokens = request.kv.computed
        self._running.append(self._waiting.popleft())
        return True

    def _reserve_or_preempt(self, request: Request, preempted: list[Request]) -> bool:
        """Preempts the youngest requests until this one's tokens fit. Returns False if it was preempted itself."""
        while not self._kv_manager.reserve(request.kv, len(request.tokens)):
            youngest = self._running.pop()
            if youngest.held_sources:  # Prefilling them would make their KV exact, but would not confirm them.
                youngest.take_back_held()
            self._kv_manager.release(youngest.kv)
            self._waiting.appendleft(youngest)
            self.preemptions += 1
            preempted.append(youngest)
            if youngest is request:
                return False
        return True


def _expected_growth(request: Request) -> int:
    """The further tokens that are likely to need KV. An answer's last token needs none."""
    return min(max(request.remaining - 1, 0), _EXPECTED_ANSWER_TOKENS)
