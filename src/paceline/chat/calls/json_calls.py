"""Calls that are JSON objects with a name and arguments, which several formats share."""

import json
from collections.abc import Callable, Container, Mapping
from functools import partial
from typing import Any

from paceline.chat.calls.base import arguments_rule
from paceline.chat.conversation import Function
from paceline.chat.scanner import Parse, Scanner
from paceline.loader.thinking import SPACES
from paceline.sampling.constraints import Rules

_ARGUMENT_KEYS = ("arguments", "parameters")
INVALID = object()


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def from_json(text: str) -> Any:
    """Returns INVALID for anything that could not be written as JSON again."""
    try:
        value = json.loads(text, strict=False)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        return INVALID
    return value


def write_json_call(name: str, arguments: Mapping[str, Any], key: str = "arguments") -> str:
    return to_json({"name": name, key: arguments})


def json_call_rule(rules: Rules, function: Function, key: str = "arguments") -> str:
    opening = f'{{"name": {to_json(function.name)}, "{key}": '
    return f'{to_json(opening)} {arguments_rule(rules, function)} "}}"'


def stream_value(scanner: Scanner, write: Callable[[str], None]) -> Parse[None]:
    """Writes one JSON value. Models put raw line ends into strings, so those are escaped."""
    depth, in_string, is_escaped = 0, False, False
    while character := (yield from scanner.peek()):
        # A "<" outside a string begins the closing tag of a call that lacks a brace.
        if not in_string and (character == "<" or (not depth and character in ",}]")):
            return
        scanner.position += 1
        write(to_json(character)[1:-1] if in_string and character < " " and not is_escaped else character)
        if in_string:
            in_string = is_escaped or character != '"'
            is_escaped = character == "\\" and not is_escaped
        else:
            in_string = character == '"'
            depth += (character in "{[") - (character in "}]")
        if not (depth or in_string) and character in '"}]':
            return


def read_value(scanner: Scanner) -> Parse[Any]:
    pieces: list[str] = []
    yield from stream_value(scanner, pieces.append)
    return from_json("".join(pieces))


def read_json_calls(scanner: Scanner, names: Container[str] | None = None) -> Parse[bool]:
    """Reads calls that stand in a row or in a list. With `names`, an object with any other name is no call."""
    is_list = yield from scanner.accept_after_spaces("[")
    num_calls = 0
    while True:
        start = scanner.position
        yield from scanner.skip(SPACES + ",;" * bool(num_calls))
        if not (yield from _read_json_call(scanner, names)):
            scanner.position = start
            break
        num_calls += 1
    if is_list:
        yield from scanner.accept_after_spaces("]")
    return num_calls > 0


def _read_json_call(scanner: Scanner, names: Container[str] | None) -> Parse[bool]:
    """The arguments are streamed if they follow the name, as they nearly always do."""
    if not (yield from scanner.accept("{")):
        return False
    name, arguments, has_begun = "", {}, False
    while True:
        yield from scanner.skip(SPACES + ",")
        if (yield from scanner.peek()) != '"':
            break
        key = yield from read_value(scanner)
        yield from scanner.skip(SPACES + ":")
        if key in _ARGUMENT_KEYS and name and not has_begun and (yield from scanner.peek()) == "{":
            has_begun = True
            scanner.emit("call", name)
            yield from stream_value(scanner, partial(scanner.emit, "arguments"))
            continue
        value = yield from read_value(scanner)
        if key == "name" and not has_begun:
            if not isinstance(value, str) or (names is not None and value not in names):
                return False
            name = value
        elif key in _ARGUMENT_KEYS:
            arguments = from_json(value) if isinstance(value, str) else value
    if (yield from scanner.accept("}")) and name and not has_begun and isinstance(arguments, dict):
        scanner.emit("call", name)
        scanner.emit("arguments", to_json(arguments))
        return True
    return has_begun
