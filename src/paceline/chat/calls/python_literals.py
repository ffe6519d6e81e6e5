"""Turns a literal of Python or JSON, or a mixture of the two, into JSON as it arrives.

`ast.literal_eval` would need the whole value first, and knows neither `true` nor JSON's surrogate pairs.
"""

import codecs
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from string import hexdigits, octdigits

from paceline.chat.calls.argument_rules import PYTHON_WORDS
from paceline.chat.calls.json_calls import INVALID, from_json, to_json
from paceline.chat.scanner import Parse, Scanner
from paceline.loader.thinking import SPACES

Write = Callable[[str], None]

_CLOSINGS = {"{": "}", "[": "]", "(": ")"}
_QUOTES = [prefix + quote for prefix in ("", "r") for quote in ('"""', "'''", '"', "'")]
_NUM_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_MAX_DEPTH = 100


def stream_literal(scanner: Scanner, write: Write, depth: int = 0) -> Parse[bool]:
    """Returns False where the value is cut off or malformed."""
    if opening := (yield from _accept_quote(scanner)):
        return (yield from _stream_string(scanner, write, opening))
    if opening := (yield from scanner.accept_one(_CLOSINGS)):
        return depth < _MAX_DEPTH and (yield from _stream_members(scanner, write, opening, depth + 1))
    if (value := (yield from _read_scalar(scanner))) is not INVALID:
        write(to_json(value))
    return value is not INVALID


def _stream_members(scanner: Scanner, write: Write, opening: str, depth: int) -> Parse[bool]:
    is_object, count, may_go_on = opening == "{", 0, True
    write("{" if is_object else "[")
    while not (yield from scanner.accept_after_spaces(_CLOSINGS[opening])):
        write(", " * bool(count))
        if not may_go_on or (is_object and not (yield from _stream_key(scanner, write))):
            return False
        if not (yield from stream_literal(scanner, write, depth)):
            return False
        count, may_go_on = count + 1, (yield from scanner.accept_after_spaces(","))
    if opening == "(" and count == 1 and not may_go_on:
        return False  # It was no tuple, and its bracket has been sent.
    write("}" if is_object else "]")
    return True


def _stream_key(scanner: Scanner, write: Write) -> Parse[bool]:
    if opening := (yield from _accept_quote(scanner)):
        yield from _stream_string(scanner, write, opening)
    elif (value := (yield from _read_scalar(scanner))) is INVALID:
        return False
    else:
        write(f'"{to_json(value)}"')
    write(": ")
    return (yield from scanner.accept_after_spaces(":"))


def _accept_quote(scanner: Scanner) -> Parse[str | None]:
    yield from scanner.skip()
    return (yield from scanner.accept_one(_QUOTES))


def _stream_string(scanner: Scanner, write: Write, opening: str) -> Parse[bool]:
    def write_text(text: str) -> None:
        write(to_json(text)[1:-1])

    quote = opening.removeprefix("r")
    write('"')
    while (yield from scanner.stream_until([quote, "\\"], write_text)) == "\\":
        scanner.position += 1
        letter = yield from scanner.peek()
        scanner.position += len(letter)
        escape = "\\" + letter + ((yield from _read_digits(scanner, letter)) if opening == quote else "")
        if opening != quote:
            write_text(escape)
        elif (letter == "u" and len(escape) == len(r"\u0000")) or (letter == "/" and quote == '"'):
            write(escape)  # JSON has it too, and joins the halves of a surrogate pair.
        else:
            write_text(_unescaped(escape))
    if is_closed := (yield from scanner.accept(quote)):
        write('"')
    return is_closed


def _read_digits(scanner: Scanner, letter: str) -> Parse[str]:
    digits, count = (octdigits, 2) if letter and letter in octdigits else (hexdigits, _NUM_HEX_DIGITS.get(letter, 0))
    start = scanner.position
    while scanner.position < start + count and (digit := (yield from scanner.peek())) and digit in digits:
        scanner.position += 1
    return scanner.text[start : scanner.position]


def _unescaped(escape: str) -> str:
    """As in Python, a backslash stays where it begins no escape, as it often does in a path or a pattern."""
    if escape[1:2] in "\n\\'\"abfnrtvxU0123":
        with suppress(UnicodeError):
            return codecs.decode(escape, "unicode_escape").encode().decode()  # Half a surrogate pair cannot be sent.
    return escape


def _read_scalar(scanner: Scanner) -> Parse[object]:
    word = yield from scanner.read_word(SPACES + ",:()[]{}<\"'")
    if word in PYTHON_WORDS:
        return PYTHON_WORDS[word]
    for convert in partial(int, base=0), float:
        with suppress(ValueError):
            return from_json(to_json(convert(word)))
    return from_json(word)
