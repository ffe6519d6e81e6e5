"""What a caller asks for, as plain data that can be sent to an engine in another process."""

from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from paceline.loader.thinking import ThinkingState
from paceline.sampling.params import SamplingParams


class RequestSpec(NamedTuple):
    """One checked request. The engine's `Request` is made from it, and so is the state that turns tokens into text."""

    request_id: int
    caller_id: int
    prompt: list[int]  # The choices of one prompt share this list.
    params: SamplingParams  # with the model's defaults filled in
    seed: int
    max_tokens: int
    end_tokens: Set[int]
    grammar: str | None  # in Lark's syntax, and known to compile
    salt: bytes
    prediction: Sequence[int]
    system_length: int  # the tokens of a chat's system message and tools, if the KV cache has a use for that
    starts_text: bool  # whether the answer is a text of its own, as a chat's reply is, and does not continue the prompt
    thinking: ThinkingState | None  # where the prompt leaves a reply whose thinking the caller separates
    special_stop_texts: Mapping[int, str]  # the special tokens that the stop strings name
