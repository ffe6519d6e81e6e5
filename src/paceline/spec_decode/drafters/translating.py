"""Lets a draft model draft for a target that has another tokenizer."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from paceline.backends.rounds.tree import Bools, TreeBatch, keep_best
from paceline.backends.segments import Ints, ints
from paceline.kv_cache.manager import RequestKv
from paceline.sampling.sampler import RequestSampler
from paceline.spec_decode.drafters.draft_model import ModelDrafter
from paceline.spec_decode.drafters.translated_text import TranslatedText
from paceline.spec_decode.policy.budget import Budget
from paceline.spec_decode.protocol import DraftBatch, Drafter, DraftRequest
from paceline.spec_decode.translation import DRAFT_TOKENS_PER_TOKEN, Translation


@dataclass(kw_only=True)
class _TranslatedRequest:
    """A `DraftRequest` in the draft model's tokens."""

    text: TranslatedText
    request_id: int
    tokens: list[int]
    prompt_length: int
    sampler: RequestSampler
    salt: bytes
    kv: RequestKv
    is_live: bool = True


class TranslatingDrafter(Drafter):
    """Gives `drafter` each text, hint and sampler in its own tokens, and translates its trees back."""

    def __init__(self, drafter: ModelDrafter, translation: Translation) -> None:
        self._drafter = drafter
        self._translation = translation
        self._requests: dict[int, _TranslatedRequest] = {}

    def warm_up(self, max_requests: int) -> None:
        self._drafter.warm_up(max_requests)

    def needs_host(self, requests: Sequence[DraftRequest]) -> bool:
        return True

    def draft(self, batch: DraftBatch, budget: Budget, deadline: float) -> None:
        self.has_prefilled = False
        if not (budget.allows_drafts and budget.wait_seconds):
            return
        requests = list(map(self._translated, batch.requests))
        lengths, max_depths = ints([len(one.tokens) for one in requests]), batch.max_depths * DRAFT_TOKENS_PER_TOKEN
        own_batch = batch._replace(requests=requests, lengths=lengths, max_depths=max_depths)
        if grown := self._drafter.grow(own_batch, budget, deadline, partial(self._hints, budget), adds_trees=False):
            ready, trees = batch.take(grown[0]), grown[1].growth.trees()
            ready.add(self._translation.to_target.trees(trees, _worth_translating(trees, ready.seats, budget)))
        self.has_prefilled = self._drafter.has_prefilled

    def learn(self) -> None:
        self._drafter.learn()

    def take_back(self, request: DraftRequest, tokens: list[int]) -> None:
        if own := self._requests.get(request.request_id):
            self._drafter.truncate(request.request_id, own.text.restart())

    def release(self, request: DraftRequest) -> None:
        if own := self._requests.pop(request.request_id, None):
            self._drafter.release(own)

    def _translated(self, request: DraftRequest) -> _TranslatedRequest:
        if (own := self._requests.get(request.request_id)) is None:
            text = TranslatedText(self._translation, request.tokens, request.prompt_length)
            own = self._requests[request.request_id] = _TranslatedRequest(
                text=text,
                request_id=request.request_id,
                tokens=text.tokens,
                prompt_length=text.tail_start,  # Compression must leave alone the tail, which may yet change.
                sampler=request.sampler,
                salt=request.salt,
                kv=request.kv,
            )
        self._drafter.truncate(request.request_id, own.text.extend())
        own.sampler = own.text.sampler(request.sampler)
        return own

    def _hints(self, budget: Budget, batch: DraftBatch) -> TreeBatch:
        hints = batch.table.candidates(batch.seats)
        return self._translation.to_draft.trees(hints, _worth_translating(hints, batch.seats, budget))


def _worth_translating(trees: TreeBatch, seats: Ints, budget: Budget) -> Bools:
    """Marks the nodes that have a chance of being verified. Each takes a call of the tokenizer."""
    gains = keep_best(budget.expected_gains(seats, trees), 2 * budget.max_tokens_per_request)
    return gains > budget.min_row_cost / 2
