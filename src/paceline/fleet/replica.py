"""One replica of a model: the server of `paceline serve`, reached through Ray instead of a socket."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import ExitStack, closing, suppress
from functools import partial

import ray
from ray import serve
from starlette.types import Message

from paceline.build import build
from paceline.errors import ModelError
from paceline.fleet.calls import Replicas, ask_all
from paceline.fleet.file import Member
from paceline.server.app import Service, create_app
from paceline.server.options import ServerOptions
from paceline.server.run import favour_the_engine
from paceline.spec_decode.remote.client.drafter import RemoteDrafter
from paceline.spec_decode.remote.client.pool import DrafterPool
from paceline.spec_decode.remote.keys import KeyPair
from paceline.spec_decode.remote.server.sessions import ServiceOptions
from paceline.spec_decode.remote.sockets import Listener

_DISCOVERY_SECONDS = 2.0

logger = logging.getLogger("paceline")


class Replica:
    async def __init__(self, member: Member, keys: KeyPair, drafts: bool, drafters: Replicas | None) -> None:  # type: ignore[misc]
        with ExitStack() as stack:
            service, self._address = None, None
            if drafts:
                host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
                door = Listener(f"tcp://{f'[{host}]' if ':' in host else host}:0", keys.drafter)
                service, self._address = ServiceOptions(stack.enter_context(closing(door))), door.address
            connect = partial(DrafterPool, (), keys.target) if drafters else None
            runtime = stack.enter_context(closing(build(member.model, member.options, None, service, connect)))
            options = ServerOptions(model_names=(member.name,))
            self._service = Service(runtime, member.model, options)
            self._app = create_app(self._service, options)
            favour_the_engine()
            self._service.dispatcher.start()
            stack.callback(self._service.dispatcher.stop)
            if drafters and runtime.remote:
                stack.callback(asyncio.create_task(_follow_drafters(runtime.remote, drafters)).cancel)
            self._resources = stack.pop_all()

    async def answer(self, path: str, body: bytes) -> AsyncIterator[Message]:
        """The ASGI messages that answer a POST. Leaving early aborts the request."""
        unread: list[Message] = [{"type": "http.request", "body": body}]
        outbox: asyncio.Queue[Message | None] = asyncio.Queue()

        async def receive() -> Message:
            return unread.pop() if unread else await asyncio.Future()

        async def send(message: Message) -> None:
            outbox.put_nowait(message)
            await outbox.join()  # meanwhile, the tokens that come gather into one event

        scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": []}
        serving = asyncio.create_task(self._app(scope, receive, send))
        serving.add_done_callback(lambda _: outbox.put_nowait(None))
        try:
            while message := await outbox.get():
                yield message
                outbox.task_done()
            await serving
        finally:
            serving.cancel()

    async def draft_address(self) -> str | None:
        return self._address

    async def card(self, name: str) -> object:
        return await self._service.retrieve_model(name)

    async def metrics(self) -> tuple[str, str]:
        """This replica's id, and its series."""
        return serve.get_replica_context().replica_id.unique_id, bytes((await self._service.metrics()).body).decode()

    async def check_health(self) -> None:
        """Ray replaces a replica that raises here."""
        self._service.tp_group.check()
        if refusal := self._service.dispatcher.refusal:
            raise ModelError(refusal)

    async def __del__(self) -> None:
        with suppress(AttributeError):  # it never started
            self._resources.close()


async def _follow_drafters(remote: RemoteDrafter, drafters: Replicas) -> None:
    while True:
        # The engine holds the links' lock while it waits for a draft.
        await asyncio.to_thread(remote.clients.update_addresses, await ask_all(drafters, "draft_address"))
        await asyncio.sleep(_DISCOVERY_SECONDS)
