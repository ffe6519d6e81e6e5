"""The first stage of a step: chooses the tokens to compute and finds pages for them.

Seats and rows are shared between callers. A caller is one HTTP request or one call of the Python API, however many
prompts and choices it has. Within a caller, requests are served in order.
"""

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from paceline.backends.segments import PAGE_TOKENS, ints
from paceline.engine.aux_workload import AuxBatch, Demand
from paceline.engine.batch import Batch
from paceline.engine.request import Request
from paceline.errors import FileError
from paceline.kv_cache.manager import KvCacheManager
from paceline.kv_cache.partial.protocol import KvSelection

# An answer is expected to end within this many tokens, however high its max_tokens. That decides whether to offload it.
_EXPECTED_ANSWER_TOKENS = 512
_PAGES_WORTH_WAITING_FOR = 4


@dataclass
class _Step:
    """The fields of a `Batch`, while it is being filled."""

    num_rows_left: int
    requests: list[Request] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    selections: dict[int, KvSelection] = field(default_factory=dict)
    prompt_logprob_positions: dict[int, range] = field(default_factory=dict)
    preempted: list[Request] = field(default_factory=list)
    failed: dict[Request, str] = field(default_factory=dict)


class Scheduler:
    """Keeps the waiting and the running requests.

    Decoding requests get their rows first, and prompts share the rest. When pages run out, the youngest request is
    preempted, and is computed again later.
    """

    def __init__(
        self, kv_manager: KvCacheManager, *, max_num_seqs: int, max_num_batched_tokens: int, shared_prefill_rows: int
    ) -> None:
        """A prompt gets no more than `shared_prefill_rows` in a step that another caller is waiting for."""
        self.max_num_batched_tokens = max_num_batched_tokens
        self.max_num_seqs = min(max_num_seqs, max_num_batched_tokens)
        self.preemptions = 0
        self.waiting = 0
        self._shared_prefill_rows = shared_prefill_rows
        self._kv_manager = kv_manager
        self._queues: dict[int, deque[Request]] = {}  # the waiting requests, by caller
        self._running: list[Request] = []  # oldest first
        self._seats: Counter[int] = Counter()  # the number of running requests, by caller
        self._lacked_pages: int | None = None  # the id of the request that the last step could not admit

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def concurrency(self) -> int:
        """The number of requests that will decode together once their prefill is done."""
        if (admissible := self._next_to_admit()) and self._missing_pages(admissible) <= self._available_pages:
            return min(len(self._running) + self.waiting, self.max_num_seqs)
        return len(self._running)

    @property
    def demand(self) -> Demand:
        num_decoding = sum(request.is_decoding for request in self._running)
        num_pages = sum(map(self._missing_pages, self._running))
        if admissible := self._next_to_admit():
            num_pages += self._missing_pages(admissible)
        return Demand(num_decoding, admissible is not None or num_decoding < len(self._running), num_pages)

    def add(self, request: Request) -> None:
        self._queues.setdefault(request.caller_id, deque()).append(request)
        self.waiting += 1

    def remove(self, request: Request) -> None:
        if request in self._running:
            self._unseat(request)
        elif request in self._queues.get(request.caller_id, ()):
            self._dequeue(request)
        self._kv_manager.release(request.kv)

    def schedule(self, aux_batch: AuxBatch) -> Batch:
        step = _Step(min(self.max_num_batched_tokens, aux_batch.max_request_rows))
        if self._queues and step.num_rows_left:
            self._make_room_for_new_caller(step)
        prefilling = self._schedule_decoding(step)
        if step.num_rows_left > 0 and (prefilling or self._queues):
            self._schedule_prompts(step, prefilling)
        return Batch(
            requests=step.requests,
            starts=ints(step.starts),
            ends=ints(step.ends),
            samples_token=ints([len(request.tokens) for request in step.requests]) == step.ends,
            selections=step.selections,
            prompt_logprob_positions=step.prompt_logprob_positions,
            aux_segments=aux_batch.segments,
            num_spare_rows=max(step.num_rows_left, 0),
            concurrency=self.concurrency,
            preempted=step.preempted,
            failed=step.failed,
        )

    def finish_step(self, requests: Iterable[Request]) -> None:
        """Settles the pages of requests that were in the step, once their tokens are committed."""
        for request in requests:
            self._kv_manager.finish_step(request.kv, request.tokens)

    def _make_room_for_new_caller(self, step: _Step) -> None:
        """A caller with no seat takes one, and its pages, from the caller that has the most."""
        newcomer = self._next_in_line()
        lacks_pages = (
            newcomer.request_id == self._lacked_pages and self._missing_pages(newcomer) > self._available_pages
        )
        is_blocked = len(self._running) >= self.max_num_seqs or lacks_pages
        if is_blocked and self._running and newcomer.caller_id not in self._seats:
            ((widest, num_seats),) = self._seats.most_common(1)
            if num_seats > 1:
                self._preempt(step, next(one for one in reversed(self._running) if one.caller_id == widest))

    def _schedule_decoding(self, step: _Step) -> list[Request]:
        """Finds pages for the running requests, and rows for those past their prefill. Returns the others."""
        prefilling = []
        for request in list(self._running):
            kv, num_tokens = request.kv, len(request.tokens)
            if step.num_rows_left <= 0 or not kv.pages:  # One that has no pages has just been preempted.
                break
            has_a_slot = num_tokens <= len(kv.pages) * PAGE_TOKENS and not (kv.ring or kv.window)
            if has_a_slot and kv.computed == num_tokens - 1 and request.view.is_trivial and not request.is_prefilling:
                # Most requests in most steps come this way, which does the same as `_schedule_rows`.
                step.requests.append(request)
                step.starts.append(kv.computed)
                step.ends.append(num_tokens)
                step.num_rows_left -= 1
            elif not self._reserve_or_preempt(step, request):
                continue
            elif request.is_prefilling:
                prefilling.append(request)
            else:
                self._schedule_rows(step, request, step.num_rows_left)
        return prefilling

    def _schedule_prompts(self, step: _Step, prefilling: list[Request]) -> None:
        """The oldest prompt keeps half of the rows, so it cannot starve. Shorter ones of other callers get the rest."""
        if not prefilling:
            if (first := self._admit_next(step, prefilling)) is None:
                return
            prefilling = [first]
        oldest, *unserved = prefilling
        others_wait = any(request.caller_id != oldest.caller_id for request in step.requests)

        heads = [queue[0] for queue in self._queues.values()] if len(self._running) < self.max_num_seqs else []
        rivals = [request for request in unserved + heads if request.caller_id != oldest.caller_id]
        num_rows_before, num_kept_rows = step.num_rows_left, -(-step.num_rows_left // 2)
        for request in sorted(rivals, key=self._num_to_prefill):
            if step.num_rows_left <= num_kept_rows or self._num_to_prefill(request) >= self._num_to_prefill(oldest):
                break
            if request in unserved:
                unserved.remove(request)
            elif self._admit(step, request, prefilling):
                prefilling.append(request)
            else:
                continue
            self._schedule_rows(step, request, step.num_rows_left - num_kept_rows)
            others_wait = True

        max_rows = max(self._shared_prefill_rows, num_rows_before - step.num_rows_left)
        num_unused_rows = max(step.num_rows_left - max_rows, 0) if others_wait else 0
        self._schedule_rows(step, oldest, max(step.num_rows_left - num_unused_rows, 1))
        while step.num_rows_left > num_unused_rows:
            if unserved:
                following = unserved.pop(0)
            elif admitted := self._admit_next(step, prefilling):
                prefilling.append(following := admitted)
            else:
                break
            self._schedule_rows(step, following, step.num_rows_left - num_unused_rows)

    def _schedule_rows(self, step: _Step, request: Request, max_rows: int) -> None:
        kv, num_tokens, allocator = request.kv, len(request.tokens), self._kv_manager.memory
        max_rows = allocator.extend_window(kv, min(kv.computed + max_rows, num_tokens)) - kv.computed
        end = request.view.chunk_end(kv, num_tokens, max_rows)
        allocator.plan_pass(kv, end)
        if kv.is_offloaded or not request.view.is_trivial:
            step.selections[len(step.requests)] = request.view.select(kv, end, num_tokens)
        if positions := request.missing_prompt_logprobs(end):
            step.prompt_logprob_positions[len(step.requests)] = positions
        step.requests.append(request)
        step.starts.append(kv.computed)
        step.ends.append(end)
        step.num_rows_left -= end - kv.computed + (len(request.unconfirmed) if end == num_tokens else 0)
        request.is_prefilling &= end < num_tokens

    @property
    def _available_pages(self) -> int:
        return self._kv_manager.memory.pool.available

    def _next_in_line(self) -> Request:
        """The oldest waiting request of the callers that have the fewest seats."""
        heads = (queue[0] for queue in self._queues.values())
        return min(heads, key=lambda request: (self._seats[request.caller_id], request.request_id))

    def _next_to_admit(self) -> Request | None:
        return self._next_in_line() if self._queues and len(self._running) < self.max_num_seqs else None

    def _missing_pages(self, request: Request) -> int:
        return self._kv_manager.missing_pages(request.kv, len(request.tokens), _expected_growth(request))

    def _num_to_prefill(self, request: Request) -> int:
        if request.kv.pages:
            return len(request.tokens) - request.kv.computed
        if request.num_likely_cached is None:  # Hashing a long prompt in every step would be too slow.
            allocator = self._kv_manager.memory
            request.num_likely_cached = allocator.num_cached(request.kv.salt, request.tokens, request.first_uncached)
        return len(request.tokens) - request.num_likely_cached

    def _admit_next(self, step: _Step, prefilling: list[Request]) -> Request | None:
        """Nothing passes a request that waits for pages, or else a large one might wait for ever."""
        while request := self._next_to_admit():
            if self._admit(step, request, prefilling):
                return request
            if request not in step.failed:
                break
        return None

    def _admit(self, step: _Step, request: Request, prefilling: list[Request]) -> bool:
        if len(self._running) >= self.max_num_seqs or request in step.preempted:
            return False
        if self._kv_manager.memory.prefix_caching and any(_would_repeat(request, other) for other in prefilling):
            return False
        try:
            if not self._kv_manager.admit(
                request.kv, request.tokens, request.first_uncached, _expected_growth(request)
            ):
                self._lacked_pages = request.request_id
                return False
        except FileError as error:
            self._fail(step, request, error)
            return False
        self._lacked_pages = None
        self._dequeue(request)
        self._running.append(request)
        self._seats[request.caller_id] += 1
        request.start_prefill()
        return True

    def _reserve_or_preempt(self, step: _Step, request: Request) -> bool:
        """Preempts the youngest requests until this one's tokens fit. Returns False if it no longer runs itself."""
        try:
            while not self._kv_manager.reserve(request.kv, len(request.tokens)):
                self._preempt(step, youngest := self._running[-1])
                if youngest is request:
                    return False
        except FileError as error:
            self._fail(step, request, error)
            return False
        return True

    def _preempt(self, step: _Step, request: Request) -> None:
        if request.held_sources:  # Prefilling them would make their KV exact, but would not confirm them.
            request.take_back_held()
        self.remove(request)
        self._queues.setdefault(request.caller_id, deque()).appendleft(request)
        self.waiting += 1
        self.preemptions += 1
        step.preempted.append(request)

    def _fail(self, step: _Step, request: Request, error: FileError) -> None:
        self.remove(request)
        step.failed[request] = str(error)

    def _unseat(self, request: Request) -> None:
        self._running.remove(request)
        self._seats[request.caller_id] -= 1
        if not self._seats[request.caller_id]:
            del self._seats[request.caller_id]

    def _dequeue(self, request: Request) -> None:
        self._queues[request.caller_id].remove(request)
        self.waiting -= 1
        if not self._queues[request.caller_id]:
            del self._queues[request.caller_id]


def _expected_growth(request: Request) -> int:
    """The further tokens that are likely to need KV. An answer's last token needs none."""
    return min(max(request.remaining - 1, 0), _EXPECTED_ANSWER_TOKENS)


def _would_repeat(request: Request, other: Request) -> bool:
    """Whether `other` has yet to compute several pages that `request` could then take from the prefix cache."""
    end = (other.kv.computed // PAGE_TOKENS + _PAGES_WORTH_WAITING_FOR) * PAGE_TOKENS
    return (
        end <= min(request.first_uncached, len(other.tokens))
        and request.kv.salt == other.kv.salt
        and request.tokens[:end] == other.tokens[:end]
    )
