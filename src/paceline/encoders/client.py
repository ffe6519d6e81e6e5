"""Talks to an encoder's process from an event loop."""

import asyncio
import logging
from collections.abc import Sequence
from itertools import count
from typing import cast

from paceline.encoders.messages import Answer, Encode, Input
from paceline.hosting.channel import AsyncChannel
from paceline.hosting.messages import Failed, Remove

logger = logging.getLogger("paceline")


class EncoderClient:
    def __init__(self, channel: AsyncChannel) -> None:
        """The process must be ready."""
        self._channel = channel
        self._ids = count()
        self._waiting: dict[int, asyncio.Future[Answer | Failed]] = {}
        self._failure: Failed | None = None
        self._reading = asyncio.create_task(self._read())

    def close(self) -> None:
        """Call this before the channel is closed, which would look like the loss of the process."""
        self._reading.cancel()

    async def wait_for_failure(self) -> Failed:
        return await asyncio.shield(self._reading)

    def fail_all(self, failure: Failed) -> None:
        """Gives this answer to every open request, and to all later ones."""
        self._failure = failure
        for answer in self._waiting.values():
            if not answer.done():
                answer.set_result(failure)

    async def encode(self, inputs: Sequence[Input], truncate_to: int | None) -> Answer | Failed:
        """Cancelling this takes the request out of the queue."""
        if self._failure:
            return self._failure
        request_id = next(self._ids)
        self._waiting[request_id] = asyncio.get_running_loop().create_future()
        self._channel.send(Encode(request_id, inputs, truncate_to))
        try:
            return await self._waiting[request_id]
        finally:
            if self._waiting.pop(request_id, None):
                self._channel.send(Remove([request_id]))

    async def _read(self) -> Failed:
        while (message := cast(Answer | None, await self._channel.receive())) is not None:
            if (answer := self._waiting.pop(message.request_id, None)) and not answer.done():
                answer.set_result(message)
        logger.error("the encoder failed: its process has ended")
        self.fail_all(failure := Failed())
        return failure
