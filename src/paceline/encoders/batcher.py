"""Batches the inputs of all open requests. They take turns, so a large request does not hold up a small one."""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from paceline.encoders.messages import Answer, BadLength, Encode, Encoded, Input, NotEncoded

logger = logging.getLogger("paceline")


class Encoder(Protocol):
    max_model_len: int

    def count_tokens(self, inputs: Sequence[Input]) -> list[int]:
        """Takes texts or pairs, and cuts none."""

    def encode(self, inputs: Sequence[Input], max_length: int) -> NDArray[np.float32]:
        """Runs one forward pass over inputs of one type, and returns a row for each."""


class Budget(NamedTuple):
    """A step's size. A request that arrives waits for the rest of one step, and then for its own."""

    tokens: int
    padding: int  # in one pass, past which a second pass is cheaper

    @property
    def characters(self) -> int:
        """Tokenizing these takes a fraction of the time of a step's passes."""
        return 32 * self.tokens


CPU_BUDGET = Budget(tokens=512, padding=32)
GPU_BUDGET = Budget(tokens=16384, padding=2048)


class _Request:
    def __init__(self, message: Encode) -> None:
        self.id, self.inputs, self.truncate_to = message
        self.lengths: list[int] = []  # before any cut
        self.waiting = deque(range(len(self.inputs)))  # for the stage that the request is in
        self.outputs: NDArray[np.float32] | None = None
        self.num_encoded = 0

    def num_tokens(self, index: int) -> int:
        return min(self.lengths[index], self.truncate_to or self.lengths[index])


class _Item(NamedTuple):
    request: _Request
    place: int

    @property
    def input(self) -> Input:
        return self.request.inputs[self.place]

    @property
    def num_tokens(self) -> int:
        return self.request.num_tokens(self.place)

    @property
    def num_characters(self) -> int:
        """An empty text costs something too."""
        return 16 + (sum(map(len, self.input)) if isinstance(self.input, tuple) else len(self.input))


class Batcher:
    """A request's tokens are all counted before any is encoded, so a bad one costs no forward pass."""

    def __init__(self, encoder: Encoder, budget: Budget, answer: Callable[[Answer], object]) -> None:
        self._encoder = encoder
        self._budget = budget
        self._answer = answer
        self._open: dict[int, _Request] = {}
        self._to_count: deque[_Request] = deque()
        self._to_encode: deque[_Request] = deque()

    @property
    def is_idle(self) -> bool:
        return not self._open

    def add(self, message: Encode) -> None:
        self._open[message.request_id] = request = _Request(message)
        self._to_count.append(request)

    def remove(self, request_id: int) -> None:
        if request := self._open.pop(request_id, None):
            for queue in self._to_count, self._to_encode:
                if request in queue:
                    queue.remove(request)

    def step(self) -> None:
        if items := _take_turns(self._to_count, self._budget.characters, lambda item: item.num_characters):
            self._try(self._count, items)
        items = _take_turns(self._to_encode, self._budget.tokens, lambda item: item.num_tokens)
        for one_pass in self._passes(items):
            self._try(self._encode, one_pass)

    def _try(self, work: Callable[[list[_Item]], None], items: list[_Item]) -> None:
        """If a batch fails, each of its requests is tried alone, so that only the one at fault fails."""
        if not (items := [item for item in items if item.request.id in self._open]):
            return
        try:
            work(items)
        except Exception:
            if len(requests := dict.fromkeys(item.request for item in items)) == 1:
                logger.exception("a request could not be encoded")
                self._finish(NotEncoded(items[0].request.id))
        else:
            return
        for request in requests:  # outside the handler, whose traceback holds the failed pass's memory
            self._try(work, [item for item in items if item.request is request])

    def _count(self, items: list[_Item]) -> None:
        texts = [item.input for item in items if not isinstance(item.input, list)]
        counts = iter(self._encoder.count_tokens(texts) if texts else ())
        for item in items:
            request, length = item.request, len(item.input) if isinstance(item.input, list) else next(counts)
            if request.id not in self._open:
                continue
            request.lengths.append(length)
            if not 0 < item.num_tokens <= self._encoder.max_model_len:
                self._finish(BadLength(request.id, item.place, length))
            elif len(request.lengths) == len(request.inputs):
                request.waiting.extend(sorted(range(len(request.inputs)), key=request.num_tokens))
                self._to_encode.append(request)

    def _passes(self, items: list[_Item]) -> Iterator[list[_Item]]:
        """Groups inputs of about one length, since each is padded to the longest. The shortest are answered first."""
        groups: dict[tuple[type, int], list[_Item]] = {}
        for item in sorted(items, key=lambda item: item.num_tokens):
            groups.setdefault((type(item.input), self._max_length(item)), []).append(item)
        for group in groups.values():
            one_pass: list[_Item] = []
            num_tokens = 0
            for item in group:
                if len(one_pass) * item.num_tokens - num_tokens > self._budget.padding:
                    yield one_pass
                    one_pass, num_tokens = [], 0
                one_pass.append(item)
                num_tokens += item.num_tokens
            yield one_pass

    def _max_length(self, item: _Item) -> int:
        is_cut = item.num_tokens < item.request.lengths[item.place]
        return item.num_tokens if is_cut else self._encoder.max_model_len

    def _encode(self, items: list[_Item]) -> None:
        outputs = self._encoder.encode([item.input for item in items], self._max_length(items[0]))
        if not np.isfinite(outputs).all():
            raise FloatingPointError("the model's output is not finite; on a GPU, try dtype float32")
        for (request, place), output in zip(items, outputs, strict=True):
            if request.outputs is None:
                request.outputs = np.empty((len(request.inputs), len(output)), np.float32)
            request.outputs[place] = output
            request.num_encoded += 1
            if request.num_encoded == len(request.inputs):
                num_tokens = sum(map(request.num_tokens, range(len(request.inputs))))
                self._finish(Encoded(request.id, request.outputs, num_tokens))

    def _finish(self, answer: Answer) -> None:
        self.remove(answer.request_id)
        self._answer(answer)


def _take_turns(queue: deque[_Request], budget: int, cost: Callable[[_Item], int]) -> list[_Item]:
    """Takes one input of each request in turn, until the budget is spent."""
    items = []
    while queue and budget > 0:
        request = queue.popleft()
        items.append(item := _Item(request, request.waiting.popleft()))
        budget -= cost(item)
        if request.waiting:
            queue.append(request)
    return items
