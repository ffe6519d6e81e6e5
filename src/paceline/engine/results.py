"""Answers as the Python API returns them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from paceline.engine.outputs import RequestOutput, SpeculationMetrics, join_outputs
from paceline.kv_cache.partial.drift import PartialMetrics
from paceline.sampling.logprobs import TokenLogprob
from paceline.sampling.output_state import FinishReason


@dataclass(frozen=True)
class Completion:
    """One answer. `token_ids` end with the token that stopped it; `text` stops short of that token or string."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    stop_reason: str | int | None
    logprobs: list[TokenLogprob] | None
    speculation: SpeculationMetrics
    partial_verification: PartialMetrics | None


@dataclass(frozen=True)
class Result(Completion):
    """The result of one prompt. It has the fields of the first answer, and `outputs` has all `n` answers."""

    outputs: list[Completion]
    prompt_token_ids: list[int]
    num_cached_tokens: int
    prompt_logprobs: list[TokenLogprob | None] | None  # None for the first token
    prompt: str | None = field(default=None, compare=False)  # unless it was given as token ids


class Piece(str):
    """A piece of a streamed answer. It is the text itself, and also carries the tokens of the step that made it.

    The text may lag behind the tokens, or be empty, while a character or a stop string is incomplete.
    """

    token_ids: list[int]
    logprobs: list[TokenLogprob] | None
    finish_reason: FinishReason | None  # set on the last piece
    speculation: SpeculationMetrics  # running totals
    partial_verification: PartialMetrics | None  # running totals

    @property
    def text(self) -> str:
        return str(self)


def make_piece(output: RequestOutput) -> Piece:
    piece = Piece(output.text)
    piece.token_ids = output.token_ids
    piece.logprobs = output.logprobs
    piece.finish_reason = output.finish_reason
    piece.speculation = output.speculation
    piece.partial_verification = output.partial
    return piece


def join_result(prompt_token_ids: list[int], choices: Sequence[Sequence[RequestOutput]]) -> Result:
    """Builds a prompt's result from all the outputs of each of its choices."""
    joined = [join_outputs(outputs) for outputs in choices]
    completions = [_completion(output) for output in joined]
    prompt_logprobs = joined[0].prompt_logprobs
    return Result(
        **vars(completions[0]),
        outputs=completions,
        prompt_token_ids=prompt_token_ids,
        num_cached_tokens=joined[0].cached_tokens,
        prompt_logprobs=None if prompt_logprobs is None else [None, *prompt_logprobs],
    )


def _completion(output: RequestOutput) -> Completion:
    assert output.finish_reason is not None
    return Completion(
        text=output.text,
        token_ids=output.token_ids,
        finish_reason=output.finish_reason,
        stop_reason=output.stop_reason,
        logprobs=output.logprobs,
        speculation=output.speculation,
        partial_verification=output.partial,
    )
