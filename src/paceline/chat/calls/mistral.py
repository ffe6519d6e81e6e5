"""Mistral's formats: `[TOOL_CALLS]name[ARGS]{...}`, or in older models `[TOOL_CALLS]` and a JSON list."""

import hashlib
from collections.abc import Sequence
from functools import partial

from paceline.chat.calls.argument_rules import json_arguments_rule
from paceline.chat.calls.base import CallFormat, Functions, Invocation
from paceline.chat.calls.json_calls import (
    json_call_rule,
    json_list_rule,
    read_json_calls,
    stream_value,
    to_json,
    write_json_list,
)
from paceline.chat.conversation import Function
from paceline.chat.scanner import Parse, Scanner
from paceline.sampling.constraints import Rules

_ARGUMENTS, _CALL_ID = "[ARGS]", "[CALL_ID]"
_ID_LENGTH = 9  # The templates refuse any other.


class MistralCalls(CallFormat):
    sign = opener = "[TOOL_CALLS]"

    def template_id(self, call_id: str) -> str:
        return hashlib.sha256(call_id.encode()).hexdigest()[:_ID_LENGTH]

    def read(self, scanner: Scanner, functions: Functions) -> Parse[bool]:
        yield from scanner.skip()
        if (yield from scanner.peek()) in ("[", "{"):
            return (yield from read_json_calls(scanner, functions))
        if (name := (yield from scanner.accept_one(functions, _CALL_ID))) is not None:
            if (yield from scanner.read_until([_ARGUMENTS, "\n"]))[1] != _ARGUMENTS:
                return False
        elif (name := (yield from scanner.accept_one(functions, _ARGUMENTS))) is None:
            return False
        yield from scanner.skip()
        if (yield from scanner.peek()) != "{":
            return False
        scanner.emit("call", name)
        yield from stream_value(scanner, partial(scanner.emit, "arguments"))
        return True

    def write(self, calls: Sequence[Invocation]) -> str:
        if _ARGUMENTS in self.template:
            return "".join(f"{self.opener}{name}{_ARGUMENTS}{to_json(arguments)}" for name, arguments in calls)
        return self.opener + write_json_list(calls)

    def rule(self, rules: Rules, function: Function) -> str:
        if _ARGUMENTS not in self.template:
            return json_call_rule(rules, function)
        call_id = f"{rules.literal(_CALL_ID)} /[a-zA-Z0-9]{{{_ID_LENGTH}}}/" * (_CALL_ID in self.template)
        return f"{to_json(function.name)} {call_id} {rules.literal(_ARGUMENTS)} {json_arguments_rule(rules, function)}"

    def group_rule(self, rules: Rules, call: str, *, allows_several: bool) -> str:
        return call if _ARGUMENTS in self.template else json_list_rule(call, allows_several=allows_several)
