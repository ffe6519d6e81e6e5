"""What the engine tells its callers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import add
from typing import NamedTuple

from paceline.sampling.logprobs import TokenLogprob
from paceline.sampling.output_state import FinishReason
from paceline.spec_decode.tree import Source


@dataclass(frozen=True)
class SpeculationMetrics:
    """Counts over the steps that verified a draft, under vLLM's names."""

    num_spec_steps: int = 0
    num_draft_tokens: int = 0
    num_accepted_draft_tokens: int = 0

    @property
    def mean_acceptance_length(self) -> float:
        """Tokens gained in such a step, the bonus token included."""
        return 1 + self.num_accepted_draft_tokens / max(1, self.num_spec_steps)

    @property
    def draft_acceptance_rate(self) -> float:
        return self.num_accepted_draft_tokens / max(1, self.num_draft_tokens)

    def __add__(self, other: "SpeculationMetrics") -> "SpeculationMetrics":
        return SpeculationMetrics(
            self.num_spec_steps + other.num_spec_steps,
            self.num_draft_tokens + other.num_draft_tokens,
            self.num_accepted_draft_tokens + other.num_accepted_draft_tokens,
        )


@dataclass(frozen=True)
class PartialMetrics:
    """Counts of partial verification. A token of a partial step is checked if a refresh computes it again."""

    num_partial_steps: int = 0
    num_refreshes: int = 0
    num_checked_tokens: int = 0
    num_drifted_tokens: int = 0

    @property
    def drift(self) -> float | None:
        """The share of the checked tokens that the full model would have chosen differently, if any were checked."""
        return self.num_drifted_tokens / self.num_checked_tokens if self.num_checked_tokens else None

    def __add__(self, other: "PartialMetrics") -> "PartialMetrics":
        return PartialMetrics(*map(add, vars(self).values(), vars(other).values()))


def partial_figures(counts: PartialMetrics) -> dict[str, float | None]:
    return {**vars(counts), "drift": counts.drift}


@dataclass(frozen=True)
class PredictionUse:
    """Verified draft tokens that came from the request's prediction."""

    accepted: int = 0
    rejected: int = 0

    def __add__(self, other: "PredictionUse") -> "PredictionUse":
        return PredictionUse(self.accepted + other.accepted, self.rejected + other.rejected)


class TokenOrigin(NamedTuple):
    text: str
    source: Source | None  # None for the target's own token
    is_partial: bool  # it was verified against a part of the KV


@dataclass(frozen=True)
class RequestOutput:
    """One request's news from one step."""

    request_id: int
    text: str
    token_ids: list[int]
    origins: list[TokenOrigin]
    logprobs: list[TokenLogprob] | None
    finish_reason: FinishReason | None
    stop_reason: str | int | None
    cached_tokens: int
    speculation: SpeculationMetrics  # so far
    partial: PartialMetrics | None  # so far; None under full verification
    prediction_use: PredictionUse  # so far
    prompt_logprobs: list[TokenLogprob] | None  # in the first update; the prompt's first token has none
    error: str | None = None  # the request failed, and is over
    is_engines_fault: bool = False  # and so it may succeed later

    @property
    def is_last(self) -> bool:
        return self.finish_reason is not None or self.error is not None


def join_outputs(updates: Sequence[RequestOutput]) -> RequestOutput:
    """One request's consecutive updates, as if from one step."""
    last = updates[-1]
    return replace(
        last,
        text="".join(update.text for update in updates),
        token_ids=[token for update in updates for token in update.token_ids],
        origins=[origin for update in updates for origin in update.origins],
        logprobs=None if last.logprobs is None else [entry for update in updates for entry in update.logprobs or ()],
        prompt_logprobs=updates[0].prompt_logprobs,
    )
