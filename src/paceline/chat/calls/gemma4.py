"""Gemma 4's format: `<|tool_call>call:name{key:<|"|>text<|"|>,count:3}<tool_call|>`."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from paceline.chat.calls.base import CallFormat, Functions, arguments_rule, parameters
from paceline.chat.calls.json_calls import INVALID, from_json, stream_value, to_json
from paceline.chat.conversation import Function
from paceline.chat.scanner import Parse, Scanner
from paceline.loader.thinking import SPACES
from paceline.sampling.constraints import Rules

_QUOTE, _CLOSER = '<|"|>', "<tool_call|>"
_BRACKETS = {"{": "}", "[": "]"}
_MAX_DEPTH = 64
_FREE_STRING_KEYWORDS = {"type", "title", "description", "default", "$defs", "definitions"}


class Gemma4Calls(CallFormat):
    sign = opener = "<|tool_call>"

    def read(self, scanner: Scanner, functions: Functions) -> Parse[bool]:
        if not (yield from scanner.accept_after_spaces("call:")):
            return False
        name, marker = yield from scanner.read_until(["{", "\n"])
        if marker != "{" or not name:
            return False
        scanner.position -= 1
        scanner.emit("call", name)
        yield from _read_value(scanner, _MAX_DEPTH)
        yield from scanner.accept_after_spaces(_CLOSER)
        return True

    def write(self, name: str, arguments: Mapping[str, Any]) -> str:
        return f"{self.opener}call:{name}{_written(dict(arguments))}{_CLOSER}"

    def rule(self, rules: Rules, function: Function) -> str:
        """Only free strings get the model's own quotes. Any other value is JSON, which `read` accepts too."""
        members = []
        for parameter in sorted(parameters(function), key=lambda one: one.name.lower()):  # as the template has them
            if parameter.types == {"string"} and parameter.schema.keys() <= _FREE_STRING_KEYWORDS:
                value = f"{rules.literal(_QUOTE)} {rules.text_through(_QUOTE)}"
            else:
                value = arguments_rule(rules, function, parameter.schema)
            members.append((rules.add(f"{to_json(parameter.name + ':')} {value}"), parameter.is_required))
        # Built from the end: the members that may come first, and those that may come after a comma.
        first = later = '"}"'
        for member, is_required in reversed(members):
            first = rules.add(f"{member} {later}" + f" | {first}" * (not is_required))
            later = rules.add(f'"," {member} {later}' + f" | {later}" * (not is_required))
        return f"{to_json(f'call:{function.name}{{')} {first} {rules.literal(_CLOSER)}"


def _read_value(scanner: Scanner, depth: int) -> Parse[bool]:
    """Emits one value as JSON. Returns False if it is cut off or malformed."""
    emit = partial(scanner.emit, "arguments")
    if (yield from scanner.accept_after_spaces(_QUOTE)):
        emit('"')
        yield from scanner.stream_until([_QUOTE], lambda text: emit(to_json(text)[1:-1]))
        emit('"' * (is_closed := (yield from scanner.accept(_QUOTE))))
        return is_closed
    first = yield from scanner.peek()
    if first == '"':
        yield from stream_value(scanner, emit)
        return True
    if first in _BRACKETS:
        scanner.position += 1
        emit(first)
        return depth > 0 and (yield from _read_members(scanner, _BRACKETS[first], depth))
    pieces: list[str] = []
    while (character := (yield from scanner.peek())) and character not in ",}]<":
        pieces.append(character)
        scanner.position += 1
    word = "".join(pieces).strip()
    value = None if word == "None" else from_json(word)
    emit(to_json(word if value is INVALID else value) * bool(word))
    return bool(word)


def _read_members(scanner: Scanner, closing: str, depth: int) -> Parse[bool]:
    separator = ""
    while True:
        yield from scanner.skip(SPACES + ",")
        if (yield from scanner.accept(closing)):
            scanner.emit("arguments", closing)
            return True
        if closing == "}":
            key, marker = yield from scanner.read_until([":", _CLOSER])
            if marker != ":":
                return False
            separator += to_json(key.replace(_QUOTE, "").strip(SPACES + '"')) + ": "
        scanner.emit("arguments", separator)
        separator = ", "
        if not (yield from _read_value(scanner, depth - 1)):
            return False


def _written(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_written(member)}" for key, member in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_written, value)) + "]"
    return f"{_QUOTE}{value}{_QUOTE}" if isinstance(value, str) else to_json(value)
