"""The requests that the target runs so that its hidden states can be recorded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

# The fraction of answers in which a model that can think does so. If all did, few would get past their thinking.
THINKING_FRACTION = 0.5


@dataclass(frozen=True)
class Example:
    """A request whose hidden states are recorded. The target prefills `tokens`, then decodes up to `new_tokens`."""

    tokens: Sequence[int]
    new_tokens: int = 1
    first_trained: int = 0  # the EAGLE-3 head learns to continue from the token at this position, and from later ones
    temperature: float = 0.0
    on_text: Callable[[str], None] | None = None  # receives the decoded text when the request finishes


@dataclass(frozen=True)
class PromptStub:
    """The opening of a prompt, which the target completes. That request is not recorded.

    `make_example` turns the completion into the example to record, or into None if the example would not fit.
    """

    tokens: Sequence[int]
    new_tokens: int
    make_example: Callable[[str], Example | None]
    temperature: float = 1.0
