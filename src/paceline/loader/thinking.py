"""The markers between which each family thinks, and where a reply stands between them."""

from enum import Enum, auto
from typing import NamedTuple

SPACES = " \t\r\n"


class Thinking(Enum):
    """Where a reply stands. A prompt leaves it at one of the first three."""

    OFF = auto()  # The model does not think, or its answer has begun.
    OPTIONAL = auto()  # The model may open a block itself, as Qwen3 and SmolLM3 do.
    OPEN = auto()  # A block is open. The prompt opens one for Qwen3.5, OLMo 3 Think and the DeepSeek-R1 distils.
    CLOSED = auto()  # The model has closed its block, and has written only white space since.


class ThinkingFormat(NamedTuple):
    opener: str
    closer: str
    label: str = ""  # follows the opener
    closes_on_new_line: bool = True

    def mode_after(self, prompt_end: str) -> Thinking:
        """Goes by the rendered prompt, so it holds however the request switched thinking on or off."""
        prompt_end = prompt_end.rstrip()
        if prompt_end.endswith(self.closer):
            return Thinking.OFF
        return Thinking.OPEN if prompt_end.endswith(self.opener + self.label) else Thinking.OPTIONAL


class ThinkingState(NamedTuple):
    """Follows a reply through its thinking. It is immutable, so each branch of a draft tree can have its own."""

    markers: ThinkingFormat
    mode: Thinking
    pending: str = ""  # the end of the text, which may be the start of a marker

    def after(self, text: str) -> tuple["ThinkingState", str]:
        """Returns the next state, and the text that has turned out to belong to the answer."""
        markers, mode, text = self.markers, self.mode, self.pending + text
        if mode is Thinking.OPTIONAL:
            begun, opening = text.lstrip(SPACES), markers.opener + markers.label
            if begun != opening and opening.startswith(begun):
                return ThinkingState(markers, mode, text), ""
            mode = Thinking.OPEN if begun.startswith(markers.opener) else Thinking.OFF
        if mode is Thinking.OPEN:
            if markers.closer not in text:
                return ThinkingState(markers, mode, text[-len(markers.closer) :]), ""
            mode, text = Thinking.CLOSED, text.partition(markers.closer)[2]
        if mode is Thinking.CLOSED and not (text := text.lstrip(SPACES)):
            return ThinkingState(markers, mode), ""
        return ThinkingState(markers, Thinking.OFF), text


# By vLLM's names for their parsers.
THINKING_FORMATS = {
    "qwen3": ThinkingFormat("<think>", "</think>"),
    "gemma4": ThinkingFormat("<|channel>", "<channel|>", "thought"),
    "mistral": ThinkingFormat("[THINK]", "[/THINK]", closes_on_new_line=False),
}


def choose_thinking_format(name: str, template: str) -> ThinkingFormat | None:
    if name == "auto":  # OLMo 3 Think's template opens the thinking, and never names its closer.
        named = (one for one in THINKING_FORMATS.values() if one.opener in template or one.closer in template)
        return next(named, None)
    return THINKING_FORMATS.get(name)
