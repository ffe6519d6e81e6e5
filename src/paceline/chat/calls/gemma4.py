"""Gemma 4's format: `<|tool_call>call:name{key:<|"|>text<|"|>,count:3}<tool_call|>`."""

import re
from collections.abc import Sequence
from functools import partial

from paceline.chat.calls.argument_rules import ArgumentRules, MemberSyntax, repeated
from paceline.chat.calls.base import CallFormat, Functions, Invocation
from paceline.chat.calls.json_calls import INVALID, from_json, read_value, stream_value, to_json
from paceline.chat.conversation import Function
from paceline.chat.scanner import Parse, Scanner
from paceline.chat.tool_schema import Option
from paceline.loader.thinking import SPACES
from paceline.sampling.constraints import Rules
from paceline.sampling.schema import JSON_TYPES

_OPENER, _QUOTE, _CLOSER = "<|tool_call>", '<|"|>', "<tool_call|>"
_BRACKETS = {"{": "}", "[": "]"}
_PUNCTUATION = ',{}[]<"\n'
_PLAIN_KEY = r'[^,:{}\[\]<"\s]([^,:{}\[\]<"\n]*[^,:{}\[\]<"\s])?'
_MAX_DEPTH = 100


class Gemma4Calls(CallFormat):
    sign = opener = _OPENER

    def read(self, scanner: Scanner, functions: Functions) -> Parse[bool]:
        if not (yield from scanner.accept_after_spaces("call:")):
            return False
        if (name := (yield from scanner.accept_one(functions, "{"))) is None:
            return False
        scanner.emit("call", name)
        yield from _Reader(scanner, functions[name]).read_members("{")
        yield from scanner.accept_after_spaces(_CLOSER)
        return True

    def write(self, calls: Sequence[Invocation]) -> str:
        return "".join(f"{self.opener}call:{name}{_written(dict(arguments))}{_CLOSER}" for name, arguments in calls)

    def rule(self, rules: Rules, function: Function) -> str:
        return f"{to_json(f'call:{function.name}{{')} {_GemmaRules(rules, function).build()} {rules.literal(_CLOSER)}"


class _Reader:
    """Emits the arguments as JSON. Its methods return False where they are cut off or malformed."""

    def __init__(self, scanner: Scanner, function: Function) -> None:
        self._scanner = scanner
        self._function = function
        self._emit = partial(scanner.emit, "arguments")
        self._closings: list[str] = []  # of the objects and arrays that are open

    def read_members(self, opening: str) -> Parse[bool]:
        scanner, separator = self._scanner, ""
        self._emit(opening)
        self._closings.append(_BRACKETS[opening])
        while len(self._closings) <= _MAX_DEPTH:
            yield from scanner.skip(SPACES + ",")
            if (yield from scanner.accept(self._closings[-1])):
                self._emit(self._closings.pop())
                return True
            if opening == "{":
                if (key := (yield from self._read_key())) is None:
                    break
                separator += f"{to_json(key)}: "
            self._emit(separator)
            separator = ", "
            if not (yield from self._read_value()):
                break
        return False

    def _read_key(self) -> Parse[str | None]:
        scanner, start = self._scanner, self._scanner.position
        if (yield from scanner.accept(_QUOTE)):
            key, _ = yield from scanner.read_until([_QUOTE])
        elif (yield from scanner.peek()) == '"':
            key = yield from read_value(scanner)
        else:  # A key may hold colons, as in xml:lang, and so may a word that the model has not quoted.
            word = yield from scanner.read_word(_PUNCTUATION)
            key, _, value = word.rpartition(":")
            if value.strip() and (from_json(value) is INVALID or not self._function.schema.declares(key)):
                key = word.partition(":")[0]
            scanner.position = start + len(key)
            if not (key := key.strip()):
                return None
        return key if isinstance(key, str) and (yield from scanner.accept_after_spaces(":")) else None

    def _read_value(self) -> Parse[bool]:
        scanner = self._scanner
        if (yield from scanner.accept_after_spaces(_QUOTE)):
            return (yield from self._read_string())
        first = yield from scanner.peek()
        if first == '"':
            yield from stream_value(scanner, self._emit)
            return True
        if first in _BRACKETS:
            scanner.position += 1
            return (yield from self.read_members(first))
        word = (yield from scanner.read_word(",}]<")).strip()
        value = None if word == "None" else from_json(word)  # The template prints null so.
        self._emit(to_json(word if value is INVALID else value) * bool(word))
        return bool(word)

    def _read_string(self) -> Parse[bool]:
        """Nothing is escaped, so a quote ends the string only if the rest of the call can follow it."""
        scanner, counted = self._scanner, self._scanner.position
        is_in_inner_call, num_inner_quotes = False, 0  # A string may quote a whole call.
        self._emit('"')
        while (yield from scanner.stream_until([_QUOTE], lambda text: self._emit(to_json(text)[1:-1]))):
            passed = scanner.text[counted : scanner.position]
            if (opened := passed.rfind(f"{_OPENER}call:")) != (closed := passed.rfind(_CLOSER)):
                is_in_inner_call, num_inner_quotes = opened > closed, 0
            counted = scanner.position = scanner.position + len(_QUOTE)
            may_end, is_certain = yield from self._look_ahead()
            ends_inner_string = is_in_inner_call and num_inner_quotes % 2 == 1
            if may_end and (ends_inner_string or not is_certain):
                yield from scanner.run_out()
                may_end = not _goes_on(scanner.text[counted:]) and not (scanner.is_cut and ends_inner_string)
            scanner.position = counted
            if may_end:
                self._emit('"')
                return True
            self._emit(to_json(_QUOTE)[1:-1])
            num_inner_quotes += 1
        return False

    def _look_ahead(self) -> Parse[tuple[bool, bool]]:
        """Whether what follows a quote continues the call, and whether it surely does."""
        scanner = self._scanner
        for closing in reversed(self._closings):
            has_comma = yield from scanner.accept_after_spaces(",")
            if (yield from scanner.accept_after_spaces(closing)):
                continue
            if (yield from scanner.accept(f"{_CLOSER}{_OPENER}call:")):
                return True, True  # The call lacks a bracket, and must not swallow the next one.
            if closing == "]":
                return has_comma and (yield from self._starts_value()), True
            key = yield from self._read_key()
            is_key = key is not None and (has_comma or self._function.schema.declares(key))
            return is_key and (self._function.schema.declares(key or "") or (yield from self._starts_value())), True
        has_closer = yield from scanner.accept_after_spaces(_CLOSER)
        if (yield from scanner.accept_after_spaces(f"{_OPENER}call:")) or not (yield from scanner.peek()):
            return True, True
        return has_closer or (scanner.has_run_out and scanner.is_cut), False

    def _starts_value(self) -> Parse[bool]:
        scanner = self._scanner
        if (yield from scanner.accept_after_spaces(_QUOTE)) or (yield from scanner.peek()) in ('"', *_BRACKETS):
            return True
        word = (yield from scanner.read_word(_PUNCTUATION)).strip()
        return (word == "None" or from_json(word) is not INVALID) and (yield from scanner.peek()) in (",", "}", "]")


