"""The format of Llama 3.1 and later, in which the whole reply is JSON."""

from collections.abc import Mapping
from typing import Any

from paceline.chat.calls.base import CallFormat, Functions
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

    def write(self, name: str, arguments: Mapping[str, Any]) -> str:
        return write_json_call(name, arguments, "parameters")

    def rule(self, rules: Rules, function: Function) -> str:
        return json_call_rule(rules, function, "parameters")
