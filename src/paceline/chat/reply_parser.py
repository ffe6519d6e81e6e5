"""Decides which of a model's text is thinking, which is a call, and which is its answer."""

import re
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from paceline.chat.calls.base import CallFormat, Functions
from paceline.chat.calls.harmony import MESSAGE_ENDS, read_header
from paceline.chat.calls.json_calls import from_json, read_json_calls
from paceline.chat.scanner import Event, Kind, Parse, Scanner
from paceline.loader import harmony
from paceline.loader.thinking import SPACES, Thinking, ThinkingFormat

_MAX_MARKER_LENGTH = 16
_CODE_MARK = re.compile(r"(?P<fence>^[ \t]*```(?![^\n]*```))|`+|\n\n?", re.MULTILINE)


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    """What one prompt's replies may hold."""

    calls: CallFormat
    functions: Functions
    max_calls: int | None = None
    thinking: ThinkingFormat | None = None
    thinking_mode: Thinking = Thinking.OFF
    has_thinking_budget: bool = False  # so that the closer may have been forced into the middle of a call
    continues_text: bool = False  # so that white space at the start is a part of it
    has_grammar: bool = False  # so that a call counts only where the grammar holds it to its schema
    allows_text_before_calls: bool = True  # Otherwise the text is structured output, and markup in it is data.
    holds_calls: bool = False  # until they are whole, for an API that has no place for malformed arguments


class _Found(NamedTuple):
    """Well-formed calls, and where in the text they stand."""

    start: int
    end: int
    events: list[Event]


