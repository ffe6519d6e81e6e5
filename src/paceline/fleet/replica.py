"""The Ray actor that runs one replica of a model."""

import asyncio
import logging
import time
from collections import ChainMap
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from functools import partial

import ray
from prometheus_client import Metric
from ray import serve
from starlette.requests import Request
from starlette.types import Message, Receive, Scope, Send

from paceline.errors import ModelError
from paceline.fleet.calls import Replicas, call_all_replicas
from paceline.fleet.file import FleetModel
from paceline.hosting.messages import DraftListen, FleetLink, Load
from paceline.hosting.process import EngineProcess
from paceline.server.errors import ApiError, server_error
from paceline.server.generation_service import GenerationService
from paceline.server.metrics import process_families, with_label
from paceline.server.model_process import open_in_process
from paceline.server.options import ServerOptions
from paceline.server.pool import Pool
from paceline.server.reply import Json
from paceline.server.request_log import log_fields
from paceline.server.response_store import Found
from paceline.server.run import tune_interpreter_for_serving
from paceline.server.service import Front, ModelEntry
from paceline.server.slot import Slot
from paceline.spec_decode.remote.keys import KeyPair

_DISCOVERY_SECONDS = 2.0

logger = logging.getLogger("paceline")


class Replica:
    """A model's slot, reached through Ray. Its engine has a process of its own, as under `paceline serve`.

    Ray calls the public methods by name, so a type checker does not see their callers in ingress.py and below.
    """

    async def __init__(  # type: ignore[misc]
        self, member: FleetModel, draft_keys: KeyPair, serves_drafts: bool, drafters: Replicas | None
    ) -> None:
        host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        listen = DraftListen(f"tcp://{f'[{host}]' if ':' in host else host}:0") if serves_drafts else None
        load = Load(member.model, member.options, draft_listen=listen, fleet=FleetLink(draft_keys, bool(drafters)))
        self._front = front = Front(ServerOptions())
        if member.replicas > 1:
            front.responses.find_elsewhere = partial(_find_in_replicas, asyncio.get_running_loop(), _own_replicas())
        self._id = serve.get_replica_context().replica_id.unique_id
        opener = partial(open_in_process, partial(EngineProcess, load), front)
        self._slot = Slot(
            ModelEntry.of((member.name,), member.model, member.options), opener, front, Pool(), reloads=False
        )
        self._service = await self._slot.load()
        tune_interpreter_for_serving()
        if drafters and isinstance(self._service, GenerationService):
            self._tracking = asyncio.create_task(_track_drafter_replicas(self._service, drafters))

    async def handle_post(self, path: str, model: str, body: bytes, key_digest: bytes) -> AsyncIterator[Message]:
        """Yields the response's ASGI messages, each with the fields for the log. Closing this aborts the request."""
        outbox: asyncio.Queue[Message | None] = asyncio.Queue()

        async def send(message: Message) -> None:
            outbox.put_nowait(message)
            await outbox.join()  # Tokens that arrive during this wait are merged into one event.

        state = {"key_digest": key_digest, "model": model, "body": body, "arrival_time": time.monotonic()}
        scope = {"type": "http", "method": "POST", "path": path, "headers": [], "state": state}
        serving = asyncio.create_task(self._serve(scope, asyncio.Future, send))
        serving.add_done_callback(lambda _: outbox.put_nowait(None))
        try:
            while message := await outbox.get():
                yield {**message, "log_fields": log_fields(scope)}
                outbox.task_done()
            await serving
            yield {"log_fields": log_fields(scope)}
        finally:
            serving.cancel()

    async def stored_responses(self, owner: bytes, ids: Sequence[str]) -> Found:
        """Returns those of these responses and items that this replica has stored."""
        return self._front.responses.find_here(owner, ids)

    async def draft_address(self) -> str | None:
        """Returns the address at which this replica drafts for targets, if it does."""
        return self._service.draft_address if isinstance(self._service, GenerationService) else None

    async def status(self) -> tuple[str, Json]:
        return self._id, await self._slot.status()

    async def page_state(self, name: str) -> tuple[str, Json]:
        return self._id, await self._slot.page_state(name)

    async def metrics(self) -> list[Metric]:
        return with_label([*process_families(), *await self._slot.metrics()], "replica", self._id)

    async def check_health(self) -> None:
        """Raises if the engine cannot serve, which makes Ray replace the replica."""
        if not self._slot.loaded:
            raise ModelError(str(self._slot.failure or "the engine has failed"))

    async def __del__(self) -> None:
        with suppress(AttributeError):  # The attribute is missing if __init__ failed early.
            await self._slot.close("the replica was stopped")

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await (await self._slot.respond(Request(scope, receive)))(scope, receive, send)
        except ApiError as error:
            await error.response(scope)(scope, receive, send)
        except Exception:  # The ingress would take it for the loss of this replica.
            logger.exception("a request failed")
            await server_error().response(scope)(scope, receive, send)


def _own_replicas() -> Replicas:
    context = serve.get_replica_context()
    return serve.get_deployment_handle(context.deployment, context.app_name)


def _find_in_replicas(loop: asyncio.AbstractEventLoop, replicas: Replicas, owner: bytes, ids: Sequence[str]) -> Found:
    """A conversation's earlier requests may have gone to any replica. This runs on a worker thread."""
    asking = call_all_replicas(replicas, "stored_responses", owner, ids)
    return dict(ChainMap(*asyncio.run_coroutine_threadsafe(asking, loop).result()))


async def _track_drafter_replicas(target: GenerationService, drafters: Replicas) -> None:
    """Keeps a target connected to all live replicas of its drafter, as Ray starts and replaces them."""
    while True:
        addresses = await call_all_replicas(drafters, "draft_address")
        target.engine.use_drafters([address for address in addresses if address])
        await asyncio.sleep(_DISCOVERY_SECONDS)
