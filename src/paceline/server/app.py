"""The HTTP routes and their handlers."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext
from importlib.metadata import version
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException

from paceline.build import Runtime
from paceline.errors import OptionError
from paceline.server.chat import prepare_chat
from paceline.server.chat_format import ChatFormat
from paceline.server.completions import prepare_completion
from paceline.server.dispatch import Dispatcher
from paceline.server.errors import ApiError
from paceline.server.metrics import Metrics
from paceline.server.middleware import SMALL_BODY_BYTES, AuthAndLimitsMiddleware, key_digest
from paceline.server.options import ServerOptions
from paceline.server.page import Page
from paceline.server.protocol import (
    AnyBody,
    Body,
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    TokenizeRequest,
    parse_body,
)
from paceline.server.reply import GenerationResponse, Json, PreparedRequest
from paceline.server.tokenizing import detokenize, tokenize

_Result = TypeVar("_Result")
_SCHEMAS = "#/components/schemas/"

logger = logging.getLogger("paceline")


class Service:
    """The route handlers for one loaded model.

    The docstrings of the handlers are published in /openapi.json.
    """

    def __init__(self, runtime: Runtime, model: str, options: ServerOptions) -> None:
        self.tp_group = runtime.tp_group
        self._input_processor = runtime.input_processor
        self._model_source = model
        self._model_names = options.model_names
        self._created = int(time.time())
        self._chat_format = ChatFormat(runtime.input_processor, options)
        self._metrics = Metrics(runtime, options.model_names[0])
        self.page = Page(runtime, self._metrics)
        # Large bodies are parsed one at a time, so that they cannot occupy every worker thread.
        self._large_body_lock = asyncio.Lock()
        self.dispatcher = Dispatcher(runtime.engine, self._metrics, options.max_num_queued_reqs)
        try:
            # Building the byte vocabulary holds the GIL, so it is built before any request could be stalled by it.
            runtime.input_processor.byte_vocabulary.token_bytes(0)
        except OptionError as error:
            logger.warning("structured output and logprobs will be refused: %s", error)

    async def create_completion(self, http_request: Request) -> Response:
        """Generate a continuation of one or more prompts."""
        return await self._generate(
            http_request,
            CompletionRequest,
            lambda body: prepare_completion(body, self._input_processor, self.dispatcher.check_capacity),
        )

    async def create_chat_completion(self, http_request: Request) -> Response:
        """Generate the assistant's next message in a conversation."""
        return await self._generate(
            http_request,
            ChatRequest,
            lambda body: prepare_chat(body, self._input_processor, self._chat_format, self.dispatcher.check_capacity),
        )

    async def tokenize(self, http_request: Request) -> Response:
        """Convert a prompt or a conversation to token ids."""
        return await self._handle_in_thread(
            http_request,
            TokenizeRequest,
            lambda body: JSONResponse(tokenize(body, self._input_processor, self._chat_format)),
        )

    async def detokenize(self, http_request: Request) -> Response:
        """Convert token ids to text."""
        return await self._handle_in_thread(
            http_request, DetokenizeRequest, lambda body: JSONResponse(detokenize(body, self._input_processor))
        )

    async def list_models(self) -> Json:
        """List the model names that this server accepts."""
        return {"object": "list", "data": [await self.retrieve_model(name) for name in self._model_names]}

    async def retrieve_model(self, name: str) -> Json:
        """Describe the model that is served under the given name."""
        self._check_model(name)
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "paceline"}
        return card | {"root": self._model_source, "max_model_len": self._input_processor.max_model_len}

    async def health(self) -> Json:
        """Return 200, or 503 while the server shuts down or after its engine has failed."""
        if self.dispatcher.unavailable_reason:
            raise ApiError(503, self.dispatcher.unavailable_reason)
        return {"status": "ok"}

    async def metrics(self) -> Response:
        """Return the metrics in Prometheus's text format."""
        return Response(self._metrics.text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def _generate(
        self, http_request: Request, body_type: type[AnyBody], prepare: Callable[[AnyBody], PreparedRequest]
    ) -> GenerationResponse:
        arrival_time = time.monotonic()
        prepared = await self._handle_in_thread(http_request, body_type, prepare)
        for request in prepared.requests:
            request.sampler.key_digest = key_digest(http_request.scope)
        return GenerationResponse(prepared, self.dispatcher, prepared.body.model or self._model_names[0], arrival_time)

    async def _handle_in_thread(
        self, http_request: Request, body_type: type[AnyBody], handle: Callable[[AnyBody], _Result]
    ) -> _Result:
        """Parses and handles a body on a worker thread, so that tokenizing and grammars never block the event loop."""

        def parse_and_handle() -> _Result:
            body = parse_body(body_type, bytes(http_request.state.body))
            self._check_model(body.model or self._model_names[0])
            return handle(body)

        async with self._large_body_lock if len(http_request.state.body) > SMALL_BODY_BYTES else nullcontext():
            return await asyncio.to_thread(parse_and_handle)

    def _check_model(self, name: str) -> None:
        if name not in self._model_names:
            message = f"this server has the model {self._model_names[0]!r}, not {name!r}; or see --served-model-name"
            raise ApiError(404, message, "model", "model_not_found")


def create_app(service: Service, options: ServerOptions) -> FastAPI:
    """Builds the ASGI application. Its lifespan starts and stops the engine's thread."""

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        service.dispatcher.start()
        try:
            yield
        finally:
            service.dispatcher.stop()

    # FastAPI's documentation pages are off, because they load scripts from other hosts.
    app = FastAPI(title="Paceline", version=version("paceline"), docs_url=None, redoc_url=None, lifespan=lifespan)
    post_routes: list[tuple[str, Callable[..., Any], type[Body]]] = [
        ("/v1/completions", service.create_completion, CompletionRequest),
        ("/v1/chat/completions", service.create_chat_completion, ChatRequest),
        ("/tokenize", service.tokenize, TokenizeRequest),
        ("/detokenize", service.detokenize, DetokenizeRequest),
    ]
    for path, endpoint, body_type in post_routes:
        content = {"application/json": {"schema": {"$ref": _SCHEMAS + body_type.__name__}}}
        app.post(path, openapi_extra={"requestBody": {"required": True, "content": content}})(endpoint)
    app.get("/v1/models")(service.list_models)
    app.get("/v1/models/", include_in_schema=False)(service.list_models)
    app.get("/v1/models/{name:path}")(service.retrieve_model)
    app.get("/health")(service.health)
    app.head("/health", include_in_schema=False)(service.health)
    app.get("/metrics", response_class=Response)(service.metrics)
    service.page.add_routes(app)

    # The handlers parse their bodies themselves, so FastAPI does not know the schemas and has to be given them.
    _, schemas = models_json_schema(
        [(body_type, "validation") for _, _, body_type in post_routes], ref_template=_SCHEMAS + "{model}"
    )
    openapi = app.openapi()
    openapi.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
    app.openapi = lambda: openapi  # type: ignore[method-assign]

    add_middleware_and_error_handlers(app, options)
    return app


def add_middleware_and_error_handlers(app: FastAPI, options: ServerOptions) -> None:
    """Adds the API key check, the request limits and CORS, and gives every error OpenAI's format."""

    @app.exception_handler(ApiError)
    async def handle_api_error(http_request: Request, error: ApiError) -> Response:
        logger.info("refused a request with status %d", error.status)  # The message may quote a prompt.
        return error.response()

    @app.exception_handler(HTTPException)
    async def handle_unknown_route(http_request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {http_request.method} {http_request.scope['path']}; the OpenAI routes are under /v1"
        return ApiError(error.status_code, message).response(error.headers)

    @app.exception_handler(Exception)
    async def handle_unexpected_error(http_request: Request, error: Exception) -> Response:
        return ApiError(500, "the server failed; its log has the cause").response()

    app.add_middleware(AuthAndLimitsMiddleware, options)
    if options.allowed_origins:
        app.add_middleware(CORSMiddleware, options.allowed_origins, allow_methods=["*"], allow_headers=["*"])
