"""Keeps finished conversations in memory, so that a Responses request can go on from `previous_response_id`."""

import threading
from collections import OrderedDict
from collections.abc import Sequence

from paceline.chat.conversation import Turn

MAX_STORED_CHARACTERS = 2**26
_CHARACTERS_PER_OBJECT = 256  # stands for the memory of a turn or a call that has no text


class ResponseStore:
    """Forgets the conversations that were used longest ago. Each is found only with the API key that made it."""

    def __init__(self) -> None:
        self._conversations: OrderedDict[tuple[bytes, str], tuple[Sequence[Turn], int]] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def find(self, owner: bytes, response_id: str) -> Sequence[Turn] | None:
        with self._lock:
            if (key := (owner, response_id)) not in self._conversations:
                return None
            self._conversations.move_to_end(key)
            return self._conversations[key][0]

    def add(self, owner: bytes, response_id: str, turns: Sequence[Turn]) -> None:
        texts = [turn.text + turn.reasoning + (turn.call_id or "") for turn in turns]
        texts += ["".join(call) for turn in turns for call in turn.calls]
        size = sum(map(len, texts)) + _CHARACTERS_PER_OBJECT * len(texts)
        with self._lock:
            self._conversations[owner, response_id] = turns, size
            self._size += size
            while self._size > MAX_STORED_CHARACTERS:
                self._size -= self._conversations.popitem(last=False)[1][1]
