"""Splits a model's text into the parts of a reply as it arrives: reasoning, text and tool calls."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Literal, NamedTuple

from paceline.chat.calls.base import CallFormat, Functions
from paceline.chat.calls.json_calls import INVALID, from_json, read_json_calls
from paceline.chat.conversation import Call, Turn
from paceline.chat.scanner import Kind, Parse, Scanner
from paceline.loader.thinking import Thinking, ThinkingFormat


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


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    """What one prompt's replies may hold."""

    calls: CallFormat
    functions: Functions
    max_calls: int | None = None
    thinking: ThinkingFormat | None = None
    thinking_mode: Thinking = Thinking.OFF
    continues_text: bool = False  # so that white space at the start is a part of it


class Reply:
    """One answer's parts. Each API's adapter writes these as its own events or as one response."""

    def __init__(self, reply_format: ReplyFormat) -> None:
        self.parts: list[Part] = []
        self.may_think = reply_format.thinking_mode is not Thinking.OFF
        self._max_calls = reply_format.max_calls
        self._num_calls = 0
        self._parser = _Parser(reply_format)
        self._parse = self._parser.parse()

    @property
    def has_calls(self) -> bool:
        return any(part.kind == "call" for part in self.complete_parts)

    @property
    def complete_parts(self) -> list[Part]:
        """Leaves out a call that was cut off, which only a stream has to show."""
        last = self.parts[-1] if self.parts else None
        is_half_call = last and last.kind == "call" and self._parser.is_cut and from_json(last.text) is INVALID
        return self.parts[:-1] if is_half_call else self.parts

    @property
    def turn(self) -> Turn:
        parts = self.complete_parts
        text, reasoning = ("".join(part.text for part in parts if part.kind == kind) for kind in ("text", "reasoning"))
        calls = [Call(part.call_id, part.name, part.text) for part in parts if part.kind == "call"]
        return Turn("assistant", text, reasoning, calls)

    def add(self, text: str, *, is_last: bool = False, is_cut: bool = False) -> list[Delta]:
        """Returns what has become certain. `is_cut` says that a limit ended the text, and not the model."""
        scanner = self._parser.scanner
        scanner.text += text
        scanner.is_final, self._parser.is_cut = is_last, is_cut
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


class _Parser:
    """White space around thinking and calls is dropped. Markup that turns out to be no call stays as text."""

    def __init__(self, reply_format: ReplyFormat) -> None:
        self.scanner = Scanner()
        self.is_cut = False
        self._format = reply_format
        calls = reply_format.calls
        self._openers = list(filter(None, [calls.opener, *calls.other_openers])) if reply_format.functions else []

    def parse(self) -> Parse[None]:
        scanner, reply_format = self.scanner, self._format
        if (thinking := reply_format.thinking) and (yield from self._opens_thinking(thinking)):
            if not reply_format.continues_text:
                yield from scanner.skip()
            yield from self._read_run("reasoning", [thinking.closer])
            yield from scanner.accept_after_spaces(thinking.closer)
            yield from scanner.skip()
        if reply_format.functions and reply_format.calls.accepts_bare_json:
            start, scanner.has_run_out = scanner.position, False
            if (yield from read_json_calls(scanner, reply_format.functions)):
                yield from self._end_calls()
            else:
                scanner.position = start
        yield from self._read_run("text", [])
        scanner.emit("text", scanner.text[scanner.position :])

    def _opens_thinking(self, thinking: ThinkingFormat) -> Parse[bool]:
        if self._format.thinking_mode is not Thinking.OPTIONAL:
            return self._format.thinking_mode is Thinking.OPEN
        if (yield from self.scanner.accept_after_spaces(thinking.opener)):
            yield from self.scanner.accept(thinking.label)
            return True
        self.scanner.position = 0
        return False

    def _read_run(self, kind: Kind, closers: list[str]) -> Parse[None]:
        """Reads text and the calls within it. A model may write a call before it has closed its thinking."""
        scanner, calls = self.scanner, self._format.calls
        emit = partial(scanner.emit, kind)
        while (marker := (yield from scanner.stream_until(closers + self._openers, emit, trims=True))) in self._openers:
            start = scanner.position
            yield from scanner.skip()
            after_marker = scanner.position + len(marker)
            scanner.position = after_marker if marker == calls.opener else scanner.position
            scanner.has_run_out = False
            if (yield from calls.read(scanner, self._format.functions)):
                yield from self._end_calls()
            elif scanner.has_run_out and self.is_cut:
                scanner.position = len(scanner.text)
            else:
                emit(scanner.text[start:after_marker])
                scanner.position = after_marker

    def _end_calls(self) -> Parse[None]:
        """Drops the markup with which a text was cut off, be it a closing tag or the start of another call."""
        scanner = self.scanner
        yield from scanner.skip()
        start = scanner.position
        if self._openers and (yield from scanner.accept(self._openers[0])):
            scanner.position = start
        elif scanner.has_run_out and self.is_cut:
            scanner.position = len(scanner.text)
