"""The Hermes format, which Qwen2.5, Qwen3 and SmolLM3 use: JSON between <tool_call> tags.

A model whose template knows no tools is taught this one in its system message.
"""

from collections.abc import Sequence

from paceline.chat.calls.base import CallFormat, Functions, Invocation
from paceline.chat.calls.json_calls import json_call_rule, read_json_calls, write_json_call
from paceline.chat.conversation import Function
from paceline.chat.scanner import Parse, Scanner
from paceline.sampling.constraints import Rules

_CLOSER = "</tool_call>"


class HermesCalls(CallFormat):
    sign = opener = "<tool_call>"
    separator = "\n"

    @property
    def accepts_bare_json(self) -> bool:
        """A model that knows the tags only from our system message often leaves them out."""
        return self.opener not in self.template

    def read(self, scanner: Scanner, functions: Functions) -> Parse[bool]:
        if is_call := (yield from read_json_calls(scanner, functions)):
            yield from scanner.accept_after_spaces(_CLOSER)
        return is_call

    def write(self, calls: Sequence[Invocation]) -> str:
        return self.separator.join(f"{self.opener}\n{write_json_call(call)}\n{_CLOSER}" for call in calls)

    def rule(self, rules: Rules, function: Function) -> str:
        return rf'"\n" {json_call_rule(rules, function)} "\n" {rules.literal(_CLOSER)}'
