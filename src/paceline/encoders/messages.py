"""What the front and an encoder's process tell each other, besides the messages that an engine's process has too."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from paceline.loader.encoders import EncoderKind

Input = str | tuple[str, str] | list[int]  # a text, a query with a document, or token ids


class EncoderReady(NamedTuple):
    """All that a server needs to check a request."""

    kind: EncoderKind
    description: str  # the line that is printed at start
    max_model_len: int
    num_added_tokens: int  # to every text or pair: special tokens, and any prompt or template
    dimensions: int  # 1 for a reranker
    normalizes: bool
    vocab_size: int
    first_ids: list[int]  # the special tokens with which the tokenizer begins a text
    last_ids: list[int]


class Encode(NamedTuple):
    """One HTTP request. The answer is `Encoded`, `BadLength` or `NotEncoded`, unless it is removed first."""

    request_id: int
    inputs: Sequence[Input]
    truncate_to: int | None  # Token ids have been cut already.


class Encoded(NamedTuple):
    request_id: int
    outputs: NDArray[np.float32]  # [inputs, dimensions]
    num_tokens: int


class BadLength(NamedTuple):
    """An input has no tokens, or too many. None of the request's inputs has been encoded."""

    request_id: int
    input_index: int
    num_tokens: int


class NotEncoded(NamedTuple):
    """The process has logged why, and goes on."""

    request_id: int


Answer = Encoded | BadLength | NotEncoded
