"""Turns a request's tokens into text, and decides when its output ends.

The result does not depend on how many tokens a step accepts.
"""

from collections.abc import Callable, Sequence, Set
from typing import Literal

from paceline.sampling.stop_strings import StopStrings

FinishReason = Literal["stop", "length"]
Decode = Callable[[Sequence[int]], str]

_NUM_PROMPT_CONTEXT_TOKENS = 4
_MAX_KEPT_CONTEXT_TOKENS = 8
_MAX_INCOMPLETE_TOKENS = 16  # bytes that have made no character after this many tokens never will


class Detokenizer:
    """Decodes a stream of tokens incrementally.

    A token's text depends on its neighbours: it may be part of a character, or lose its leading space when it comes
    first. So new tokens are decoded after a few earlier ones, the context, and the context's text is then removed.

    Between whole characters, a token's text is always the same. `known_texts` keeps those, for all the detokenizers
    that share one `decode`.
    """

    def __init__(self, decode: Decode, prompt: Sequence[int], known_texts: dict[int, str]) -> None:
        self._decode = decode
        self._known_texts = known_texts
        # A context that begins inside a character spoils the whole run of byte tokens that it begins with.
        contexts = (list(prompt[-size:]) for size in range(_NUM_PROMPT_CONTEXT_TOKENS, 2 * _NUM_PROMPT_CONTEXT_TOKENS))
        self._context = next((context for context in contexts if not decode(context).endswith("\ufffd")), [])
        self._buffered: list[int] = []  # tokens whose text has not been returned yet
        self._is_between_characters = False  # and after some text, so that no leading space is dropped

    def add(self, token: int) -> str:
        """Returns the new text, which is empty while the last character is incomplete."""
        if self._is_between_characters and (known := self._known_texts.get(token)):
            self._context = [token]
            return known
        was_between_characters = self._is_between_characters
        self._is_between_characters = False
        self._buffered.append(token)
        text = self._buffered_text()
        if text.endswith("\ufffd") and len(self._buffered) < _MAX_INCOMPLETE_TOKENS:
            return ""
        if text and self._decode(self._buffered):
            self._context = self._buffered
            self._is_between_characters = "\ufffd" not in text
            if was_between_characters and self._is_between_characters:
                self._known_texts[token] = text
        else:  # a token with no text, such as a special one, is not enough context for the next
            self._context = [*self._context[-_MAX_KEPT_CONTEXT_TOKENS:], *self._buffered]
        self._buffered = []
        return text

    def add_all(self, token_ids: list[int]) -> list[str]:
        """Returns what `add` would for each token."""
        if len(token_ids) == 1:
            return [self.add(token_ids[0])]
        texts = list(map(self._known_texts.get, token_ids))
        if not (self._is_between_characters and texts and all(texts)):
            return list(map(self.add, token_ids))
        self._context = token_ids[-1:]
        return texts  # type: ignore[return-value]

    def flush(self) -> str:
        """Returns the text that was held back, with U+FFFD for an incomplete character."""
        text = self._buffered_text()
        self._buffered = []
        return text

    def _buffered_text(self) -> str:
        before = self._decode(self._context)
        after = self._decode(self._context + self._buffered)
        return after[len(before) :] if after.startswith(before) else self._decode(self._buffered)


class OutputState:
    """Collects one request's output text, and ends it at an end token, a stop string or `max_tokens`."""

    def __init__(
        self,
        detokenizer: Detokenizer,
        *,
        stops: StopStrings | None,
        end_tokens: Set[int],
        min_tokens: int,
        max_tokens: int,
    ) -> None:
        self.finish_reason: FinishReason | None = None if max_tokens else "length"
        self.stop_reason: str | int | None = None  # the stop string or end token that ended the output
        self._remaining = max_tokens
        self._detokenizer = detokenizer
        self._stops = stops
        self._end_tokens = end_tokens
        self._min_tokens_left = min_tokens  # stop strings are ignored until this is negative
        self._unsent = ""  # text that `take_text` has not returned yet, apart from what `stops` holds back

    def add(self, token: int) -> str:
        """Adds an output token. Returns the text that it completes, even if a stop string then removes that text."""
        self._remaining -= 1
        self._min_tokens_left -= 1
        text = ""
        if token in self._end_tokens:
            self.finish_reason = "stop"
            self.stop_reason = token
        else:
            text = self._detokenizer.add(token)
            self._append(text, token)
            if self._remaining == 0 and self.finish_reason is None:
                self.finish_reason = "length"
        if self.finish_reason and not isinstance(self.stop_reason, str):
            flushed = self._detokenizer.flush()
            self._append(flushed)
            text += flushed
        return text

    def add_all(self, token_ids: list[int]) -> list[str]:
        """Adds tokens until the output ends, and returns the text of each one that it took."""
        if self._stops or len(token_ids) >= self._remaining or not self._end_tokens.isdisjoint(token_ids):
            return [self.add(token) for token in token_ids if not self.finish_reason]
        self._remaining -= len(token_ids)
        texts = self._detokenizer.add_all(token_ids)
        self._unsent += "".join(texts)
        return texts

    def take_text(self) -> str:
        """Returns the text since the last call. A suffix that may be the start of a stop string is held back."""
        text, self._unsent = self._unsent, ""
        return text + self._stops.take(is_final=bool(self.finish_reason)) if self._stops else text

    def _append(self, text: str, token: int | None = None) -> None:
        if not self._stops:
            self._unsent += text
        elif stop := self._stops.add(text, token, may_stop=self._min_tokens_left < 0):
            self.finish_reason, self.stop_reason = "stop", stop
