"""Reads a model's text as it arrives.

A parser is a generator that yields whenever it needs more text. It never sees where one piece ended and the next began,
so its result cannot depend on how the text was cut.
"""

import re
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Literal, NamedTuple, TypeAlias, TypeVar

from paceline.loader.thinking import SPACES

_Result = TypeVar("_Result")
Parse: TypeAlias = Generator[None, None, _Result]
Kind = Literal["reasoning", "text", "call", "arguments"]


class Event(NamedTuple):
    """A piece of a reply. The text of a `call` is the function's name, and its `arguments` follow as JSON."""

    kind: Kind
    text: str


class Scanner:
    def __init__(self) -> None:
        self.text = ""
        self.position = 0
        self.is_final = False
        self.is_cut = False  # whether a limit ended the text, and not the model
        self.has_run_out = False  # whether a read has failed because the text had ended
        self.events: list[Event] = []
        self._held: list[Event] | None = None

    def emit(self, kind: Kind, text: str) -> None:
        if text:
            (self.events if self._held is None else self._held).append(Event(kind, text))

    @contextmanager
    def holding(self) -> Iterator[list[Event]]:
        """Collects what is emitted, for the caller to pass on or drop."""
        self._held = []
        yield self._held
        self._held = None

    def run_out(self) -> Parse[None]:
        """Waits for all of the text, and moves to its end."""
        while not self.is_final:
            yield
        self.position, self.has_run_out = len(self.text), True

    def peek(self) -> Parse[str]:
        """Returns the next character, or an empty string at the end."""
        while self.position == len(self.text) and not self.is_final:
            yield
        self.has_run_out |= self.position == len(self.text)
        return self.text[self.position : self.position + 1]

    def accept(self, literal: str) -> Parse[bool]:
        """Reads `literal` if it comes next."""
        while len(rest := self.text[self.position : self.position + len(literal)]) < len(literal):
            if not literal.startswith(rest):
                break
            if self.is_final:
                self.has_run_out = True
                break
            yield
        self.position += len(literal) * (rest == literal)
        return rest == literal

    def accept_one(self, choices: Iterable[str], ending: str = "") -> Parse[str | None]:
        """Reads the first choice that comes next with `ending` after it, and returns that choice."""
        for choice in choices:
            if (yield from self.accept(choice + ending)):
                return choice
        return None

    def skip(self, characters: str = SPACES) -> Parse[None]:
        while (character := (yield from self.peek())) and character in characters:
            self.position += 1

    def read_word(self, stops: str) -> Parse[str]:
        """Reads up to the first of the characters in `stops`."""
        start = self.position
        while (character := (yield from self.peek())) and character not in stops:
            self.position += 1
        return self.text[start : self.position]

    def accept_after_spaces(self, literal: str) -> Parse[bool]:
        yield from self.skip()
        return (yield from self.accept(literal))

    def stream_until(self, markers: Sequence[str], write: Callable[[str], None], *, trims: bool = False) -> Parse[str]:
        """Writes the text up to the first marker, and returns that marker, which it does not read.

        At the end of the text it returns an empty string. With `trims` it stops before any white space there.
        """
        searched, pattern = self.position, _any_of(*markers)
        while True:
            found = pattern.search(self.text, searched)
            end, marker = (found.start(), found[0]) if found else (len(self.text), "")
            searched = end if self.is_final else min(end, self._first_possible_start(markers, searched))
            certain = self.text[self.position : searched]
            certain = certain.rstrip(SPACES) if trims else certain
            write(certain)
            self.position += len(certain)
            if self.is_final or (marker and searched == end):
                self.has_run_out |= not marker
                return marker
            yield

    def read_until(self, markers: Sequence[str]) -> Parse[tuple[str, str]]:
        """Returns the text before the first marker, and the marker, which it reads too."""
        pieces: list[str] = []
        marker = yield from self.stream_until(markers, pieces.append)
        self.position += len(marker)
        return "".join(pieces), marker

    def _first_possible_start(self, markers: Sequence[str], first: int) -> int:
        """Where the text's end begins to look like the start of a marker."""
        end = len(self.text)
        starts = range(max(first, end - max(map(len, markers), default=0) + 1), end)
        return next(
            (at for at in starts if any(one.startswith(self.text[at:]) and len(one) > end - at for one in markers)), end
        )


@cache
def _any_of(*markers: str) -> re.Pattern[str]:
    """A search for each marker in turn would read all of the text for one that never comes, at every call."""
    return re.compile("|".join(map(re.escape, sorted(markers))) or "(?!)")
