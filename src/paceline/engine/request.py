"""A request's state inside the engine."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from paceline.engine.outputs import PredictionUse, SpeculationMetrics
from paceline.kv_cache.manager import RequestKv
from paceline.kv_cache.partial.protocol import KvView
from paceline.sampling.logprobs import TokenLogprob
from paceline.sampling.output_state import OutputState
from paceline.sampling.sampler import RequestSampler


@dataclass(eq=False, kw_only=True)
class Request:
    """One answer in the making. A prompt with `n` choices becomes `n` requests.

    `tokens` has three parts: the prompt, the emitted tokens and the pending tokens. The verifier adds the tokens
    that it accepts as pending. The output processor then emits them one by one, or takes them back. Only an emitted
    token has reached the sampler's penalties and grammar, the stop conditions and the client.
    """

    request_id: int
    tokens: list[int]
    sampler: RequestSampler
    output_state: OutputState
    view: KvView
    prediction: Sequence[int] = ()  # the prompt's last tokens, and then the answer that the caller expects
    # The logprobs of the prompt's tokens after the first, if they were asked for. The choices of one prompt share
    # this list, and whichever choice is prefilled first fills it.
    prompt_logprobs: list[TokenLogprob] | None = None
    num_pending: int = 0
    num_cached_tokens: int | None = None  # the prompt tokens that the prefix cache had at the first admission
    speculation: SpeculationMetrics = field(default_factory=SpeculationMetrics)
    prediction_use: PredictionUse = field(default_factory=PredictionUse)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.kv = RequestKv(footprint=self.view.footprint)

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

    def add_pending(self, token_ids: Sequence[int]) -> None:
        self.tokens += token_ids
        self.num_pending += len(token_ids)

    def emit_next(self) -> str:
        """Emits the first pending token, and returns the text that it completes."""
        token = self.tokens[-self.num_pending]
        self.num_pending -= 1
        self.sampler.commit(token)
        return self.output_state.add(token)

    def take_back_pending(self) -> None:
        """Drops the pending tokens and their KV."""
        del self.tokens[len(self.tokens) - self.num_pending :]
        self.num_pending = 0
        self.kv.computed = min(self.kv.computed, len(self.tokens))
        self.kv.exact = min(self.kv.exact, len(self.tokens))
