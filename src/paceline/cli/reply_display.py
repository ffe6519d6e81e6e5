"""Shows a reply in Harmony as other models write theirs: the thinking between tags, and then the answer."""

from collections.abc import Callable

from paceline.chat.calls.harmony import HarmonyCalls
from paceline.chat.reply import Reply
from paceline.chat.reply_parser import ReplyFormat
from paceline.engine.results import Piece
from paceline.llm import LLM

_OPENING, _CLOSING = "<think>\n", "\n</think>\n\n"


def reply_display(llm: LLM) -> Callable[[Piece], str]:
    """Returns a function that gives the text to print for each piece of one reply."""
    template = str(llm.get_tokenizer().chat_template)
    return _HarmonyDisplay(template).show if HarmonyCalls.sign in template else str


class _HarmonyDisplay:
    def __init__(self, template: str) -> None:
        self._reply = Reply(ReplyFormat(calls=HarmonyCalls(template), functions={}))
        self._is_thinking = False

    def show(self, piece: Piece) -> str:
        text, reason = "", piece.finish_reason
        for delta in self._reply.add(piece, is_last=reason is not None, is_cut=reason == "length"):
            if (delta.part.kind == "reasoning") != self._is_thinking:
                self._is_thinking = not self._is_thinking
                text += _OPENING if self._is_thinking else _CLOSING
            text += delta.text
        return text
