"""What the router, a model's slot and a loaded model know of one another."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeVar

from prometheus_client import Metric
from starlette.requests import Request
from starlette.responses import Response

from paceline.config import EngineOptions
from paceline.hosting.messages import Failed, Reading
from paceline.server.options import ServerOptions
from paceline.server.preparer import Preparer
from paceline.server.protocol import AnyBody, parse_body
from paceline.server.reply import Json
from paceline.server.response_store import ResponseStore

_Result = TypeVar("_Result")


class ModelEntry(NamedTuple):
    """What is known of a model without loading it."""

    names: tuple[str, ...]  # The first one labels its metrics.
    source: str
    adapters: Mapping[str, str]  # each adapter's source, by its name

    @classmethod
    def of(cls, names: tuple[str, ...], model: str, options: EngineOptions) -> "ModelEntry":
        return cls(names, model, options.lora_modules or {})


@dataclass(frozen=True)
class Front:
    """What all models of a front process share. A stored response thus outlasts its model's unloading."""

    options: ServerOptions
    preparer: Preparer = field(default_factory=Preparer)
    responses: ResponseStore = field(default_factory=ResponseStore)

    async def prepare(
        self, http_request: Request, body_type: type[AnyBody], handle: Callable[[AnyBody], _Result]
    ) -> _Result:
        """Parses and handles a body on a worker thread. Its `model` is the name that the router has resolved."""

        def parse_and_handle() -> _Result:
            body = parse_body(body_type, bytes(http_request.state.body))
            body.model = http_request.state.model
            return handle(body)

        return await self.preparer.run(http_request, parse_and_handle)


class Service(Protocol):
    """A loaded model's side in the front process."""

    max_model_len: int

    @property
    def handlers(self) -> Mapping[str, Callable[[Request], Awaitable[Response]]]:
        """By the path of a POST."""

    async def readings(self) -> list[Reading]:
        """Returns the metrics that only the model's process has."""

    async def page_state(self, name: str) -> Json: ...

    async def wait_for_failure(self) -> Failed:
        """Returns once the model can serve no more. Its open requests have then been failed."""

    def fail_all(self, reason: str) -> None:
        """Fails every unfinished request with a 503, and refuses all later ones."""


class Deployment(Protocol):
    """All that serves one model: a process, several, or replicas on Ray. Only `respond` may load it."""

    entry: ModelEntry

    async def respond(self, http_request: Request) -> Response:
        """The request's state has its `body` and its `model`."""

    async def status(self) -> Json:
        """Returns `loaded` and `max_model_len`, which is None until the model has been loaded once."""

    async def metrics(self) -> list[Metric]: ...

    async def page_state(self, name: str) -> Json: ...
