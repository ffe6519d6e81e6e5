"""OLMo 3's format: `<function_calls>name(key=value, ...)</function_calls>`, with one call on each line.

The template writes values as JSON, and the models also write them as Python's literals.
"""

import re
from collections.abc import Sequence
from functools import partial

from paceline.chat.calls.argument_rules import ArgumentRules, MemberSyntax, repeated
from paceline.chat.calls.base import CallFormat, Functions, Invocation
from paceline.chat.calls.json_calls import read_value, to_json
from paceline.chat.calls.python_literals import stream_literal
from paceline.chat.conversation import Function
from paceline.chat.scanner import Parse, Scanner
from paceline.chat.tool_schema import Option
from paceline.loader.thinking import SPACES
from paceline.sampling.constraints import Rules

_CLOSER = "</function_calls>"
_PUNCTUATION = "=,()<\"'\n"
_PLAIN_KEY = r"""[^=,()<"'\s]([^=,()<"'\n]*[^=,()<"'\s])?"""


class Olmo3Calls(CallFormat):
    sign = opener = "<function_calls>"
    result_roles = ("tool", "environment")

    def read(self, scanner: Scanner, functions: Functions) -> Parse[bool]:
        is_list = yield from scanner.accept_after_spaces("[")
        yield from scanner.skip()
        if (is_whole := (yield from _read_call(scanner, functions))) is None:
            return False
        while is_whole:
            start = scanner.position
            yield from scanner.skip(SPACES + ",;")
            if (is_whole := (yield from _read_call(scanner, functions))) is None:
                scanner.position = start
        if is_list:
            yield from scanner.accept_after_spaces("]")
        yield from scanner.accept_after_spaces(_CLOSER)
        return True

    def write(self, calls: Sequence[Invocation]) -> str:
        lines = []
        for name, arguments in calls:
            members = (f"{_written_key(key)}={to_json(value)}" for key, value in arguments.items())
            lines.append(f"{name}({', '.join(members)})")
        return self.opener + "\n".join(lines) + _CLOSER

    def rule(self, rules: Rules, function: Function) -> str:
        syntax = MemberSyntax(
            separator='", "',
            closing='")"',
            further_key=f"/{_PLAIN_KEY}/",
            key=lambda name: to_json(f"{_written_key(name)}="),
            before_key="",
            after_key='"="',
        )
        builder = _KeywordRules(rules, function)
        arguments = builder.arguments_rule(syntax)
        builder.check_complexity()
        return f"{to_json(function.name + '(')} {arguments}"

    def group_rule(self, rules: Rules, call: str, *, allows_several: bool) -> str:
        calls = repeated(call, to_json("\n"), 1, None if allows_several else 1)
        return f"{calls} {rules.literal(_CLOSER)}"


def _read_call(scanner: Scanner, functions: Functions) -> Parse[bool | None]:
    """Returns whether the call was whole and well formed. It is None, and nothing is emitted, if no call begins."""
    if (name := (yield from scanner.accept_one(functions, "("))) is None:
        return None
    key = yield from _read_key(scanner)
    if key is None and (yield from scanner.peek()) != ")":
        return None
    emit, separator = partial(scanner.emit, "arguments"), ""
    scanner.emit("call", name)
    emit("{")
    while key is not None:
        emit(f"{separator}{to_json(key)}: ")
        if not (yield from stream_literal(scanner, emit)):
            return False
        separator = ", "
        key = (yield from _read_key(scanner)) if (yield from scanner.accept_after_spaces(",")) else None
    if is_closed := (yield from scanner.accept(")")):
        emit("}")
    return is_closed


def _read_key(scanner: Scanner) -> Parse[str | None]:
    """Reads a key and its equals sign. If there are none, it stays before what has no name, such as `)`."""
    yield from scanner.skip()
    start = scanner.position
    if (yield from scanner.peek()) == '"':
        key = yield from read_value(scanner)
    else:
        key = (yield from scanner.read_word(_PUNCTUATION)).strip() or None
    if isinstance(key, str) and (yield from scanner.accept_after_spaces("=")):
        return key
    scanner.position = start
    return None


def _written_key(key: str) -> str:
    return key if re.fullmatch(_PLAIN_KEY, key) else to_json(key)


class _KeywordRules(ArgumentRules):
    def value_rule(self, options: Sequence[Option]) -> str:
        return self.rules.add(self.json_or_python_word(options))
