"""The format of Granite 3: `<|tool_call|>` and a JSON list of calls. Granite 4 has the Hermes format."""

from collections.abc import Sequence

from paceline.chat.calls.base import CallFormat, Functions, Invocation
from paceline.chat.calls.json_calls import json_call_rule, json_list_rule, read_json_calls, write_json_list
from paceline.chat.conversation import Function
from paceline.chat.scanner import Parse, Scanner
from paceline.sampling.constraints import Rules

# Granite 3.1 writes these in ordinary tokens, though its template asks for the other opener.
_SPELLED_OPENER, _SPELLED_CLOSER = "<tool_call>", "</tool_call>"


class GraniteCalls(CallFormat):
    sign = opener = "<|tool_call|>"
    other_openers = (_SPELLED_OPENER,)
    result_roles = ("tool", "tool_response")  # Granite 3.0's template knows only the second.

    @property
    def accepts_bare_json(self) -> bool:
        """The template names the opener only in its own system message, which a client's takes the place of."""
        return True

    def read(self, scanner: Scanner, functions: Functions) -> Parse[bool]:
        yield from scanner.accept_after_spaces(_SPELLED_OPENER)
        if is_call := (yield from read_json_calls(scanner, functions)):
            yield from scanner.accept_after_spaces(_SPELLED_CLOSER)
        return is_call

    def write(self, calls: Sequence[Invocation]) -> str:
        return self.opener + write_json_list(calls)

    def rule(self, rules: Rules, function: Function) -> str:
        return json_call_rule(rules, function)

    def group_rule(self, rules: Rules, call: str, *, allows_several: bool) -> str:
        return json_list_rule(call, allows_several=allows_several)
