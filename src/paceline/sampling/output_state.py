"""Turns tokens into text, and decides when an answer ends. One token at a time, so steps of any size agree."""

from collections.abc import Callable, Collection, Sequence
from typing import Literal

FinishReason = Literal["stop", "length"]
Decode = Callable[[Sequence[int]], str]

_CONTEXT_TOKENS = 4
_MAX_UNFINISHED = 16  # bytes that make no character by then never will


class Detokenizer:
    """A token's text depends on its neighbours: it may be part of a character, or lose a leading space."""

    def __init__(self, decode: Decode, prompt: Sequence[int]) -> None:
        self._decode = decode
        self._context = list(prompt[-_CONTEXT_TOKENS:])
        if decode(self._context).endswith("\ufffd"):
            self._context = []
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        self._pending.append(token)
        text = self._pending_text()
        if text.endswith("\ufffd") and len(self._pending) < _MAX_UNFINISHED:
            return ""
        # A token with no text, such as a special one, is no context for the next.
        self._context = self._pending if text and self._decode(self._pending) else [*self._context[-8:], *self._pending]
        self._pending = []
        return text

    def flush(self) -> str:
        text = self._pending_text()
        self._pending = []
        return text

    def _pending_text(self) -> str:
        before, after = self._decode(self._context), self._decode(self._context + self._pending)
        return after[len(before) :] if after.startswith(before) else self._decode(self._pending)


class OutputState:
    def __init__(
        self,
        detokenizer: Detokenizer,
        *,
        stops: Sequence[str],
        end_tokens: Collection[int],
        min_tokens: int,
        max_tokens: int,
    ) -> None:
        self.finish_reason: FinishReason | None = None if max_tokens else "length"
        self.stop_reason: str | int | None = None
        self.remaining = max_tokens
        self._detokenizer = detokenizer
        self._stops = stops
        self._end_tokens = end_tokens
        self._unstoppable = min_tokens
        self._unsent = ""

    def add(self, token: int) -> str:
        """Returns the text that the token completes, even if a stop string takes it back."""
        self.remaining -= 1
        self._unstoppable -= 1
        text = rest = ""
        if token in self._end_tokens:
            self.finish_reason, self.stop_reason = "stop", token
        else:
            self._append(text := self._detokenizer.add(token))
            if self.remaining == 0 and self.finish_reason is None:
                self.finish_reason = "length"
        if self.finish_reason and not isinstance(self.stop_reason, str):
            self._append(rest := self._detokenizer.flush())
        return text + rest

    def take_text(self) -> str:
        """The new text, less an end that may yet turn out to begin a stop string."""
        held = 0 if self.finish_reason else max((_overlap(self._unsent, stop) for stop in self._stops), default=0)
        cut = len(self._unsent) - held
        text, self._unsent = self._unsent[:cut], self._unsent[cut:]
        return text

    def _append(self, text: str) -> None:
        searched = len(self._unsent)
        self._unsent += text
        if self._unstoppable >= 0:
            return
        found = [
            (start + len(stop), start, stop)
            for stop in self._stops
            if (start := self._unsent.find(stop, max(0, searched - len(stop) + 1))) >= 0
        ]
        if found:
            _, start, self.stop_reason = min(found)
            self.finish_reason = "stop"
            self._unsent = self._unsent[:start]


def _overlap(text: str, stop: str) -> int:
    """The length of the longest end of `text` that begins `stop`."""
    start = max(0, len(text) - len(stop) + 1)
    while (start := text.find(stop[0], start)) >= 0:
        if stop.startswith(text[start:]):
            return len(text) - start
        start += 1
    return 0
