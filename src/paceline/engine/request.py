"""A request's state inside the engine."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from paceline.engine.request_spec import RequestSpec
from paceline.kv_cache.manager import RequestKv
from paceline.kv_cache.partial.protocol import KvView
from paceline.sampling.logprobs import TokenLogprob
from paceline.sampling.sampler import RequestSampler


@dataclass(eq=False, kw_only=True)
class Request:
    """One answer in the making. A prompt with `n` choices becomes `n` requests.

    `tokens` has the prompt and the committed tokens. The verifier commits tokens as soon as it has them, since the next
    step needs them. The engine knows no text, so a stop string may have ended the answer before its last
    committed token.
    """

    spec: RequestSpec  # for the caller's output processor; the engine does not read it
    request_id: int
    caller_id: int  # requests that were submitted together have the same, and share seats and rows as one
    tokens: list[int]  # until the request is first admitted, the choices of one prompt share this list
    remaining: int  # how many more tokens may be committed; an end token leaves none
    sampler: RequestSampler
    view: KvView
    salt: bytes  # Requests share cached prefixes and lookup's history only if this is equal.
    prediction: Sequence[int] = ()  # the answer that the caller expects
    # The logprobs of the prompt's tokens after the first, if they were asked for. The choices of one prompt share
    # this list, and whichever choice is prefilled first fills it.
    prompt_logprobs: list[TokenLogprob] | None = None
    is_removed: bool = False  # whether the request has left the engine, perhaps in the middle of a forward pass
    is_prefilling: bool = False  # from each admission until a step has reached the request's last token
    num_likely_cached: int | None = None  # the scheduler's estimate for a waiting request
    num_cached_tokens: int | None = None  # the prompt tokens that the prefix cache had at the first admission
    # Under deferred verification: why each of the last tokens, which no refresh has confirmed, was drafted.
    held_sources: list[int] = field(default_factory=list)
    # Held tokens that have been taken back, each with its source. The next pass verifies them as its draft.
    unconfirmed: list[tuple[int, int]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self._max_length = self.prompt_length + self.remaining
        self.kv = RequestKv(footprint=self.view.footprint, salt=self.salt, spare_slots=self.view.footprint.spare_slots)

    @property
    def is_decoding(self) -> bool:
        """Whether the request is past prefill, so that its next step needs one row."""
        return len(self.tokens) > self.prompt_length and self.kv.computed >= len(self.tokens) - 1

    @property
    def first_uncached(self) -> int:
        """The first position that must be computed even if the prefix cache has its KV."""
        first = self.view.first_uncached(len(self.tokens))
        missing = self.missing_prompt_logprobs(len(self.tokens))
        return min(first, missing.start) if missing else first

    def missing_prompt_logprobs(self, end: int) -> range:
        """The positions before `end` whose logits are still needed for prompt logprobs."""
        if self.prompt_logprobs is None:
            return range(0)
        return range(len(self.prompt_logprobs), min(end, self.prompt_length - 1))

    def start_prefill(self) -> None:
        """Call this when the request has been given its pages."""
        self.is_prefilling = True
        self.num_likely_cached = None
        self.view.restart()
        if self.num_cached_tokens is None:
            self.num_cached_tokens = self.kv.computed
            self.tokens = self.tokens.copy()

    def commit(self, token_ids: list[int]) -> list[int]:
        """Appends the tokens up to the answer's end, and returns those."""
        if len(token_ids) > self.remaining:
            token_ids = token_ids[: self.remaining]
        self.remaining -= len(token_ids)
        if not (end_tokens := self.sampler.end_tokens).isdisjoint(token_ids):
            token_ids = token_ids[: [token in end_tokens for token in token_ids].index(True) + 1]
            self.remaining = 0
        self.tokens += token_ids
        self.sampler.commit(token_ids)
        return token_ids

    def take_back_held(self) -> None:
        """Returns the request to its last confirmed token."""
        self.view.end_partial_steps(self.kv)
        first = len(self.tokens) - len(self.held_sources)
        held = self.tokens[first:]
        del self.tokens[first:]
        self.sampler.take_back(held)
        # An answer's last token needs no row, since it comes as the bonus token.
        self.unconfirmed += list(zip(held, self.held_sources, strict=True))[: len(held) - (not self.remaining)]
        self.remaining = self._max_length - first
        self.held_sources = []
