"""What every request passes first: the API key, and bounds on what clients can make the server hold."""

import asyncio
import hashlib
import hmac
import logging

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from paceline.server.errors import ApiError
from paceline.server.options import ServerOptions

PAGE_FILES = {"/": "index.html", **{f"/page/{name}": name for name in ("page.css", "page.js", "charts.js")}}
_OPEN_PATHS = ("/health", "/metrics", *PAGE_FILES)  # the page holds no data, and asks for the key
_LARGEST_BODIES = 16  # held at once, beside any number of small ones
SMALL_BODY_BYTES = 2**16
_SLICE_BYTES = 2**16

logger = logging.getLogger("paceline")


class _ClientGoneError(Exception):
    pass


class AuthAndLimitsMiddleware:
    def __init__(self, app: ASGIApp, options: ServerOptions) -> None:
        self._app = app
        self._options = options
        self._key_digests = [hashlib.sha256(key.encode()).digest() for key in options.api_keys]
        self._open_posts = 0
        self._held_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            try:
                for part in _slices(message):
                    async with asyncio.timeout(self._options.client_timeout):
                        await send(part)
            except TimeoutError:
                logger.warning("dropped a client that read nothing for %g s", self._options.client_timeout)
                raise _ClientGoneError from None

        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        try:
            try:
                self._check_key(scope)
                await (self._post if scope["method"] == "POST" else self._app)(scope, receive, send_in_time)
            except ApiError as error:
                await error.response()(scope, receive, send_in_time)
        except _ClientGoneError:
            pass

    def _check_key(self, scope: Scope) -> None:
        if not self._key_digests or scope["path"] in _OPEN_PATHS:
            return
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        digest = hashlib.sha256(key.strip().encode("latin-1")).digest()  # so that not even the length shows in the time
        if not sum(hmac.compare_digest(digest, known) for known in self._key_digests) or scheme.lower() != "bearer":
            raise ApiError(401, "send the server's API key as `Authorization: Bearer KEY`", code="invalid_api_key")

    async def _post(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Reads the body into the request's state, and counts it until the answer has been sent."""
        if self._open_posts > self._options.max_num_queued_reqs:
            raise ApiError(429, "too many requests are open; try again shortly")
        body = bytearray()
        self._open_posts += 1
        try:
            await self._read_body(scope, receive, body)
            await self._app({**scope, "state": {"body": body}}, receive, send)
        finally:
            self._open_posts -= 1
            self._held_bytes -= len(body)

    async def _read_body(self, scope: Scope, receive: Receive, body: bytearray) -> None:
        limit, timeout = self._options.max_body_bytes, self._options.client_timeout
        stated, more = int(Headers(scope=scope).get("content-length", 0)), True
        try:
            async with asyncio.timeout(timeout):
                while more and max(stated, len(body)) <= limit:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise _ClientGoneError
                    body += message["body"]
                    self._held_bytes += len(message["body"])
                    more = message.get("more_body", False)
                    if len(body) > SMALL_BODY_BYTES and self._held_bytes > _LARGEST_BODIES * limit:
                        raise ApiError(429, "too many large requests are open; try again shortly")
        except TimeoutError:
            raise ApiError(408, f"the body did not arrive within {timeout:g} s") from None
        if max(stated, len(body)) > limit:
            raise ApiError(413, f"the body is larger than {limit:,} bytes; shorten it, or raise --max-body-bytes")


def _slices(message: Message) -> list[Message]:
    """uvicorn buffers any one message whole, however slowly the client reads."""
    body = message.get("body", b"")
    if len(body) <= _SLICE_BYTES:
        return [message]
    starts = range(0, len(body), _SLICE_BYTES)
    parts: list[Message] = [{**message, "body": body[at : at + _SLICE_BYTES], "more_body": True} for at in starts]
    return [*parts, {**message, "body": b""}]
