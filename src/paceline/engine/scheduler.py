"""Chooses the tokens that a step computes, and finds seats and pages for them.

Seats and rows are shared between callers. A caller is one HTTP request or one call of the Python API, however many
prompts and choices it has. Within a caller, requests are served in order.
"""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from paceline.backends.segments import PAGE_TOKENS, ints
from paceline.engine.aux_workload import AuxBatch, Demand
from paceline.engine.batch import Batch
from paceline.engine.request import NO_SEAT, Request
from paceline.errors import FileError
from paceline.kv_cache.manager import KvCacheManager
from paceline.kv_cache.partial.page_tables import point_table
from paceline.kv_cache.partial.protocol import KvSelection

# An answer is expected to end within this many tokens, however high its max_tokens. That decides whether to offload it.
_EXPECTED_ANSWER_TOKENS = 512
_PAGES_WORTH_WAITING_FOR = 4


@dataclass
class _Step:
    """The fields of a `Batch`, while it is being filled."""

    num_rows_left: int
    on_unseat: Callable[[Request], None]
    prompts: dict[Request, int] = field(default_factory=dict)  # with where their rows end
    decoding: list[Request] = field(default_factory=list)
    selections: dict[Request, KvSelection] = field(default_factory=dict)
    admitted: list[Request] = field(default_factory=list)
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
        self._free_seats = list(reversed(range(self.max_num_seqs)))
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
        num_pages = sum(max(self._missing_pages(request), 0) for request in self._running)
        if admissible := self._next_to_admit():
            num_pages += self._missing_pages(admissible)
        return Demand(num_decoding, admissible is not None or num_decoding < len(self._running), num_pages)

    def add(self, request: Request) -> None:
        self._queues.setdefault(request.caller_id, deque()).append(request)
        self.waiting += 1

    def remove(self, request: Request) -> None:
        if request.seat != NO_SEAT:
            self._kv_manager.settle(request.kv, request.tokens, keeps_slack=True)
            self._unseat(request)
        elif request in self._queues.get(request.caller_id, ()):
            self._dequeue(request)
        self._kv_manager.release(request.kv)

    def schedule(self, aux_batch: AuxBatch, max_nodes: int, on_unseat: Callable[[Request], None]) -> Batch | None:
        """Returns None if the step depends on tokens that the host has not read. It must read them, and ask again.

        Each decoding request gets slots for `max_nodes` where there are pages. `on_unseat` is called before a
        request loses its seat.
        """
        has_plenty = self._kv_manager.has_plenty(len(self._running))
        at_edge = [
            request
            for request in self._running
            if not has_plenty or len(request.tokens) + request.kv.pending + max_nodes > request.edge
        ]
        for request in at_edge:
            request.edge = 0
            self._kv_manager.settle(request.kv, request.tokens, keeps_slack=has_plenty and not request.kv.ring)
        if at_edge and not all(self._can_run_ahead(request) for request in at_edge if request.kv.pending):
            return None

        step = _Step(min(self.max_num_batched_tokens, aux_batch.max_request_rows), on_unseat)
        if self._queues and step.num_rows_left:
            self._make_room_for_new_caller(step)
        prefilling = self._schedule_decoding(step)
        if step.num_rows_left > 0 and (prefilling or self._queues):
            self._schedule_prompts(step, prefilling)
        return self._batch(step, aux_batch, max_nodes, has_plenty)

    def _can_run_ahead(self, request: Request) -> bool:
        """Finds slots for the longest that the text can be after the running round, if its view needs no more."""
        kv, manager = request.kv, self._kv_manager
        num_slots = len(request.tokens) + kv.pending
        if kv.is_offloaded or num_slots > request.view.steady_until():
            return False
        return manager.reserve(kv, num_slots) and manager.memory.extend_window(kv, num_slots) == num_slots

    def _batch(self, step: _Step, aux_batch: AuxBatch, max_nodes: int, has_plenty: bool) -> Batch:
        """Drafts get their pages last, so that they keep no prompt waiting."""
        requests, first = [*step.prompts, *step.decoding], len(step.prompts)
        ends = [*step.prompts.values(), *[len(request.tokens) + request.kv.pending for request in step.decoding]]
        num_tokens, samples_token = np.ones(len(requests), np.int64), np.ones(len(requests), bool)
        all_max_nodes = max_nodes * num_tokens
        selections, source_layers, logprob_positions = {}, {}, {}
        for index, (request, end) in enumerate(step.prompts.items()):
            num_tokens[index], samples_token[index] = end - request.kv.computed, end == len(request.tokens)
            if positions := request.missing_prompt_logprobs(end):
                logprob_positions[index] = positions
        for index, request in [(index, request) for index, request in enumerate(requests) if not request.edge]:
            kv, end, selection = request.kv, ends[index], step.selections.get(request)
            is_steady = has_plenty and index >= first and not (selection or kv.window)
            num_nodes = _wanted_nodes(request, end, selection, max_nodes, is_prompt=index < first)
            if num_nodes or is_steady:
                num_nodes = self._kv_manager.reserve_draft(kv, end, num_nodes, has_slack=is_steady)
            all_max_nodes[index] = num_nodes
            if selection:
                selections[index] = selection
                if (staged := point_table(kv, selection, end + num_nodes, self._kv_manager.offload_pool)) is not None:
                    source_layers[index] = staged
            else:
                kv.table.follow(kv.pages)
            if is_steady:
                request.edge = min(len(kv.pages) * PAGE_TOKENS, request.view.steady_until())
        return Batch(
            requests=requests,
            seats=ints([request.seat for request in requests]),
            num_prompts=first,
            num_tokens=num_tokens,
            max_ends=ints(ends),
            samples_token=samples_token,
            max_nodes=all_max_nodes,
            tables=[request.kv.table for request in requests],
            source_layers=source_layers,
            selections=selections,
            prompt_logprob_positions=logprob_positions,
            aux_segments=aux_batch.segments,
            num_spare_rows=max(step.num_rows_left, 0),
            concurrency=self.concurrency,
            admitted=step.admitted,
            failed=step.failed,
        )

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
            if step.num_rows_left <= 0 or request.seat == NO_SEAT:  # It has just been preempted.
                break
            if request.remaining <= 1 and request.kv.pending:  # The running round is its last.
                continue
            if request.edge:  # Most requests in most steps come this way, which does the same as `_schedule_rows`.
                step.decoding.append(request)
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
        others_wait = any(request.caller_id != oldest.caller_id for request in [*step.decoding, *step.prompts])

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
        end = num_tokens
        if not kv.pending:
            max_rows = allocator.extend_window(kv, min(kv.computed + max_rows, num_tokens)) - kv.computed
            end = request.view.chunk_end(kv, num_tokens, max_rows)
        allocator.plan_pass(kv, end)
        if selection := request.view.select(kv, end, num_tokens) or (KvSelection() if kv.is_offloaded else None):
            step.selections[request] = selection
            step.num_rows_left -= len(selection.unconfirmed or ())
        step.num_rows_left -= max(end - kv.computed, 1)
        if request.is_decoding:
            step.decoding.append(request)
        else:
            step.prompts[request] = end
        request.is_prefilling &= end < num_tokens
        request.is_live = True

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
        request.start_prefill(self._free_seats.pop())
        step.admitted.append(request)
        return True

    def _reserve_or_preempt(self, step: _Step, request: Request) -> bool:
        """Preempts the youngest requests until this one's tokens fit. Returns False if it no longer runs itself."""
        try:
            while not self._kv_manager.reserve(request.kv, len(request.tokens) + request.kv.pending):
                self._preempt(step, youngest := self._running[-1])
                if youngest is request:
                    return False
        except FileError as error:
            self._fail(step, request, error)
            return False
        return True

    def _preempt(self, step: _Step, request: Request) -> None:
        """The tokens of a running round are dropped. The request will sample them again."""
        step.on_unseat(request)
        if count := request.view.interrupt(request.kv):
            request.take_back(count)
        self.remove(request)
        self._queues.setdefault(request.caller_id, deque()).appendleft(request)
        self.waiting += 1
        self.preemptions += 1
        step.preempted.append(request)

    def _fail(self, step: _Step, request: Request, error: FileError) -> None:
        step.on_unseat(request)
        self.remove(request)
        step.failed[request] = str(error)

    def _unseat(self, request: Request) -> None:
        self._running.remove(request)
        self._free_seats.append(request.seat)
        request.seat, request.is_live, request.edge = NO_SEAT, False, 0
        self._seats[request.caller_id] -= 1
        if not self._seats[request.caller_id]:
            del self._seats[request.caller_id]

    def _dequeue(self, request: Request) -> None:
        self._queues[request.caller_id].remove(request)
        self.waiting -= 1
        if not self._queues[request.caller_id]:
            del self._queues[request.caller_id]


def _wanted_nodes(request: Request, end: int, selection: KvSelection | None, max_nodes: int, *, is_prompt: bool) -> int:
    """Among the requests with several rows, only a refresh that reaches the end of its answer has a draft."""
    if selection and selection.unconfirmed is not None:
        return len(selection.unconfirmed)
    is_refresh = selection is not None and request.prompt_length < end == len(request.tokens)
    return max_nodes if is_refresh or not is_prompt else 0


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
