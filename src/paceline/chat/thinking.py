"""The markers between which each family thinks."""

from enum import Enum, auto
from typing import NamedTuple


class Thinking(Enum):
    """Whether a reply can begin with thinking."""

    OFF = auto()  # The model does not think, or the prompt ends with a closed thinking block.
    OPTIONAL = auto()  # The model may open a block itself, as Qwen3 and SmolLM3 do.
    OPEN = auto()  # The prompt has opened one, as it does for Qwen3.5 and the DeepSeek-R1 distils.


class ThinkingFormat(NamedTuple):
    opener: str
    closer: str
    label: str = ""  # follows the opener

    def mode_after(self, prompt_end: str) -> Thinking:
        """Goes by the rendered prompt, so it holds however the request switched thinking on or off."""
        prompt_end = prompt_end.rstrip()
        if prompt_end.endswith(self.closer):
            return Thinking.OFF
        return Thinking.OPEN if prompt_end.endswith(self.opener + self.label) else Thinking.OPTIONAL


# By vLLM's names for their parsers.
THINKING_FORMATS = {
    "qwen3": ThinkingFormat("<think>", "</think>"),
    "gemma4": ThinkingFormat("<|channel>", "<channel|>", "thought"),
    "mistral": ThinkingFormat("[THINK]", "[/THINK]"),
}


def choose_thinking_format(name: str, template: str) -> ThinkingFormat | None:
    if name == "auto":
        return next((candidate for candidate in THINKING_FORMATS.values() if candidate.closer in template), None)
    return THINKING_FORMATS.get(name)
