"""The routes."""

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
from paceline.server.middleware import SMALL_BODY_BYTES, AuthAndLimitsMiddleware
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
from paceline.server.reply import Json, Prepared, Reply
from paceline.server.tokenizing import detokenize, tokenize

_Outcome = TypeVar("_Outcome")
_SCHEMAS = "#/components/schemas/"

logger = logging.getLogger("paceline")


class Service:
    def __init__(self, runtime: Runtime, model: str, options: ServerOptions) -> None:
        self.tp_group = runtime.tp_group
        self._input_processor = runtime.input_processor
        self._root = model
        self._names = options.model_names
        self._created = int(time.time())
        self._chat_format = ChatFormat(runtime.input_processor, options)
        self._metrics = Metrics(runtime, options.model_names[0])
        self.page = Page(runtime, self._metrics)
        self._large_body_lane = asyncio.Lock()  # so that they cannot take every worker thread
        self.dispatcher = Dispatcher(runtime.engine, self._metrics, options.max_num_queued_reqs)
        try:
            runtime.input_processor.byte_vocabulary.token_bytes(0)  # built now, since building it holds the GIL
        except OptionError as error:
            logger.warning("structured output and logprobs will be refused: %s", error)

    async def create_completion(self, request: Request) -> Response:
        """Continue one or more prompts."""
        return await self._generate(
            request,
            CompletionRequest,
            lambda body: prepare_completion(body, self._input_processor, self.dispatcher.check_room),
        )

    async def create_chat_completion(self, request: Request) -> Response:
        """Answer a conversation."""
        return await self._generate(
            request,
            ChatRequest,
            lambda body: prepare_chat(body, self._input_processor, self._chat_format, self.dispatcher.check_room),
        )

    async def tokenize(self, request: Request) -> Response:
        """The token ids of a prompt or a conversation."""
        return await self._work(
            request,
            TokenizeRequest,
            lambda body: JSONResponse(tokenize(body, self._input_processor, self._chat_format)),
        )

    async def detokenize(self, request: Request) -> Response:
        """The text of token ids."""
        return await self._work(
            request, DetokenizeRequest, lambda body: JSONResponse(detokenize(body, self._input_processor))
        )

    async def list_models(self) -> Json:
        """The names that this server answers to."""
        return {"object": "list", "data": [await self.retrieve_model(name) for name in self._names]}

    async def retrieve_model(self, name: str) -> Json:
        """One of them."""
        self._check_model(name)
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "paceline"}
        return card | {"root": self._root, "max_model_len": self._input_processor.max_model_len}

    async def health(self) -> Json:
        """503 while the server shuts down, or once its engine has failed."""
        if self.dispatcher.refusal:
            raise ApiError(503, self.dispatcher.refusal)
        return {"status": "ok"}

    async def metrics(self) -> Response:
        """Prometheus series."""
        return Response(self._metrics.text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def _generate(self, request: Request, shape: type[AnyBody], prepare: Callable[[AnyBody], Prepared]) -> Reply:
        arrived = time.monotonic()
        prepared = await self._work(request, shape, prepare)
        return Reply(prepared, self.dispatcher, prepared.body.model or self._names[0], arrived)

    async def _work(self, request: Request, shape: type[AnyBody], handle: Callable[[AnyBody], _Outcome]) -> _Outcome:
        """Parsing, tokenizing and compiling grammars all happen off the event loop."""

        def parse_and_handle() -> _Outcome:
            body = parse_body(shape, bytes(request.state.body))
            self._check_model(body.model or self._names[0])
            return handle(body)

        async with self._large_body_lane if len(request.state.body) > SMALL_BODY_BYTES else nullcontext():
            return await asyncio.to_thread(parse_and_handle)

    def _check_model(self, name: str) -> None:
        if name not in self._names:
            message = f"this server has the model {self._names[0]!r}, not {name!r}; or see --served-model-name"
            raise ApiError(404, message, "model", "model_not_found")


def create_app(service: Service, options: ServerOptions) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        service.dispatcher.start()
        try:
            yield
        finally:
            service.dispatcher.stop()

    # FastAPI's documentation pages load their scripts from elsewhere.
    app = FastAPI(title="Paceline", version=version("paceline"), docs_url=None, redoc_url=None, lifespan=lifespan)
    posts: list[tuple[str, Callable[..., Any], type[Body]]] = [
        ("/v1/completions", service.create_completion, CompletionRequest),
        ("/v1/chat/completions", service.create_chat_completion, ChatRequest),
        ("/tokenize", service.tokenize, TokenizeRequest),
        ("/detokenize", service.detokenize, DetokenizeRequest),
    ]
    for path, endpoint, shape in posts:
        content = {"application/json": {"schema": {"$ref": _SCHEMAS + shape.__name__}}}
        app.post(path, openapi_extra={"requestBody": {"required": True, "content": content}})(endpoint)
    app.get("/v1/models")(service.list_models)
    app.get("/v1/models/", include_in_schema=False)(service.list_models)
    app.get("/v1/models/{name:path}")(service.retrieve_model)
    app.get("/health")(service.health)
    app.head("/health", include_in_schema=False)(service.health)
    app.get("/metrics", response_class=Response)(service.metrics)
    service.page.add_routes(app)

    _, schemas = models_json_schema([(shape, "validation") for _, _, shape in posts], ref_template=_SCHEMAS + "{model}")
    description = app.openapi()
    description.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
    app.openapi = lambda: description  # type: ignore[method-assign]

    guard(app, options)
    return app


def guard(app: FastAPI, options: ServerOptions) -> None:
    """Puts the gate before the routes, and gives every refusal OpenAI's shape."""

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        logger.info("refused a request with status %d", error.status)  # the message may quote the request
        return error.response()

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path']}; the OpenAI routes are under /v1"
        return ApiError(error.status_code, message).response(error.headers)

    @app.exception_handler(Exception)
    async def fail(request: Request, error: Exception) -> Response:
        return ApiError(500, "the server failed; its log has the cause").response()

    app.add_middleware(AuthAndLimitsMiddleware, options)
    if options.allowed_origins:
        app.add_middleware(CORSMiddleware, options.allowed_origins, allow_methods=["*"], allow_headers=["*"])