class ReplyParser:
    """White space around thinking and calls is dropped. Markup that turns out to be no call stays as text."""

    def __init__(self, reply_format: ReplyFormat) -> None:
        self.scanner = Scanner()
        self._found: list[_Found] = []
        self._ends_inside_call = False
        self._begun_kinds: set[Kind] = set()
        self._answer_closers: list[str] = []  # The closer is here once the answer has begun with its opener.
        self._format = reply_format
        calls = reply_format.calls
        self._openers = list(filter(None, [calls.opener, *calls.other_openers])) if reply_format.functions else []

    def parse(self) -> Parse[None]:
        scanner, reply_format = self.scanner, self._format
        if reply_format.calls.has_headers:
            yield from self._read_messages()
            return
        if (thinking := reply_format.thinking) and (yield from self._opens_thinking(thinking)):
            if not reply_format.continues_text:
                yield from scanner.skip()
            yield from self._read_thinking(thinking.closer)
            yield from scanner.accept_after_spaces(thinking.closer)
            yield from scanner.skip()
            if thinking.answer_opener and (yield from scanner.accept(thinking.answer_opener)):
                self._answer_closers = [thinking.answer_closer]
                yield from scanner.skip()
        if reply_format.functions and reply_format.calls.accepts_bare_json:
            yield from self._read_bare_calls()
        yield from self._read_answer()
        scanner.emit("text", scanner.text[scanner.position :])

    def _read_messages(self) -> Parse[None]:
        """Each header says what its message is. A preamble is text, and so is a message that has no header."""
        scanner, reply_format = self.scanner, self._format
        if reply_format.thinking_mode is Thinking.OPEN:
            yield from self._read_body("reasoning")
        elif reply_format.continues_text:
            yield from self._read_body("text", is_answer=True)
        while (yield from scanner.peek()):
            start, scanner.has_run_out = scanner.position, False
            header = yield from read_header(scanner)
            if header and not header.recipient:
                kind: Kind = "reasoning" if header.is_thinking else "text"
                yield from self._read_body(kind, is_answer=header.channel == harmony.FINAL)
                continue
            if header:
                scanner.position = start
                reading = reply_format.calls.read(scanner, reply_format.functions)
                if (yield from self._read_calls(reading, holds=reply_format.holds_calls)):
                    start = scanner.position
            if scanner.has_run_out and scanner.is_cut:
                return
            yield from self._read_body("text", scanner.text[start : scanner.position], is_answer=not header)

    def _read_body(self, kind: Kind, markup: str = "", *, is_answer: bool = False) -> Parse[None]:
        """Reads through the start of the next message. `markup` has been read, and turned out to be no call.

        An answer should be the last message, so a marker that it quotes, or that structured output holds, is text.
        """
        scanner, prose = self.scanner, _Prose(self.scanner)
        line_end = "\n" * (kind in self._begun_kinds)

        def emit(text: str) -> None:
            nonlocal line_end
            if text:
                scanner.emit(kind, line_end + text)
                self._begun_kinds.add(kind)
                line_end = ""

        emit(markup)
        while marker := (yield from scanner.stream_until(MESSAGE_ENDS, emit)):
            is_text = is_answer and (self._format.has_grammar or prose.is_quoting())
            scanner.position, scanner.has_run_out = scanner.position + len(marker), False
            if not is_text and (yield from scanner.accept(harmony.START)):
                return
            if scanner.has_run_out:
                scanner.position = len(scanner.text)
            else:
                emit(marker)

    def _opens_thinking(self, thinking: ThinkingFormat) -> Parse[bool]:
        if self._format.thinking_mode is not Thinking.OPTIONAL:
            return self._format.thinking_mode is Thinking.OPEN
        if (yield from self.scanner.accept_after_spaces(thinking.opener)):
            yield from self.scanner.accept(thinking.label)
            return True
        self.scanner.position = 0
        return False

    def _read_thinking(self, closer: str) -> Parse[None]:
        """A call inside thinking that later closes was only considered. One that never closes gives up its last."""
        scanner, emit = self.scanner, partial(self.scanner.emit, "reasoning")
        prose = _Prose(scanner)
        while (
            marker := (yield from scanner.stream_until([closer, *self._openers], emit, trims=True))
        ) in self._openers:
            start = scanner.position
            yield from scanner.skip()
            after_marker = scanner.position + len(marker)
            if not prose.is_quoting() and (yield from self._begins_call(marker)):
                scanner.position = start
                yield from self._read_thinking_with_calls(closer)
                return
            before_closer = scanner.text[after_marker : scanner.position].partition(closer)[0]
            emit(self._pass_over(start, after_marker, after_marker + len(before_closer)))

    def _begins_call(self, marker: str) -> Parse[bool]:
        with self.scanner.holding() as events:
            for _ in self._read_from(marker):
                if events:
                    break
                yield
        return bool(events)

    def _read_thinking_with_calls(self, closer: str) -> Parse[None]:
        scanner, start = self.scanner, self.scanner.position
        is_closed = yield from scanner.stream_until([closer], lambda _: None)
        end = scanner.position
        if is_closed and not self._format.has_thinking_budget and self._parse_alone(start, end, is_cut=True)[1]:
            yield from scanner.run_out()  # The closer may be a part of an argument.
            end = self._first_closer_outside_calls(start, closer)
        if end < len(scanner.text) or scanner.is_cut:
            scanner.emit("reasoning", scanner.text[start:end].rstrip(SPACES))
        else:
            self._give_up_last_calls(start)
        scanner.position = end

    def _first_closer_outside_calls(self, start: int, closer: str) -> int:
        """A call that holds the closer, and ends where a call after that does, was begun and then dropped."""
        text = self.scanner.text
        at = text.find(closer, start)
        for found in self._parse_alone(start, len(text), is_cut=False)[0]:
            if at < found.start:  # or there is none
                break
            if at < found.end:
                later, _ = self._parse_alone(at + len(closer), found.end, is_cut=False)
                if later and later[-1].end == found.end:
                    break
                at = text.find(closer, found.end)
        return at if at >= 0 else len(text)

    def _give_up_last_calls(self, start: int) -> None:
        scanner, text = self.scanner, self.scanner.text
        found, _ = self._parse_alone(start, len(text), is_cut=False)
        first = len(found) - 1
        while first > 0 and not text[found[first - 1].end : found[first].start].strip(SPACES):
            first -= 1
        scanner.emit("reasoning", text[start : found[first].start if found else None].rstrip(SPACES))
        if found:
            scanner.events += [event for one in found[first:] for event in one.events]
            scanner.emit("reasoning", text[found[-1].end :].strip(SPACES))

    def _parse_alone(self, start: int, end: int, *, is_cut: bool) -> tuple[list[_Found], bool]:
        """Reads a part of the text as an answer. Returns its calls, and whether it ends inside one."""
        parser = ReplyParser(replace(self._format, holds_calls=True, has_grammar=False, allows_text_before_calls=True))
        scanner = parser.scanner
        scanner.text, scanner.position, scanner.is_final, scanner.is_cut = self.scanner.text[:end], start, True, is_cut
        next(parser._read_answer(), None)
        return parser._found, parser._ends_inside_call

    def _read_bare_calls(self) -> Parse[None]:
        scanner, start = self.scanner, self.scanner.position
        if self._format.has_grammar and (yield from scanner.peek()) != "{":
            return
        reading = read_json_calls(scanner, self._format.functions)
        if not (yield from self._read_calls(reading, holds=self._format.holds_calls)):
            scanner.position = start

    def _read_answer(self) -> Parse[None]:
        scanner, reply_format = self.scanner, self._format
        emit, prose = partial(scanner.emit, "text"), _Prose(scanner)
        while marker := (yield from scanner.stream_until(self._openers + self._answer_closers, emit, trims=True)):
            start = scanner.position
            yield from scanner.skip()
            after_marker = scanner.position + len(marker)
            if marker in self._answer_closers:  # It is markup only at the reply's end.
                scanner.position = after_marker
                yield from scanner.skip()
                if (yield from scanner.peek()):
                    emit(scanner.text[start:after_marker])
                    scanner.position = after_marker
                continue
            is_quoted, is_mid_line = prose.is_quoting(), prose.is_mid_line()
            is_unchecked = reply_format.has_grammar and is_mid_line and marker != reply_format.calls.opener
            if not (is_quoted or is_unchecked or (prose.has_text and not reply_format.allows_text_before_calls)):
                # Markup in the middle of a line may be a sentence about calls, so it is a call only once it is whole.
                holds = reply_format.holds_calls or is_mid_line
                if (yield from self._read_calls(self._read_from(marker), holds=holds)):
                    prose = _Prose(scanner)
                    continue
                if scanner.has_run_out and scanner.is_cut:
                    scanner.position = len(scanner.text)
                    return
            emit(self._pass_over(start, after_marker, scanner.position))

    def _pass_over(self, start: int, after_marker: int, failed_at: int) -> str:
        """Moves past markup that is no call, and returns it.

        Only its end, where another marker may begin, is read again. So the time is linear, and what the arguments of
        a malformed call hold is not taken for a call.
        """
        text = self.scanner.text
        end = max(after_marker, failed_at - _MAX_MARKER_LENGTH)
        self.scanner.position = after_marker + len(text[after_marker:end].rstrip(SPACES))
        return text[start : self.scanner.position]

    def _read_from(self, marker: str) -> Parse[bool]:
        calls = self._format.calls
        self.scanner.position += len(marker) * (marker == calls.opener)
        return (yield from calls.read(self.scanner, self._format.functions))

    def _read_calls(self, reading: Parse[bool], *, holds: bool) -> Parse[bool]:
        """Returns whether the text that was read has been dealt with. Calls that are held and malformed have not."""
        scanner, start = self.scanner, self.scanner.position
        scanner.has_run_out = False
        if holds:
            with scanner.holding() as events:
                yield from reading
            whole = events[: _num_well_formed(events)]
            self._ends_inside_call = len(whole) < len(events) and scanner.has_run_out and scanner.is_cut
            if not events or (len(whole) < len(events) and not self._ends_inside_call):
                return False
            scanner.events += whole
            self._found.append(_Found(start, scanner.position, whole))
        elif not (yield from reading):
            return False
        yield from self._end_calls()
        return True

    def _end_calls(self) -> Parse[None]:
        """Drops the markup with which a text was cut off, be it a closing tag or the start of another call."""
        scanner = self.scanner
        yield from scanner.skip()
        start = scanner.position
        if self._openers and (yield from scanner.accept(self._openers[0])):
            scanner.position = start
        elif scanner.has_run_out and scanner.is_cut:
            scanner.position = len(scanner.text)