def _goes_on(rest: str) -> bool:
    """Whether a string goes on into the rest of the text, which shows in a quote that no call accounts for."""
    after_call = rest.partition(_CLOSER)[2]
    return _QUOTE in after_call.partition(f"{_OPENER}call:")[0] or rest.count(_QUOTE) % 2 == 1


def _written(value: object) -> str:
    if isinstance(value, dict):
        keys = sorted(value, key=str.lower)  # as the template has them
        return "{" + ",".join(f"{_written_key(key)}:{_written(value[key])}" for key in keys) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_written, value)) + "]"
    return f"{_QUOTE}{value}{_QUOTE}" if isinstance(value, str) else to_json(value)


def _written_key(key: str) -> str:
    return key if re.fullmatch(_PLAIN_KEY, key) else to_json(key)


class _GemmaRules(ArgumentRules):
    """A value whose schema this syntax cannot enforce is written as JSON, which the reader accepts too."""

    def __init__(self, rules: Rules, function: Function) -> None:
        super().__init__(rules, function)
        self._syntax = MemberSyntax(
            separator='","',
            closing='"}"',
            further_key=f"/{_PLAIN_KEY}/",
            key=lambda name: to_json(f"{_written_key(name)}:"),
            before_key="",
            after_key='":"',
            sorts=True,
        )
        # A schema may refer to itself, so each option's rule has its name before its body.
        self._names: dict[object, str] = {}
        self._undefined: list[Option] = []

    def build(self) -> str:
        arguments = self.arguments_rule(self._syntax)
        while self._undefined:
            option = self._undefined.pop()
            self.rules.define(self._names[option.identity], self._body(option))
        self.check_complexity()
        return arguments

    def value_rule(self, options: Sequence[Option]) -> str:
        for option in options:
            if option.identity not in self._names:
                self._names[option.identity] = self.rules.new_name()
                self._undefined.append(option)
        return self.rules.add(" | ".join(self._names[option.identity] for option in options))

    def _body(self, option: Option) -> str:
        rules, quote = self.rules, self.rules.literal(_QUOTE)
        if option.type is None:
            return self.value_rule(list(filter(self.is_possible, (Option(name, option.parts) for name in JSON_TYPES))))
        if option.type == "string" and option.values is not None:
            return f"{quote} {rules.terminal_through(_QUOTE, self.one_of(self.possible_values(option)))}"
        if option.type == "string" and (terminals := self.raw_string_terminals(option)) is not None:
            return f"{quote} {rules.matching_through(_QUOTE, terminals) if terminals else rules.text_through(_QUOTE)}"
        if option.type == "object":
            return f'"{{" {self.members_rule(option, self._syntax)}'
        is_tuple = option.each("prefixItems") or any(isinstance(items, list) for items in option.each("items"))
        if option.type != "array" or option.values is not None or is_tuple:
            return self.json_rule([option])
        low = int(max(option.each("minItems"), default=0))
        high = min(map(int, option.each("maxItems")), default=None)
        if high == 0 or not (items := self.possible_options(option.item(0))):
            return '"[" "]"'
        return f'"[" ({repeated(self.value_rule(items), self._syntax.separator, low, high)}){"?" * (low == 0)} "]"'
