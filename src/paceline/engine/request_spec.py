"""What a caller asks for, as plain data."""

from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from paceline.loader.thinking import ThinkingState
from paceline.sampling.params import SamplingParams


class RequestSpec(NamedTuple):
    """One checked request. The engine's `Request` is made from it, and so is the state that turns tokens into text."""

    request_id: int
    prompt: Sequence[int]
    params: SamplingParams  # with the model's defaults filled in
    max_tokens: int
    end_tokens: Set[int]
    starts_text: bool  # whether the answer is a text of its own, as a chat's reply is, and does not continue the prompt
    thinking: ThinkingState | None  # where the prompt leaves a reply whose thinking the caller separates
    special_stop_texts: Mapping[int, str]  # the special tokens that the stop strings name
