"""Keeps finished responses in memory, for `previous_response_id` and `item_reference`."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping, Sequence

from paceline.chat.conversation import Turn

MAX_STORED_CHARACTERS = 2**26
_CHARACTERS_PER_OBJECT = 256  # stands for the memory of a turn or a call that has no text

Found = dict[str, Sequence[Turn]]  # by the id of a response or of an item


class ResponseStore:
    """Holds a whole conversation under each response's id, and one piece of a turn under each item's.

    Each *owner*, which is an API key, finds only its own entries. When the store is full, the owner that has the most
    loses what it used longest ago. So no owner loses anything while it is within an equal share.
    """

    def __init__(self) -> None:
        self.find_elsewhere: Callable[[bytes, Sequence[str]], Found] | None = None  # asks a fleet's other replicas
        self._entries: dict[bytes, OrderedDict[str, tuple[Sequence[Turn], int]]] = {}
        self._sizes: Counter[bytes] = Counter()
        self._lock = threading.Lock()

    def find(self, owner: bytes, ids: Sequence[str]) -> Found:
        """Leaves out what is not stored. It may wait for other replicas, so it must not run on the event loop."""
        found = self.find_here(owner, ids)
        if self.find_elsewhere and (missing := [id_ for id_ in ids if id_ not in found]):
            found |= self.find_elsewhere(owner, missing)
        return found

    def find_here(self, owner: bytes, ids: Sequence[str]) -> Found:
        with self._lock:
            entries = self._entries.get(owner, OrderedDict())
            found = {id_: entries[id_][0] for id_ in ids if id_ in entries}
            for id_ in found:
                entries.move_to_end(id_)
            return found

    def add(self, owner: bytes, new_entries: Mapping[str, Sequence[Turn]]) -> None:
        with self._lock:
            for id_, turns in new_entries.items():
                self._entries.setdefault(owner, OrderedDict())[id_] = turns, (size := _size(turns))
                self._sizes[owner] += size
            while self._sizes.total() > MAX_STORED_CHARACTERS:
                ((largest, _),) = self._sizes.most_common(1)
                self._sizes[largest] -= self._entries[largest].popitem(last=False)[1][1]


def _size(turns: Sequence[Turn]) -> int:
    sizes = [len(turn.text) + len(turn.reasoning) + len(turn.call_id or "") for turn in turns]
    sizes += [sum(map(len, call)) for turn in turns for call in turn.calls]
    return sum(sizes) + _CHARACTERS_PER_OBJECT * len(sizes)
