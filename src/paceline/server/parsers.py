"""Streaming parsers that split generated text into thinking, content and tool calls.

A parser buffers text until no continuation could change its meaning, so the result does not depend on how the text was
cut into pieces. The last piece is fed with `final=True`.
"""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
_PYTHON_TAG = "<|python_tag|>"
_BETWEEN_CALLS = re.compile(r"[\s;,]*")


@dataclass(frozen=True)
class Call:
    """A tool call. Its fields are the keys of `function` in a response."""

    name: str
    arguments: str  # The arguments are a JSON object, as text.


class CallParser(Protocol):
    """Finds the tool calls of one format in a stream of text."""

    def feed(self, text: str, *, final: bool) -> tuple[str, list[Call]]:
        """Returns the content and the calls that have become certain. A malformed call is returned as content."""


class _Stage(Enum):
    """Where a ThinkingParser is in the generated text."""

    UNDECIDED = auto()  # The text so far may still turn out to be <think>.
    BEFORE_THINKING = auto()  # White space after <think> is being dropped.
    THINKING = auto()
    BEFORE_CONTENT = auto()  # White space after </think> is being dropped.
    CONTENT = auto()


class ThinkingParser:
    """Separates a leading <think> block from the content that follows it."""

    def __init__(self, *, is_open: bool) -> None:
        """`is_open` says that the prompt already ends with <think>."""
        self._stage = _Stage.BEFORE_THINKING if is_open else _Stage.UNDECIDED
        self._buffer = ""

    def feed(self, text: str, *, final: bool) -> tuple[str, str]:
        """Returns the thinking and the content that have become certain. White space around the thinking is dropped."""
        rest = self._buffer + text
        thinking = ""
        if self._stage is _Stage.UNDECIDED:
            if rest.lstrip().startswith(THINK_OPEN):
                self._stage = _Stage.BEFORE_THINKING
                rest = rest.lstrip().removeprefix(THINK_OPEN)
            elif final or not THINK_OPEN.startswith(rest.lstrip()):
                self._stage = _Stage.CONTENT
        if self._stage is _Stage.BEFORE_THINKING and (rest := rest.lstrip()):
            self._stage = _Stage.THINKING
        if self._stage is _Stage.THINKING:
            thinking, rest = _split_before(rest, THINK_CLOSE, final=final)
            if rest.lstrip().startswith(THINK_CLOSE):
                self._stage = _Stage.BEFORE_CONTENT
                rest = rest.lstrip().removeprefix(THINK_CLOSE)
        if self._stage is _Stage.BEFORE_CONTENT and (rest := rest.lstrip()):
            self._stage = _Stage.CONTENT
        if self._stage is _Stage.CONTENT:
            self._buffer = ""
            return thinking, rest
        self._buffer = rest
        return thinking, ""


class TaggedCallParser:
    """Parses the Hermes format, which Qwen uses: JSON between <tool_call> tags, anywhere in the text."""

    def __init__(self) -> None:
        self._buffer = ""
        self._search_from = 0  # No closing tag before this offset ends the buffered call.
        self._after_call = False

    def feed(self, text: str, *, final: bool) -> tuple[str, list[Call]]:
        self._buffer += text
        content = ""
        calls: list[Call] = []
        while True:
            if self._after_call:
                self._buffer = self._buffer.lstrip()
                self._after_call = not self._buffer
            plain, self._buffer = _split_before(self._buffer, CALL_OPEN, final=final)
            content += plain
            if not self._buffer.lstrip().startswith(CALL_OPEN):
                return content + (self._buffer if final else ""), calls
            start = self._buffer.index(CALL_OPEN) + len(CALL_OPEN)
            if parsed_calls := self._take_call(start, final=final):
                calls += parsed_calls
                self._after_call = True
            elif final:
                content += self._buffer[:start]
                self._buffer = self._buffer[start:]
            else:
                return content, calls
            self._search_from = 0

    def _take_call(self, start: int, *, final: bool) -> list[Call]:
        """Removes and returns the calls in the tag whose JSON begins at `start`. Returns none until they are valid."""
        # A closing tag may lie inside a JSON string, so each one is tried in turn.
        while (end := self._buffer.find(CALL_CLOSE, max(start, self._search_from))) >= 0:
            self._search_from = end + 1
            if calls := _parse_calls(self._buffer[start:end]):
                self._buffer = self._buffer[end + len(CALL_CLOSE) :]
                return calls
        if final and (calls := _parse_calls(self._buffer[start:])):  # Models often omit the last closing tag.
            self._buffer = ""
            return calls
        return []


class BareCallParser:
    """Parses Llama 3's format, where the whole text is JSON. Only a known function name tells a call from content."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self._buffer = ""
        self._is_content = False

    def feed(self, text: str, *, final: bool) -> tuple[str, list[Call]]:
        self._buffer += text
        body = self._buffer.lstrip().removeprefix(_PYTHON_TAG).lstrip()
        if not self._is_content and (body[:1] in "{" or _PYTHON_TAG.startswith(self._buffer.lstrip())):
            if not final:
                return "", []
            if (calls := _parse_calls(body)) and all(call.name in self._names for call in calls):
                return "", calls
        self._is_content = True
        content, self._buffer = self._buffer, ""
        return content, []


@dataclass(frozen=True)
class ChainedCallParser:
    """Accepts two formats, by giving the second parser whatever the first returns as content."""

    first: CallParser
    second: CallParser

    def feed(self, text: str, *, final: bool) -> tuple[str, list[Call]]:
        text, calls = self.first.feed(text, final=final)
        text, more_calls = self.second.feed(text, final=final)
        return text, calls + more_calls


def _split_before(text: str, marker: str, *, final: bool) -> tuple[str, str]:
    """Splits `text` before `marker` and the white space that precedes it.

    Unless `final` is set, an end of the text that could still become the marker counts as the marker.
    """
    if (marker_start := text.find(marker)) < 0:
        starts = () if final else range(max(0, len(text) - len(marker) + 1), len(text))
        marker_start = next((start for start in starts if marker.startswith(text[start:])), len(text))
    cut = len(text[:marker_start].rstrip())
    return text[:cut], text[cut:]


def _parse_calls(text: str) -> list[Call]:
    """Parses calls that stand in a row or in a JSON list. Returns none if the text holds anything else."""
    values = []
    rest = text.strip()
    try:
        while rest:
            value, end = json.JSONDecoder(strict=False).raw_decode(rest)
            values += value if isinstance(value, list) else [value]
            rest = _BETWEEN_CALLS.sub("", rest[end:], count=1)
        return [_parse_call(value) for value in values]
    except (ValueError, RecursionError):
        return []


def _parse_call(value: object) -> Call:
    if isinstance(value, dict) and isinstance(value.get("name"), str):
        arguments = value.get("arguments", value.get("parameters", {}))
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if isinstance(arguments, dict):
            return Call(value["name"], json.dumps(arguments, ensure_ascii=False, allow_nan=False))
    raise ValueError("not a call")
