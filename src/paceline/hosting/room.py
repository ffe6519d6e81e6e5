"""A loading process's side of sharing memory with the server's other models."""

from collections.abc import Callable

import psutil

from paceline.hosting.channel import Channel
from paceline.hosting.messages import NeedsRoom, Room


class Neighbours:
    def __init__(self, channel: Channel, num_sharing: int) -> None:
        self.num_sharing = num_sharing
        self.peak_bytes = 0  # for `Ready`
        self._channel = channel

    def wait_for_room(self, num_bytes: int, free_bytes: Callable[[], int]) -> int:
        """Waits for this model's turn, and until `num_bytes` are free or it is alone. Returns what is free."""
        is_short = False
        while True:
            self._channel.send(NeedsRoom(is_short))
            if not isinstance(room := self._channel.receive(), Room):
                raise KeyboardInterrupt  # The server has gone.
            usable_bytes = free_bytes() - room.promised_bytes
            if not (is_short := usable_bytes < num_bytes and room.has_neighbours):
                return usable_bytes

    def reserve(self, num_bytes: int) -> None:
        """Keeps later models from counting on this much more of the host's memory."""
        self.peak_bytes = psutil.Process().memory_info().rss + num_bytes
