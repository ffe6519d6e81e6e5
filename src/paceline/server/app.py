"""The HTTP application: its routes, its middleware, and the format of its errors."""

from functools import cache

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException

from paceline import __version__
from paceline.server import page
from paceline.server.encoder_requests import EmbeddingRequest, RerankRequest
from paceline.server.encoder_service import RERANK_PATHS
from paceline.server.errors import ApiError, server_error
from paceline.server.messages import MessagesRequest
from paceline.server.middleware import AuthAndLimitsMiddleware
from paceline.server.protocol import Body, ChatRequest, CompletionRequest, DetokenizeRequest, TokenizeRequest
from paceline.server.reply import Json
from paceline.server.request_log import RequestLogMiddleware
from paceline.server.responses import ResponsesRequest
from paceline.server.router import Router
from paceline.utils.foreign_names import explain_foreign

_SCHEMAS = "#/components/schemas/"
# Each route's path, its name and description in /openapi.json, and its body.
_POST_ROUTES: list[tuple[str, str, str, type[Body]]] = [
    ("/v1/completions", "create_completion", "Generate a continuation of one or more prompts.", CompletionRequest),
    ("/v1/chat/completions", "create_chat_completion", "Generate the assistant's next message.", ChatRequest),
    ("/v1/responses", "create_response", "Generate the next items, as OpenAI's Responses API does.", ResponsesRequest),
    ("/v1/messages", "create_message", "Generate the next message, as Anthropic's API does.", MessagesRequest),
    ("/v1/messages/count_tokens", "count_message_tokens", "Count the tokens of a message's prompt.", MessagesRequest),
    ("/v1/embeddings", "create_embedding", "Compute a vector for each text.", EmbeddingRequest),
    *((path, "rerank", "Sort documents by their relevance to a query.", RerankRequest) for path in RERANK_PATHS),
    ("/tokenize", "tokenize", "Convert a prompt or a conversation to token ids.", TokenizeRequest),
    ("/detokenize", "detokenize", "Convert token ids to text.", DetokenizeRequest),
]


def create_app(router: Router) -> FastAPI:
    # FastAPI's documentation pages are off, because they load scripts from other hosts.
    app = FastAPI(title="Paceline", version=__version__, docs_url=None, redoc_url=None)
    for path, name, description, body_type in _POST_ROUTES:
        content = {"application/json": {"schema": {"$ref": _SCHEMAS + body_type.__name__}}}
        request_body = {"requestBody": {"required": True, "content": content}}
        app.post(path, name=name, description=description, openapi_extra=request_body)(router.forward)
    app.get("/v1/models")(router.list_models)
    app.get("/v1/models/", include_in_schema=False)(router.list_models)
    app.get("/v1/models/{name:path}")(router.retrieve_model)
    app.get("/health")(router.health)
    app.head("/health", include_in_schema=False)(router.health)
    app.get("/metrics", response_class=Response)(router.metrics)
    app.get("/page/state", include_in_schema=False)(router.page_state)
    page.add_files(app)
    _describe_bodies(app)
    _add_error_handlers(app)

    options = router.front.options
    app.add_middleware(AuthAndLimitsMiddleware, options=options)
    if options.allowed_origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=options.allowed_origins, allow_methods=["*"], allow_headers=["*"]
        )
    count = router.server_metrics.count_http_request
    app.add_middleware(RequestLogMiddleware, routes=app.routes, count=count, logs_text=options.logs_request_text)
    return app


def _describe_bodies(app: FastAPI) -> None:
    """The handlers parse their bodies themselves, so FastAPI does not know the schemas and has to be given them."""
    describe_routes = app.openapi

    @cache  # It is made when it is first asked for, since that would delay the start.
    def openapi() -> Json:
        _, schemas = models_json_schema(
            [(body_type, "validation") for *_, body_type in _POST_ROUTES], ref_template=_SCHEMAS + "{model}"
        )
        document = describe_routes()
        document.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
        return document

    app.openapi = openapi  # type: ignore[method-assign]


def _add_error_handlers(app: FastAPI) -> None:
    """Gives every error its API's format."""

    @app.exception_handler(ApiError)
    async def handle_api_error(http_request: Request, error: ApiError) -> Response:
        return error.response(http_request.scope)

    @app.exception_handler(HTTPException)
    async def handle_unknown_route(http_request: Request, error: HTTPException) -> Response:
        path = http_request.scope["path"]
        hint = "Paceline does not implement that" if path.startswith("/v1/") else "the API's routes are under /v1"
        hint = explain_foreign("route", [path]) or hint
        return ApiError(error.status_code, f"{error.detail}: {http_request.method} {path}; {hint}").response(
            http_request.scope, error.headers
        )

    @app.exception_handler(Exception)
    async def handle_unexpected_error(http_request: Request, error: Exception) -> Response:
        return server_error().response(http_request.scope)
