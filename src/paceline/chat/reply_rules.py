"""The grammar of a whole reply: its thinking, and then its calls or its answer."""

from collections.abc import Sequence
from dataclasses import dataclass

from paceline.chat.calls.json_calls import json_call_rule, to_json
from paceline.chat.conversation import Function
from paceline.chat.reply_parser import ReplyFormat
from paceline.loader import harmony
from paceline.loader.thinking import Thinking
from paceline.sampling.constraints import Constraint, Rules

_ANY_TEXT = "/(?s:.+)/"
_NOT_JSON = r"[^{\s](?s:.*)"


@dataclass(frozen=True)
class ReplyRules:
    """Allows what the parser reads as this reply format says, with each call held to its function's schema."""

    reply_format: ReplyFormat
    functions: Sequence[Function]  # that may be called
    constraint: Constraint | None  # on an answer that is not a call

    def start_rule(self, rules: Rules) -> str:
        reply_format, options = self.reply_format, []
        if self.functions and not reply_format.allows_text_before_calls:
            options.append(self._calls_rule(rules))
        elif self.functions:
            options.append(
                self._free_messages_rule(rules) if reply_format.calls.has_headers else self._free_rule(rules)
            )
        if self.constraint:
            options.append(f"{self._answer_header_rule(rules)} {rules.of(self.constraint)}")
        return f"{self._thinking_rule(rules, reply_format.thinking_mode)} ({' | '.join(options)})"

    def _thinking_rule(self, rules: Rules, mode: Thinking) -> str:
        if (thinking := self.reply_format.thinking) is None or mode is Thinking.OFF:
            return ""
        if thinking.has_headers:
            opener, thought = _header_rule(rules, harmony.ANALYSIS), _body_rule(rules)
        else:
            opener, thought = rules.literal(thinking.opener), rf"{rules.text_through(thinking.closer)} /\n{{1,2}}/?"
        return thought if mode is Thinking.OPEN else f"({opener} {thought})?"

    def _answer_header_rule(self, rules: Rules) -> str:
        if not self.reply_format.calls.has_headers or self.reply_format.thinking_mode is Thinking.OFF:
            return ""
        channel, content_type = rules.markup(harmony.CHANNEL + harmony.FINAL), rules.markup(f" {harmony.CONSTRAIN}json")
        return f"{channel} ({content_type})? {rules.literal(harmony.MESSAGE)}"

    @property
    def _allows_several(self) -> bool:
        return self.reply_format.max_calls != 1

    @property
    def _lead_rule(self) -> str:
        lead = self.reply_format.calls.lead
        return lead and to_json("\n" + lead)

    def _call_bodies(self, rules: Rules) -> str:
        calls = self.reply_format.calls
        call = rules.add(" | ".join(calls.rule(rules, function) for function in self.functions))
        return calls.group_rule(rules, call, allows_several=self._allows_several)

    def _calls_rule(self, rules: Rules) -> str:
        calls = self.reply_format.calls
        call = f"{rules.markup(calls.opener)} {self._lead_rule} {self._call_bodies(rules)}"
        return f"{call} ({rules.markup(calls.separator)} {call})*" if self._allows_several else call

    def _free_rule(self, rules: Rules) -> str:
        """Allows any text, and holds each call to its schema from the moment that the call opens."""
        calls = self.reply_format.calls
        first_text = _NOT_JSON if calls.accepts_bare_json else "(?s:.+)"
        options = [f"/{first_text}/"]
        if not calls.opener:
            return " | ".join([*options, self._calls_rule(rules)])
        if calls.accepts_bare_json:
            options += [json_call_rule(rules, function) for function in self.functions]
        bodies = self._call_bodies(rules)

        def through_opening(text: str) -> str:
            openings = [f"{rules.text_through(calls.opener, f'({text})?')} {self._lead_rule}"]
            openings += [rules.text_through(one, rf"(({text})?\n)?[ \t\r]*") for one in calls.other_openers]
            return rules.add(" | ".join(openings))

        later_calls = f"({through_opening('(?s:.+)')} {bodies})* {_ANY_TEXT}?" * self._allows_several
        options.append(f"{through_opening(first_text)} {bodies} {later_calls}")
        return " | ".join(options)

    def _free_messages_rule(self, rules: Rules) -> str:
        """Allows any preambles, each with more thinking after it, and then calls or any answer."""
        preamble = _header_rule(rules, harmony.COMMENTARY)
        earlier = f"({preamble} {_body_rule(rules)} {self._thinking_rule(rules, Thinking.OPTIONAL)})*"
        return f"{earlier} ({self._calls_rule(rules)} | ({self._answer_header_rule(rules)} | {preamble}) {_ANY_TEXT}?)"


def _header_rule(rules: Rules, channel: str) -> str:
    return rules.markup(harmony.opening(channel))


def _body_rule(rules: Rules) -> str:
    """The rest of a message that another follows."""
    return f"{rules.text_through(harmony.END)} {rules.markup(harmony.START)}"