def _num_well_formed(events: list[Event]) -> int:
    """How many events come before the first call whose arguments are not a JSON object."""
    starts = [index for index, event in enumerate(events) if event.kind == "call"]
    for start, end in zip(starts, [*starts[1:], len(events)], strict=False):
        if not isinstance(from_json("".join(event.text for event in events[start + 1 : end])), dict):
            return start
    return len(events)


class _Prose:
    """Follows the Markdown of the text from where it is made up to the scanner's position."""

    def __init__(self, scanner: Scanner) -> None:
        self.has_text = False
        self._scanner = scanner
        self._start = self._read = scanner.position
        self._in_fence = self._in_span = self._quotes_markup = False

    def is_quoting(self) -> bool:
        """Whether a marker here stands in a code block, or in a code span that begins with a marker."""
        text, end = self._scanner.text, self._scanner.position
        lead = "" if self._read == self._start else "_"
        self.has_text |= bool(text[self._read : end].strip(SPACES))
        for mark in _CODE_MARK.finditer(lead + text[self._read : end]):
            self._in_fence ^= bool(mark["fence"])
            self._in_span = mark[0].startswith("`") and not (mark["fence"] or self._in_span)
            self._quotes_markup &= mark[0] == "\n"
        self._read = end
        self._quotes_markup |= self._in_span and text[end - 1] == "`"
        return self._in_fence or self._quotes_markup

    def is_mid_line(self) -> bool:
        text, end = self._scanner.text, self._scanner.position
        return bool(text[max(self._start, text.rfind("\n", self._start, end)) : end].strip(SPACES))
