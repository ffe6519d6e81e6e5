"""The format of Llama 3.1 and later, in which the whole reply is JSON."""

from collections.abc import Sequence

from paceline.chat.calls.base import CallFormat, Functions, Invocation
from paceline.chat.calls.json_calls import json_call_rule, read_json_calls, write_json_call
from paceline.chat.conversation import Function
from paceline.chat.scanner import Parse, Scanner
from paceline.sampling.constraints import Rules

_PYTHON_TAG = "<|python_tag|>"


class Llama3Calls(CallFormat):
    sign = "ipython"  # the role of a tool's result
    opener = ""
    other_openers = (_PYTHON_TAG,)
    separator = "; "

    @property
    def accepts_bare_json(self) -> bool:
        return True

    def read(self, scanner: Scanner, functions: Functions) -> Parse[bool]:
        yield from scanner.accept(_PYTHON_TAG)
        return (yield from read_json_calls(scanner, functions))

    def write(self, calls: Sequence[Invocation]) -> str:
        return self.separator.join(write_json_call(call, "parameters") for call in calls)

    def rule(self, rules: Rules, function: Function) -> str:
        return json_call_rule(rules, function, "parameters")
