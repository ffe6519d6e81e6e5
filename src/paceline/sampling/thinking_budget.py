"""Closes a reply's thinking after `thinking_token_budget` tokens."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import TYPE_CHECKING, NamedTuple

from paceline.config import MAX_DRAFT_TOKENS, MAX_HELD_TOKENS
from paceline.loader.thinking import Thinking, ThinkingState
from paceline.sampling.grammar import Grammar

if TYPE_CHECKING:
    from paceline.loader.tokenizer import Tokenizer

_MAX_TOKENS_PER_STEP = MAX_DRAFT_TOKENS + MAX_HELD_TOKENS + 1


class _Progress(NamedTuple):
    thinking: ThinkingState
    num_thought: int = 0  # the tokens since the opener
    num_ending: int = 0  # the tokens of the ending that have been written, be it by the model's own choice

    @property
    def is_over(self) -> bool:
        return self.thinking.mode in (Thinking.CLOSED, Thinking.OFF)

    @property
    def is_before_channel(self) -> bool:
        markers, mode, pending = self.thinking
        return markers.has_headers and mode is Thinking.OPTIONAL and pending.endswith(markers.opener)


class ThinkingBudget(Grammar):
    """Allows only the thinking's ending once the budget is spent, and otherwise what the request's own grammar allows.

    As a grammar it has a mask for each node of a draft tree, so drafting changes no token.
    """

    def __init__(
        self, budget: int, thinking: ThinkingState, tokenizer: Tokenizer, vocab_size: int, grammar: Grammar | None
    ) -> None:
        self.error = None
        self._budget = budget
        self._tokenizer = tokenizer
        self._grammar = grammar
        # After a closer in the middle of a line, SmolLM3 begins a new turn or thinks on, and gives no answer.
        line_end = tokenizer.encode("\n", add_special_tokens=False)[-1:] * thinking.markers.closes_on_new_line
        self._ending = line_end + tokenizer.encode(thinking.markers.closer, add_special_tokens=False)
        self._closer_start = len(line_end)
        # In Harmony a new message could think on, so a spent budget also forbids the channel's name.
        self._label = tokenizer.encode(thinking.markers.label, add_special_tokens=False)
        self._mask_bytes = -(-max(vocab_size, *(token + 1 for token in self._ending)) // 8)
        self._history = [_Progress(thinking)]  # at the start, and after each committed token

    @property
    def is_near(self) -> bool:
        """Whether the next step could reach the budget. Until then it needs no masks, which slow drafting down."""
        progress = self._history[-1]
        return not progress.is_over and progress.num_thought + _MAX_TOKENS_PER_STEP >= self._budget

    def mask(self, path: Sequence[int]) -> bytes:
        mask = self._grammar.mask(path) if self._grammar else b"\xff" * self._mask_bytes
        self.error = self._grammar.error if self._grammar else None
        if self._history[-1].num_thought + len(path) < self._budget:
            return mask
        progress = reduce(self._after, path, self._history[-1])
        if progress.num_thought < self._budget:
            return mask
        if progress.is_before_channel:
            return (int.from_bytes(mask, "little") & ~(1 << self._label[0])).to_bytes(len(mask), "little")
        token = self._next_of_ending(progress)
        # A grammar lets no character end halfway, so there the ending waits for the rest of it.
        if token is None or not mask[token // 8] >> token % 8 & 1:
            return mask
        return (1 << token).to_bytes(len(mask), "little")

    def commit(self, token: int) -> None:
        self._history.append(self._after(self._history[-1], token))
        if self._grammar:
            self._grammar.commit(token)

    def take_back(self, tokens: Sequence[int]) -> None:
        del self._history[len(self._history) - len(tokens) :]
        if self._grammar:
            self._grammar.take_back(tokens)

    def _next_of_ending(self, progress: _Progress) -> int | None:
        is_open = progress.thinking.mode is Thinking.OPEN
        return self._ending[progress.num_ending % len(self._ending)] if is_open else None

    def _after(self, progress: _Progress, token: int) -> _Progress:
        if progress.is_over:
            return progress
        thinking, _ = progress.thinking.after(self._tokenizer.decode([token], skip_special_tokens=False))
        num_thought = progress.num_thought + (progress.thinking.mode is Thinking.OPEN)
        if token == self._next_of_ending(progress):
            return _Progress(thinking, num_thought, progress.num_ending + 1)
        return _Progress(thinking, num_thought, self._closer_start * thinking.pending.endswith("\n"))
