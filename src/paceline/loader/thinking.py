"""The markers between which each family thinks, and where a reply stands between them."""

from enum import Enum, auto
from typing import NamedTuple

from paceline.loader import harmony

SPACES = " \t\r\n"


class Thinking(Enum):
    """Where a reply stands. A prompt leaves it at one of the first three."""

    OFF = auto()  # The model does not think, or its answer has begun.
    OPTIONAL = auto()  # The model may open a block itself, as Qwen3 and SmolLM3 do.
    OPEN = auto()  # A block is open. The prompt opens one for Qwen3.5, OLMo 3 Think and the DeepSeek-R1 distils.
    CLOSED = auto()  # The model has closed its block, and has not begun its answer.


class ThinkingFormat(NamedTuple):
    opener: str
    closer: str
    label: str = ""  # follows the opener
    closes_on_new_line: bool = True
    # In Harmony the opener and the label are a part of a header, and another header follows the closer.
    has_headers: bool = False
    efforts: tuple[str, ...] = ()  # that the models know, if their template does not show that
    switch: str = "enable_thinking"  # the template's argument
    # The answer that follows the thinking may have tags of its own.
    answer_opener: str = ""
    answer_closer: str = ""

    def is_taught_by(self, template: str) -> bool:
        """OLMo 3 Think's names only the opener. Harmony's closer also ends the turns of models that do not think."""
        has_markers = self.opener in template or (self.closer in template and not self.has_headers)
        return has_markers and self.answer_opener + self.answer_closer in template

    def mode_after(self, prompt_end: str) -> Thinking:
        """Goes by the rendered prompt, so it holds however the request switched thinking on or off."""
        prompt_end = prompt_end.rstrip()
        if self.has_headers:
            after_header = Thinking.OPEN if prompt_end.endswith(harmony.opening(self.label)) else Thinking.OFF
            return after_header if prompt_end.endswith(harmony.MESSAGE) else Thinking.OPTIONAL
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
        if markers.has_headers:
            return self._after_messages(text)
        if mode is Thinking.OPTIONAL:
            begun, opening = text.lstrip(SPACES), markers.opener + markers.label
            if begun != opening and opening.startswith(begun):
                return ThinkingState(markers, mode, text), ""
            mode = Thinking.OPEN if begun.startswith(markers.opener) else Thinking.OFF
        if mode is Thinking.OPEN:
            if markers.closer not in text:
                return ThinkingState(markers, mode, text[-len(markers.closer) :]), ""
            mode, text = Thinking.CLOSED, text.partition(markers.closer)[2]
        if mode is Thinking.CLOSED:
            if markers.answer_opener.startswith(text := text.lstrip(SPACES)):
                return ThinkingState(markers, mode, text), ""
            text = text.removeprefix(markers.answer_opener)
        return ThinkingState(markers, Thinking.OFF), text

    def _after_messages(self, text: str) -> tuple["ThinkingState", str]:
        """The thinking may be several messages. The answer begins after the first header of another kind."""
        markers, mode, start = self.markers, self.mode, 0
        while mode is not Thinking.OFF:
            if mode is Thinking.OPEN:
                if (end := text.find(markers.closer, start)) < 0:
                    return ThinkingState(markers, mode, text[start:][-len(markers.closer) :]), ""
                start = end + len(markers.closer)
            if (header := harmony.header_at(text, start)) is harmony.NoHeader.YET:
                return ThinkingState(markers, Thinking.OPTIONAL, text[start:]), ""
            if not isinstance(header, harmony.Header):
                break
            mode, start = Thinking.OPEN if header.is_thinking else Thinking.OFF, header.end
        return ThinkingState(markers, Thinking.OFF), text[start:]


# By vLLM's names for their parsers. Its `granite` is the format of Granite 3.2, which differs from 3.3's.
THINKING_FORMATS = {
    "openai_gptoss": ThinkingFormat(
        harmony.CHANNEL,
        harmony.END + harmony.START,
        harmony.ANALYSIS,
        closes_on_new_line=False,
        has_headers=True,
        efforts=harmony.EFFORTS,
    ),
    "granite3.3": ThinkingFormat(
        "<think>",
        "</think>",
        closes_on_new_line=False,
        switch="thinking",
        answer_opener="<response>",
        answer_closer="</response>",
    ),
    "qwen3": ThinkingFormat("<think>", "</think>"),
    "gemma4": ThinkingFormat("<|channel>", "<channel|>", "thought"),
    "mistral": ThinkingFormat("[THINK]", "[/THINK]", closes_on_new_line=False),
}


def choose_thinking_format(name: str, template: str) -> ThinkingFormat | None:
    if name == "auto":
        return next((candidate for candidate in THINKING_FORMATS.values() if candidate.is_taught_by(template)), None)
    return THINKING_FORMATS.get(name)
