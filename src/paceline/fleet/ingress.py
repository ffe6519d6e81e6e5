"""The HTTP endpoint of a fleet on Ray. It has the server's own application, with Ray's replicas as the deployments."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain
from typing import Any

from prometheus_client import Metric
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from paceline.fleet.calls import RAY_ERRORS, Replicas, call_all_replicas
from paceline.server.app import create_app
from paceline.server.choices import ChoicesWriter
from paceline.server.errors import ApiError
from paceline.server.messages import MessagesWriter
from paceline.server.middleware import key_digest
from paceline.server.options import ServerOptions
from paceline.server.reply import AsgiResponse, Json, cancel_on_disconnect, event
from paceline.server.request_log import log_fields
from paceline.server.router import Router
from paceline.server.service import Front, ModelEntry
from paceline.utils.logs import configure_logging

# How each route's stream ends if its replica is lost.
_STREAM_FAILURES: dict[str, Callable[[ApiError], bytes]] = {
    "/v1/completions": ChoicesWriter.failure,
    "/v1/chat/completions": ChoicesWriter.failure,
    "/v1/responses": lambda error: event({"type": "error", "code": None, "message": str(error), **error.body()}),
    "/v1/messages": MessagesWriter.failure,
}

logger = logging.getLogger("paceline")


class Ingress:
    def __init__(self, entries: list[ModelEntry], handles: Mapping[str, Replicas], options: ServerOptions) -> None:
        configure_logging("text", quiet=False)
        deployments = [_RayDeployment(entry, handles[entry.names[0]]) for entry in entries]
        self._app = create_app(Router(deployments, Front(options), is_fleet=True))

    async def __call__(self, http_request: Request) -> Response:
        return AsgiResponse(self._app)


class _RayDeployment:
    def __init__(self, entry: ModelEntry, replicas: Replicas) -> None:
        self.entry = entry
        self._replicas = replicas

    async def respond(self, http_request: Request) -> Response:
        return AsgiResponse(partial(self._relay_until_disconnect, http_request))

    async def status(self) -> Json:
        return await self._ask_first({"loaded": False, "max_model_len": None}, "status")

    async def metrics(self) -> list[Metric]:
        return list(chain(*await call_all_replicas(self._replicas, "metrics")))

    async def page_state(self, name: str) -> Json:
        return await self._ask_first({"loaded": False}, "page_state", name)

    async def _ask_first(self, default: Json, method: str, *arguments: object) -> Json:
        """Each answer comes with its replica's id, so that the page keeps seeing the same replica's counters."""
        answers: dict[str, Json] = dict(await call_all_replicas(self._replicas, method, *arguments))
        return answers[min(answers)] if answers else default

    async def _relay_until_disconnect(self, http_request: Request, scope: Scope, receive: Receive, send: Send) -> None:
        await cancel_on_disconnect(self._relay(http_request, send), receive)

    async def _relay(self, http_request: Request, send: Send) -> None:
        scope, state = http_request.scope, http_request.state
        messages: Any = self._replicas.options(stream=True).handle_post.remote(
            scope["path"], state.model, bytes(state.body), key_digest(scope)
        )
        start_message = None
        try:
            async for message in messages:
                log_fields(scope).update(message.pop("log_fields"))
                if "type" in message:
                    start_message = start_message or message
                    await send(message)
        except RAY_ERRORS as cause:
            logger.warning("a replica failed a request: %s", type(cause).__name__)
            error = ApiError(503, "the model's replica was lost; send the request again")
            if start_message is None:
                raise error from None
            error.log(scope)
            if (b"content-type", b"text/event-stream") in start_message["headers"]:
                await send({"type": "http.response.body", "body": _STREAM_FAILURES[scope["path"]](error)})
        except BaseException:
            messages.cancel()
            raise
