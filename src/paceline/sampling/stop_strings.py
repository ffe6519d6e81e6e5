"""Finds a request's stop strings in its output."""

from collections.abc import Mapping, Sequence

from paceline.loader.thinking import Thinking, ThinkingState


class StopStrings:
    """Holds one output's text for as long as it may be the start of a stop string.

    With `thinking`, a stop applies only to the answer, unless it names a special token or the thinking's closer.
    """

    def __init__(
        self, stops: Sequence[str], special_texts: Mapping[int, str], thinking: ThinkingState | None = None
    ) -> None:
        """`special_texts` has the special tokens that the stops name. They match even if the text leaves them out."""
        self._stops = stops
        self._special_texts = special_texts
        self._thinking = thinking if thinking and thinking.mode is not Thinking.OFF else None
        markers = [*special_texts.values(), *([thinking.markers.closer] if thinking else [])]
        self._marker_stops = [stop for stop in stops if any(marker in stop for marker in markers)]
        self._text = ""
        self._hidden: set[int] = set()  # the places in the text of what only the stops may see
        self._answer_start = 0  # in the text

    def add(self, text: str, token: int | None, *, may_stop: bool) -> str | None:
        """Adds a token's text. If that completes a stop, it cuts the text before the first one, and returns that."""
        old_length = new_answer = len(self._text)
        special = "" if token is None else self._special_texts.get(token, "")
        if not text.endswith(special):
            self._hidden.update(range(old_length + len(text), old_length + len(text + special)))
            text += special
        self._text += text
        if self._thinking:
            thinking, answer = self._thinking.after(text)
            self._thinking = None if answer else thinking
            self._answer_start = new_answer = len(self._text) - len(answer)
        if not may_stop:
            return None
        searches = [(stop, old_length - len(stop) + 1) for stop in self._marker_stops]
        if not self._thinking:
            searches += [(stop, max(self._answer_start, new_answer - len(stop) + 1)) for stop in self._stops]
        matches = [
            (start + len(stop), start, stop)
            for stop, first in searches
            if (start := self._text.find(stop, max(0, first))) >= 0
        ]
        if not matches:
            return None
        _, start, stop = min(matches)
        self._text = self._text[:start]
        return stop

    def take(self, *, is_final: bool) -> str:
        """Returns the text that no stop can remove any more."""
        cut = len(self._text)
        if self._thinking and self._thinking.mode is Thinking.OPTIONAL and not is_final:
            cut = 0  # It may yet turn out to be the answer.
        elif not is_final:
            stops = self._marker_stops if self._thinking else self._stops
            cut -= max((_overlap(self._text, stop) for stop in stops), default=0)
        text, self._text = self._text[:cut], self._text[cut:]
        self._answer_start = max(0, self._answer_start - cut)
        if self._hidden:
            text = "".join(character for place, character in enumerate(text) if place not in self._hidden)
            self._hidden = {place - cut for place in self._hidden if place >= cut}
        return text


def _overlap(text: str, stop: str) -> int:
    """The length of the longest suffix of `text` that is a proper prefix of `stop`."""
    start = max(0, len(text) - len(stop) + 1)
    while (start := text.find(stop[0], start)) >= 0:
        if stop.startswith(text[start:]):
            return len(text) - start
        start += 1
    return 0
