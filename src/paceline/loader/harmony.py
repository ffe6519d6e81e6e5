"""Harmony, the format of gpt-oss, in which a reply is a row of messages that each have a header.

    <|channel|>analysis<|message|>THINKING<|end|><|start|>assistant<|channel|>final<|message|>ANSWER<|return|>

The header says whether its message is thinking, a preamble, a call or the answer. The prompt ends with the first
message's `<|start|>assistant`.
"""

import re
from enum import Enum, auto
from typing import NamedTuple

CHANNEL, CONSTRAIN, MESSAGE = "<|channel|>", "<|constrain|>", "<|message|>"
START, END = "<|start|>assistant", "<|end|>"
REPLY_ENDS = ("<|return|>", "<|call|>")
ANALYSIS, COMMENTARY, FINAL = "analysis", "commentary", "final"
RECIPIENT = "to="
EFFORTS = ("low", "medium", "high")  # The template prints any word, but the models know only these.

_BEGINNINGS = (CHANNEL, RECIPIENT, START, CONSTRAIN, MESSAGE)
_MAX_HEADER_LENGTH = 512  # A function's name has up to 256 characters.
_CHANNEL = re.compile(rf"{re.escape(CHANNEL)}\s*([a-z]*)")
_RECIPIENT = re.compile(rf"\b{RECIPIENT}(.*?)\s*(?:<\||$)")
_QUOTED_RESULT = f'{COMMENTARY}{MESSAGE}" + message.content|tojson'


class Header(NamedTuple):
    channel: str
    recipient: str  # of a call; the type of its content may follow, after a space
    end: int  # in the text

    @property
    def is_thinking(self) -> bool:
        return self.channel == ANALYSIS and not self.recipient


class NoHeader(Enum):
    YET = auto()  # More text may complete one.
    EVER = auto()


def opening(channel: str) -> str:
    """The header of a message that is not a call."""
    return CHANNEL + channel + MESSAGE


def header_at(text: str, start: int) -> Header | NoHeader:
    """The recipient may stand before the channel or after it, and models sometimes repeat a part."""
    window = text[start : start + _MAX_HEADER_LENGTH]
    fields, ending, _ = window.partition(MESSAGE)
    begun = window.lstrip()
    if "\n" in fields.lstrip() or not any(begun.startswith(one) or one.startswith(begun) for one in _BEGINNINGS):
        return NoHeader.EVER
    if not ending:
        return NoHeader.YET if len(window) < _MAX_HEADER_LENGTH else NoHeader.EVER
    channels, recipients = _CHANNEL.findall(fields) or [""], _RECIPIENT.findall(fields) or [""]
    return Header(channels[-1], recipients[-1], start + len(fields + ending))


def with_plain_results(template: str) -> str:
    """gpt-oss's template quotes a tool's result as a JSON string. Harmony, on which it was trained, does not."""
    return template.replace(_QUOTED_RESULT, _QUOTED_RESULT.removesuffix("|tojson"))
