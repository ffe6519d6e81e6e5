"""The middleware that every HTTP request passes first."""

import asyncio
import hashlib
import hmac
import logging
import time
from contextlib import closing

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from paceline.server.errors import ApiError
from paceline.server.options import ServerOptions
from paceline.server.request_log import log_fields
from paceline.server.watchdog import Watchdog

_PAGE_SCRIPTS = [f"{name}.js" for name in ("page", "api", "key", "models", "ask", "turn", "figures", "charts", "dom")]
PAGE_FILES = {"/": "index.html", **{f"/page/{name}": name for name in ("page.css", *_PAGE_SCRIPTS)}}
# These paths need no API key. The page's files hold no data, and the page asks the user for the key.
_PUBLIC_PATHS = ("/health", "/metrics", *PAGE_FILES)
# Open bodies share a budget of this many times --max-body-bytes. When it is used up, a large body gets a 429.
_BODY_BUDGET_FACTOR = 16
SMALL_BODY_BYTES = 2**16  # A body up to this size is never refused for the budget.
ABORT_CONNECTION = "abort_connection"  # in a request's state: closes the connection, and drops what is unsent
_SLICE_BYTES = 2**16
_MAX_LOGGED_BYTES = 2**14

logger = logging.getLogger("paceline")


class _ClientGoneError(Exception):
    """The client disconnected, so no response can be sent."""


def key_digest(scope: Scope) -> bytes:
    """Identifies the API key that a request came with. It is empty on a server that has no keys."""
    digest: bytes = scope.get("state", {}).get("key_digest", b"")
    return digest


class AuthAndLimitsMiddleware:
    """Checks the API key, and bounds the memory and time that clients can make the server spend on them."""

    def __init__(self, app: ASGIApp, options: ServerOptions) -> None:
        self._app = app
        self._options = options
        self._key_digests = [hashlib.sha256(key.encode()).digest() for key in options.api_keys]
        self._num_open_posts = 0
        self._buffered_body_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_with_timeout(message: Message) -> None:
            for part in _split_message(message):
                stall.since = time.monotonic()
                await send(part)
            stall.since = None

        try:
            async with asyncio.timeout(None) as deadline:
                with closing(Watchdog(self._options.client_timeout, lambda: deadline.reschedule(0))) as stall:
                    await self._handle(scope, receive, send_with_timeout)
        except TimeoutError:
            if not deadline.expired():
                raise
            logger.warning("dropped a client that read nothing for %g s", self._options.client_timeout)
            if abort := scope.get("state", {}).get(ABORT_CONNECTION):  # Under Ray, the proxy has the connection.
                abort()
                await asyncio.sleep(0)  # uvicorn must know of it by the time that the response is given up.

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._check_key(scope)
            handle = self._handle_post if scope["method"] == "POST" else self._app
            await handle(scope, receive, send)
        except ApiError as error:
            await error.response(scope)(scope, receive, send)
        except _ClientGoneError:
            pass

    def _check_key(self, scope: Scope) -> None:
        if not self._key_digests or scope["path"] in _PUBLIC_PATHS:
            return
        headers = Headers(scope=scope)
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        # Digests are compared, so that the time taken reveals not even the length of a key.
        offered = bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        digests = [hashlib.sha256(key.strip().encode("latin-1")).digest() for key in offered]
        valid = [digest for digest in digests for known in self._key_digests if hmac.compare_digest(digest, known)]
        if not valid:
            message = "send the server's API key as `Authorization: Bearer KEY`, or as `x-api-key`"
            raise ApiError(401, message, code="invalid_api_key")
        scope.setdefault("state", {})["key_digest"] = valid[0]

    async def _handle_post(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Reads the body into `request.state.body`, and counts it against the limits until the response is sent."""
        if self._num_open_posts > self._options.max_num_queued_reqs:
            raise ApiError(429, "too many requests are open; try again shortly")
        body = bytearray()
        self._num_open_posts += 1
        try:
            await self._read_body(scope, receive, body)
            if self._options.logs_request_text:
                log_fields(scope)["text"] = {"body": body[:_MAX_LOGGED_BYTES].decode(errors="replace")}
            await self._app({**scope, "state": {**scope.get("state", {}), "body": body}}, receive, send)
        finally:
            self._num_open_posts -= 1
            self._buffered_body_bytes -= len(body)

    async def _read_body(self, scope: Scope, receive: Receive, body: bytearray) -> None:
        limit = self._options.max_body_bytes
        timeout = self._options.client_timeout
        content_length = int(Headers(scope=scope).get("content-length", 0))
        has_more = True
        try:
            async with asyncio.timeout(timeout):
                while has_more and max(content_length, len(body)) <= limit:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise _ClientGoneError
                    body += message["body"]
                    self._buffered_body_bytes += len(message["body"])
                    has_more = message.get("more_body", False)
                    if len(body) > SMALL_BODY_BYTES and self._buffered_body_bytes > _BODY_BUDGET_FACTOR * limit:
                        raise ApiError(429, "too many large requests are open; try again shortly")
        except TimeoutError:
            raise ApiError(408, f"the body did not arrive within {timeout:g} s") from None
        if max(content_length, len(body)) > limit:
            raise ApiError(413, f"the body is larger than {limit:,} bytes; shorten it, or raise --max-body-bytes")


def _split_message(message: Message) -> list[Message]:
    """Splits a large response body, because uvicorn buffers each message whole, however slowly the client reads."""
    body = message.get("body", b"")
    if len(body) <= _SLICE_BYTES:
        return [message]
    starts = range(0, len(body), _SLICE_BYTES)
    parts: list[Message] = [
        {**message, "body": body[start : start + _SLICE_BYTES], "more_body": True} for start in starts
    ]
    return [*parts, {**message, "body": b""}]
