"""The handlers that are the same however the models run: each finds the deployments that a request concerns."""

import asyncio
import time
from collections.abc import Sequence
from functools import partial
from itertools import chain

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import ConfigDict
from starlette.requests import Request
from starlette.responses import Response

from paceline.server.errors import ApiError
from paceline.server.metrics import ServerMetrics
from paceline.server.middleware import SMALL_BODY_BYTES
from paceline.server.protocol import Body, parse_body
from paceline.server.reply import Json
from paceline.server.request_log import log_fields
from paceline.server.service import Deployment, Front

_MAX_LISTED_NAMES = 10


class _ModelField(Body):
    model_config = ConfigDict(extra="ignore")


class Router:
    """The docstrings of the handlers are published in /openapi.json."""

    def __init__(self, deployments: Sequence[Deployment], front: Front, *, is_fleet: bool = False) -> None:
        self.front = front
        self._deployments = deployments
        self._is_fleet = is_fleet
        self._by_name = {name: one for one in deployments for name in (*one.entry.names, *one.entry.adapters)}
        self._default_name = deployments[0].entry.names[0]
        self._created = int(time.time())
        self.server_metrics = ServerMetrics(self._default_name)

    async def forward(self, http_request: Request) -> Response:
        self.front.preparer.check_open()
        http_request.state.arrival_time = time.monotonic()
        parse = partial(parse_body, _ModelField, raw := bytes(http_request.state.body))
        body = parse() if len(raw) <= SMALL_BODY_BYTES else await self.front.preparer.run(http_request, parse)
        http_request.state.model = name = body.model or self._default_name
        deployment = self._find(name)
        if len(self._deployments) > 1:
            log_fields(http_request.scope)["model"] = deployment.entry.names[0]
        return await deployment.respond(http_request)

    async def list_models(self) -> Json:
        """List the model names that this server accepts. Those of LoRA adapters have a parent."""
        statuses = await self._statuses()
        return {"object": "list", "data": [self._card(name) | statuses[one] for name, one in self._by_name.items()]}

    async def retrieve_model(self, name: str) -> Json:
        """Describe the model that is served under the given name."""
        status = await self._find(name).status()
        return self._card(name) | status

    async def health(self) -> Json:
        """Return 200, or 503 while the server shuts down. A fleet also fails while none of its models is loaded."""
        self.front.preparer.check_open()
        if not self._is_fleet:
            return {"status": "ok"}
        has_replica = {one.entry.names[0]: status["loaded"] for one, status in (await self._statuses()).items()}
        if not any(has_replica.values()):
            raise ApiError(503, "no model has a replica now")
        return {"status": "ok", "models": has_replica}

    async def metrics(self) -> Response:
        """Return the metrics in Prometheus's text format."""
        families = await asyncio.gather(*(one.metrics() for one in self._deployments))
        return Response(self.server_metrics.text(chain(*families)), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def page_state(self, model: str = "") -> Json:
        name = model or self._default_name
        return await self._find(name).page_state(name)

    def _find(self, name: str) -> Deployment:
        """A name is only ever looked up here, so no request can make the server read or download anything else."""
        if name in self._by_name:
            return self._by_name[name]
        names = [*map(repr, self._by_name)]
        listed = ", ".join(names[:_MAX_LISTED_NAMES]) + " and more" * (len(names) > _MAX_LISTED_NAMES)
        remedy = "see /v1/models" if len(self._deployments) > 1 else "or see --served-model-name"
        message = f"this server has the model{'s' * (len(names) > 1)} {listed}, not {name!r}; {remedy}"
        raise ApiError(404, message, "model", "model_not_found")

    def _card(self, name: str) -> Json:
        entry = self._by_name[name].entry
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "paceline", "root": entry.source}
        if name in entry.adapters:
            card |= {"root": entry.adapters[name], "parent": entry.names[0]}
        return card

    async def _statuses(self) -> dict[Deployment, Json]:
        statuses = await asyncio.gather(*(one.status() for one in self._deployments))
        return dict(zip(self._deployments, statuses, strict=True))
