"""Splits a model's text into the parts of a reply as it arrives: reasoning, text and tool calls."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, NamedTuple

from paceline.chat.calls.json_calls import INVALID, from_json
from paceline.chat.conversation import Call, Turn
from paceline.chat.reply_parser import ReplyFormat, ReplyParser
from paceline.chat.scanner import Kind
from paceline.loader.thinking import Thinking


@dataclass(eq=False)
class Part:
    kind: Literal["reasoning", "text", "call"]
    text: str = ""  # A call's is its arguments.
    name: str = ""
    call_id: str = ""


class Delta(NamedTuple):
    """New text for a part. The first delta of a part also means that the part before it is complete."""

    part: Part
    text: str
    is_first: bool


class Reply:
    """One answer's parts. Each API's adapter writes these as its own events or as one response."""

    def __init__(self, reply_format: ReplyFormat) -> None:
        self.parts: list[Part] = []
        self.may_think = reply_format.thinking_mode is not Thinking.OFF
        self._max_calls = reply_format.max_calls
        self._num_calls = 0
        parser = ReplyParser(reply_format)
        self._scanner, self._parse = parser.scanner, parser.parse()

    @property
    def has_calls(self) -> bool:
        return any(part.kind == "call" for part in self.complete_parts)

    @property
    def complete_parts(self) -> list[Part]:
        """Leaves out a call that was cut off, which only a stream has to show."""
        last = self.parts[-1] if self.parts else None
        is_half_call = last and last.kind == "call" and self._scanner.is_cut and from_json(last.text) is INVALID
        return self.parts[:-1] if is_half_call else self.parts

    @property
    def turn(self) -> Turn:
        parts = self.complete_parts
        text, reasoning = ("".join(part.text for part in parts if part.kind == kind) for kind in ("text", "reasoning"))
        calls = [Call(part.call_id, part.name, part.text) for part in parts if part.kind == "call"]
        return Turn("assistant", text, reasoning, calls)

    def add(self, text: str, *, is_last: bool = False, is_cut: bool = False) -> list[Delta]:
        """Returns what has become certain. `is_cut` says that a limit ended the text, and not the model."""
        scanner = self._scanner
        scanner.text += text
        scanner.is_final, scanner.is_cut = is_last, is_cut
        next(self._parse, None)
        events, scanner.events = scanner.events, []
        deltas: list[Delta] = []
        for kind, run in groupby(events, lambda event: event.kind):
            texts = [event.text for event in run]
            for piece in texts if kind == "call" else ["".join(texts)]:
                deltas += self._extend(kind, piece)
        return deltas

    def _extend(self, kind: Kind, text: str) -> Iterator[Delta]:
        self._num_calls += kind == "call"
        if kind in ("call", "arguments") and self._num_calls > (self._max_calls or self._num_calls):
            return
        if kind == "call":
            self.parts.append(Part("call", name=text, call_id=f"call_{secrets.token_hex(12)}"))
            yield Delta(self.parts[-1], "", True)
            return
        if is_first := kind != "arguments" and not (self.parts and self.parts[-1].kind == kind):
            self.parts.append(Part("text" if kind == "text" else "reasoning"))
        self.parts[-1].text += text
        yield Delta(self.parts[-1], text, is_first)
