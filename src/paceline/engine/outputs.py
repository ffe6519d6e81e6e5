"""What a step has added to one request, with its text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from paceline.backends.rounds.tree import Source
from paceline.kv_cache.partial.drift import PartialMetrics
from paceline.sampling.logprobs import TokenLogprob
from paceline.sampling.output_state import FinishReason


@dataclass(frozen=True)
class SpeculationMetrics:
    """Counts over the steps that verified a draft, under vLLM's names, and the speed-up over all steps."""

    num_spec_steps: int = 0
    num_draft_tokens: int = 0
    num_accepted_draft_tokens: int = 0
    # The decode speed over the estimated speed with no drafter, under the same load. Equal answers differ in it.
    speedup: float = field(default=1.0, compare=False)
    _seconds: float = field(default=0.0, compare=False, repr=False)  # of decoding, by which a sum weighs `speedup`

    @property
    def mean_acceptance_length(self) -> float:
        """The mean number of tokens that such a step yielded, the bonus token included."""
        return 1 + self.num_accepted_draft_tokens / max(1, self.num_spec_steps)

    @property
    def draft_acceptance_rate(self) -> float:
        return self.num_accepted_draft_tokens / max(1, self.num_draft_tokens)

    def __add__(self, other: "SpeculationMetrics") -> "SpeculationMetrics":
        seconds = self._seconds + other._seconds
        return SpeculationMetrics(
            self.num_spec_steps + other.num_spec_steps,
            self.num_draft_tokens + other.num_draft_tokens,
            self.num_accepted_draft_tokens + other.num_accepted_draft_tokens,
            (self.speedup * self._seconds + other.speedup * other._seconds) / seconds if seconds else 1.0,
            seconds,
        )


@dataclass(frozen=True)
class PredictionUse:
    """Counts the verified draft tokens that came from the request's `prediction`."""

    accepted: int = 0
    rejected: int = 0

    def __add__(self, other: "PredictionUse") -> "PredictionUse":
        return PredictionUse(self.accepted + other.accepted, self.rejected + other.rejected)


class TokenOrigin(NamedTuple):
    """How one token came about, for `token_origins` and the server's page."""

    text: str
    source: Source | None  # None for a token that no drafter proposed
    is_partial: bool  # whether the token was verified against only a part of the KV cache


@dataclass(slots=True)  # freezing it would make it several times slower to build
class RequestOutput:
    """What one step added to one request. The text and the tokens are the new ones; the counts are running totals."""

    request_id: int
    text: str
    token_ids: list[int]
    # The fields of each token's `TokenOrigin`, with a source of 0 for None.
    token_texts: list[str]
    token_sources: list[int]
    token_is_partial: list[bool]
    finish_reason: FinishReason | None
    stop_reason: str | int | None
    cached_tokens: int
    speculation_counts: tuple[int, int, int]  # the first fields of `speculation`, which is slow to build
    speculation_seconds: tuple[float, float]  # after the first token, and the estimate of those with no drafter
    partial: PartialMetrics | None  # None under full verification
    prediction_use: PredictionUse
    logprobs: list[TokenLogprob] | None = None
    # Only the first output has these. The prompt's first token has no entry.
    prompt_logprobs: list[TokenLogprob] | None = None
    error: str | None = None  # why the request failed; a failed request is over
    is_engines_fault: bool = False  # whether the failed request may succeed if it is sent again
    accepted_per_drafter: Mapping[str, int] | None = None  # Only a finished request's last output has it.

    @property
    def speculation(self) -> SpeculationMetrics:
        seconds, plain_seconds = self.speculation_seconds
        return SpeculationMetrics(*self.speculation_counts, plain_seconds / seconds if seconds else 1.0, seconds)

    @property
    def origins(self) -> list[TokenOrigin]:
        sources = [Source(source) if source else None for source in self.token_sources]
        return list(map(TokenOrigin, self.token_texts, sources, self.token_is_partial))

    @property
    def has_met_stop_string(self) -> bool:
        return isinstance(self.stop_reason, str)

    @property
    def is_last(self) -> bool:
        return self.finish_reason is not None or self.error is not None


def engine_error(request_id: int, reason: str) -> RequestOutput:
    """The last output of a request that failed through no fault of its own, and so may succeed if sent again."""
    empty = RequestOutput(request_id, "", [], [], [], [], None, None, 0, (0, 0, 0), (0.0, 0.0), None, PredictionUse())
    return replace(empty, error=reason, is_engines_fault=True)


def join_outputs(outputs: Sequence[RequestOutput]) -> RequestOutput:
    """Merges one request's consecutive outputs, as if they came from one step."""
    last = outputs[-1]
    if len(outputs) == 1:
        return last
    texts, token_ids, token_texts, sources, is_partial, logprobs = [], [], [], [], [], []
    for output in outputs:
        texts.append(output.text)
        token_ids += output.token_ids
        token_texts += output.token_texts
        sources += output.token_sources
        is_partial += output.token_is_partial
        if output.logprobs:
            logprobs += output.logprobs
    # `replace` would take several times as long, and a busy server does this for each chunk that it streams.
    return RequestOutput(
        last.request_id,
        "".join(texts),
        token_ids,
        token_texts,
        sources,
        is_partial,
        last.finish_reason,
        last.stop_reason,
        last.cached_tokens,
        last.speculation_counts,
        last.speculation_seconds,
        last.partial,
        last.prediction_use,
        None if last.logprobs is None else logprobs,
        outputs[0].prompt_logprobs,
        last.error,
        last.is_engines_fault,
        last.accepted_per_drafter,
    )
