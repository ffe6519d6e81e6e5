"""Calls that are JSON objects with a name and arguments, which several formats share."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from paceline.chat.calls.argument_rules import json_arguments_rule, repeated
from paceline.chat.calls.base import Functions, Invocation
from paceline.chat.conversation import Function
from paceline.chat.scanner import Parse, Scanner
from paceline.loader.thinking import SPACES
from paceline.sampling.constraints import Rules

_ARGUMENT_KEYS = ("arguments", "parameters")
_CALL_KEYS = {"name", "id", "type"}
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


def write_json_call(call: Invocation, key: str = "arguments") -> str:
    name, arguments = call
    return to_json({"name": name, key: arguments})


def write_json_list(calls: Sequence[Invocation]) -> str:
    return f"[{', '.join(map(write_json_call, calls))}]"


def json_list_rule(call: str, *, allows_several: bool) -> str:
    calls = repeated(call, '", "', 1, None if allows_several else 1)
    return f'" "? "[" {calls} "]"'


def json_call_rule(rules: Rules, function: Function, key: str = "arguments") -> str:
    opening = f'{{"name": {to_json(function.name)}, "{key}": '
    return f'{to_json(opening)} {json_arguments_rule(rules, function)} "}}"'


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


def read_json_calls(scanner: Scanner, functions: Functions) -> Parse[bool]:
    """Reads calls that stand in a row or in a list."""
    is_list = yield from scanner.accept_after_spaces("[")
    yield from scanner.skip()
    if not (yield from _read_json_call(scanner, functions)):
        return False
    while True:
        start = scanner.position
        yield from scanner.skip(SPACES + ",;")
        if not (yield from _read_json_call(scanner, functions)):
            scanner.position = start
            break
    if is_list:
        yield from scanner.accept_after_spaces("]")
    return True


def _read_json_call(scanner: Scanner, functions: Functions) -> Parse[bool]:
    """The arguments are streamed if they follow the name, as they nearly always do."""
    if not (yield from scanner.accept("{")):
        return False
    fields: dict[str, Any] = {}
    while (key := (yield from _read_key(scanner))) is not None:
        if key in _ARGUMENT_KEYS and "name" in fields and (yield from scanner.peek()) == "{":
            if key == "parameters" and "description" in fields:
                return False  # The model is repeating the function's definition.
            scanner.emit("call", fields["name"])
            yield from stream_value(scanner, partial(scanner.emit, "arguments"))
            yield from _read_after_arguments(scanner, functions[fields["name"]])
            return True
        fields[key] = value = yield from read_value(scanner)
        if key == "name" and not (isinstance(value, str) and value in functions):
            return False
    if not (yield from scanner.accept("}")) or "name" not in fields:
        return False
    given = [fields[key] for key in _ARGUMENT_KEYS if key in fields]
    if not given and fields.keys() - _CALL_KEYS:
        return False  # It has put its arguments somewhere else, and would be called without them.
    arguments = given[0] if given and given[0] not in (None, "") else {}
    arguments = from_json(arguments) if isinstance(arguments, str) else arguments
    if isinstance(arguments, dict):
        scanner.emit("call", fields["name"])
        scanner.emit("arguments", to_json(arguments))
    return isinstance(arguments, dict)


def _read_after_arguments(scanner: Scanner, function: Function) -> Parse[None]:
    """A parameter that follows a brace too many stays with the arguments, which are then as malformed as the call."""
    start = scanner.position
    while (key := (yield from _read_key(scanner))) is not None:
        yield from read_value(scanner)
        if key not in _CALL_KEYS and function.schema.declares(key):
            scanner.emit("arguments", scanner.text[start : scanner.position])
            start = scanner.position
    yield from scanner.accept("}")


def _read_key(scanner: Scanner) -> Parse[str | None]:
    yield from scanner.skip(SPACES + ",")
    if (yield from scanner.peek()) != '"':
        return None
    key = yield from read_value(scanner)
    yield from scanner.skip(SPACES + ":")
    return key if isinstance(key, str) else ""
