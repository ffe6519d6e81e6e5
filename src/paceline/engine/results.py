"""Answers as the Python API returns them."""

from collections.abc import Sequence
from dataclasses import dataclass

from paceline.engine.outputs import PartialMetrics, RequestOutput, SpeculationMetrics, join_outputs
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
    """The first answer to a prompt, and in `outputs` all `n` of them."""

    outputs: list[Completion]
    prompt_token_ids: list[int]
    num_cached_tokens: int
    prompt_logprobs: list[TokenLogprob | None] | None  # None for the first token


class Piece(str):
    """A stretch of a streamed answer: the text itself, with the tokens of the step that made it.

    The text may lag behind the tokens, or be empty, while a character or a stop string is incomplete.
    """

    token_ids: list[int]
    logprobs: list[TokenLogprob] | None
    finish_reason: FinishReason | None  # set on the last piece
    speculation: SpeculationMetrics  # so far
    partial_verification: PartialMetrics | None  # so far

    @property
    def text(self) -> str:
        return str(self)


def make_piece(update: RequestOutput) -> Piece:
    piece = Piece(update.text)
    piece.token_ids, piece.logprobs = update.token_ids, update.logprobs
    piece.finish_reason, piece.speculation = update.finish_reason, update.speculation
    piece.partial_verification = update.partial
    return piece


def join_result(prompt_token_ids: list[int], choices: Sequence[Sequence[RequestOutput]]) -> Result:
    wholes = [join_outputs(updates) for updates in choices]
    outputs = [_completion(whole) for whole in wholes]
    scored = wholes[0].prompt_logprobs
    return Result(
        **vars(outputs[0]),
        outputs=outputs,
        prompt_token_ids=prompt_token_ids,
        num_cached_tokens=wholes[0].cached_tokens,
        prompt_logprobs=None if scored is None else [None, *scored],
    )


def _completion(whole: RequestOutput) -> Completion:
    assert whole.finish_reason is not None
    return Completion(
        whole.text,
        whole.token_ids,
        whole.finish_reason,
        whole.stop_reason,
        whole.logprobs,
        whole.speculation,
        whole.partial,
    )
