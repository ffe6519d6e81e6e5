"""gpt-oss's calls, each of which is a Harmony message: `<|channel|>commentary to=functions.name<|message|>{...}`."""

from collections.abc import Sequence
from functools import partial

from paceline.chat.calls.argument_rules import json_arguments_rule
from paceline.chat.calls.base import CallFormat, Functions, Invocation
from paceline.chat.calls.json_calls import stream_value, to_json
from paceline.chat.conversation import Function
from paceline.chat.scanner import Parse, Scanner
from paceline.loader import harmony
from paceline.loader.harmony import CHANNEL, COMMENTARY, CONSTRAIN, MESSAGE, RECIPIENT, Header, NoHeader
from paceline.sampling.constraints import Rules

MESSAGE_ENDS = (harmony.END, *harmony.REPLY_ENDS)  # A reply goes on past its own only with `ignore_eos`.
_NAMESPACE = "functions."


class HarmonyCalls(CallFormat):
    sign = CHANNEL
    opener = ""
    separator = harmony.END + harmony.START
    has_headers = True

    def read(self, scanner: Scanner, functions: Functions) -> Parse[bool]:
        """Models call on the analysis channel too, and leave out the namespace or the type of the content."""
        header = yield from read_header(scanner)
        recipient = header.recipient if header else ""
        names = (recipient.removeprefix(_NAMESPACE), recipient.removeprefix(_NAMESPACE).rpartition(" ")[0])
        if (name := next((name for name in names if name in functions), None)) is None:
            return False
        yield from scanner.skip()
        first = yield from scanner.peek()
        if first != "{" and (first or scanner.is_cut):
            return False
        emit = partial(scanner.emit, "arguments")
        scanner.emit("call", name)
        emit("" if first else "{}")
        yield from stream_value(scanner, emit)
        yield from scanner.skip()
        if ending := (yield from scanner.accept_one(MESSAGE_ENDS)):
            scanner.position -= len(ending)
        elif not scanner.has_run_out:  # What follows a brace too many stays, so the arguments are as malformed.
            yield from scanner.stream_until(MESSAGE_ENDS, emit, trims=True)
        return True

    def write(self, calls: Sequence[Invocation]) -> str:
        return self.separator.join(
            f"{CHANNEL}{COMMENTARY}{_addressed(name)} {CONSTRAIN}json{MESSAGE}{to_json(arguments)}"
            for name, arguments in calls
        )

    def rule(self, rules: Rules, function: Function) -> str:
        channel, recipient = rules.markup(CHANNEL + COMMENTARY), to_json(_addressed(function.name))
        content_type = rules.add(f'(" " {rules.literal(CONSTRAIN)}? "json")? {rules.literal(MESSAGE)}')
        arguments = json_arguments_rule(rules, function, one_line=False)  # The models write no spaces, or indent.
        return f"({channel} {recipient} | {recipient} {channel}) {content_type} {arguments}"


def read_header(scanner: Scanner) -> Parse[Header | None]:
    """Reads a message's header if one comes next."""
    while (header := harmony.header_at(scanner.text, scanner.position)) is NoHeader.YET and not scanner.is_final:
        yield
    if isinstance(header, NoHeader):
        scanner.has_run_out |= header is NoHeader.YET
        return None
    scanner.position = header.end
    return header


def _addressed(name: str) -> str:
    return f" {RECIPIENT}{_NAMESPACE}{name}"
