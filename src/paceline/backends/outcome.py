"""Stands for the tokens of a verification that is still queued, so that a drafter can queue its own work behind it.

The host does not know how many tokens a request will get. So it lays a pass out for the most that each can get, and
the device corrects the layout once the verification has run. Only an asynchronous back end takes an `Outcome`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from paceline.backends.sampling import Verified
    from paceline.backends.segments import Ints


@dataclass(eq=False)
class Outcome:
    """The accepted tokens and the bonus token of some requests. Each array has an entry for each request."""

    verification: Callable[[], Verified]  # the result of `Backend.verify`
    requests: Ints  # in the verification's batch
    max_tokens: Ints  # one more than the depth of the request's tree
    root_rows: Ints  # the row of the target's pass that has ROOT; the tree's nodes follow it
    vocab_size: int  # of the model that reads the tokens; it reads token 0 in place of one that it lacks
    device_copy: Any = field(default=None, init=False)  # belongs to the back end

    def take(self, rows: Sequence[int], vocab_size: int) -> Outcome:
        """Returns the outcome of these rows, for a model with this vocabulary."""
        index = list(rows)
        return Outcome(
            self.verification, self.requests[index], self.max_tokens[index], self.root_rows[index], vocab_size
        )

    @cached_property
    def tokens(self) -> list[list[int]]:
        """Waits for the verification, and has each request's tokens."""
        tokens = self.verification().tokens[self.requests]
        return [row[:count] for row, count in zip(tokens.tolist(), (tokens >= 0).sum(1).tolist(), strict=True)]
