"""Loads a model in a process of its own, and makes its service in the front process."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial

import psutil

from paceline.encoders.messages import EncoderReady
from paceline.errors import PacelineError
from paceline.hosting.channel import AsyncChannel
from paceline.hosting.messages import Load, NeedsRoom, Ready, SendLoadAgain
from paceline.hosting.process import EngineProcess
from paceline.server.encoder_service import EncoderService
from paceline.server.generation_service import GenerationService
from paceline.server.metrics import Metrics
from paceline.server.pool import MakeRoom
from paceline.server.service import Front
from paceline.server.slot import Loaded

_CLOSING_SECONDS = 60.0  # An engine gets this long to write its disk cache and to end its workers.


@asynccontextmanager
async def open_in_process(
    start: Callable[[], EngineProcess], front: Front, metrics: Metrics, make_room: MakeRoom
) -> AsyncIterator[Loaded]:
    """With its first two arguments bound, this is a slot's `Opener`."""
    process = start()
    try:
        async with AsyncExitStack() as stack:
            stack.push_async_callback(_end, process)
            channel = await AsyncChannel.open(process.socket)
            stack.callback(channel.close)
            ready = await _wait_until_ready(channel, process.load, make_room)
            process.has_loaded = True
            if isinstance(ready, EncoderReady):
                encoder = EncoderService(channel, ready, front, metrics)
                stack.callback(encoder.client.close)
                yield Loaded(encoder)
            else:
                service = GenerationService(channel, ready, front, metrics)
                stack.callback(service.engine.close)
                if not process.load.num_sharing:  # Otherwise a request is waiting, and most never need this.
                    service.warm_up()
                yield Loaded(service, partial(_promised_bytes, process.pid, ready.peak_bytes))
    except PacelineError as error:
        raise process.crash() or error from None
    if crash := process.crash():
        raise crash


async def _wait_until_ready(channel: AsyncChannel, load: Load, make_room: MakeRoom) -> Ready | EncoderReady:
    """Raises the error that kept the model from loading, as if it had been loaded here."""
    while isinstance(answer := await channel.receive(), NeedsRoom | SendLoadAgain):
        channel.send(await make_room(answer) if isinstance(answer, NeedsRoom) else load)
    if isinstance(answer, Exception):
        raise answer
    if not isinstance(answer, Ready | EncoderReady):
        raise PacelineError("the engine's process has ended; see the log above")
    return answer


async def _end(process: EngineProcess) -> None:
    """Ctrl-C cuts the wait short."""
    process.stop()
    ending = asyncio.ensure_future(asyncio.to_thread(process.wait))
    try:
        await asyncio.wait([ending], timeout=_CLOSING_SECONDS)
    finally:
        if not ending.done():
            process.kill()
        await ending


def _promised_bytes(pid: int, peak_bytes: int) -> int:
    with suppress(psutil.NoSuchProcess):
        return max(0, peak_bytes - psutil.Process(pid).memory_info().rss)
    return 0
