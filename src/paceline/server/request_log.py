"""The server's log: one line for each HTTP request, as text or as JSON."""

import json
import logging
import re
import time
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import quote

from starlette.routing import BaseRoute, Match, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# Monitors and the page ask for these all the time, so they are logged only if they fail.
_POLLED_ROUTES = ("/health", "/metrics", "/page/state")
_MAX_PATH_CHARACTERS = 100
CLIENT_LEFT = 499  # nginx's status for a client that left before any response

logger = logging.getLogger("paceline")


def log_fields(scope: Scope) -> dict[str, Any]:
    """The fields of a request's line, to which whatever handles the request may add."""
    fields: dict[str, Any] = scope.setdefault("state", {}).setdefault("log_fields", {})
    return fields


class RequestLogMiddleware:
    """Logs and counts every request, once its response has ended."""

    def __init__(
        self,
        app: ASGIApp,
        routes: Sequence[BaseRoute],
        count: Callable[[str | None, str, int], object],
        *,
        logs_text: bool,
    ) -> None:
        """`count` gets the model, the route and the status. Only with `logs_text` does a line have the body."""
        self._app = app
        self._routes = [route for route in routes if isinstance(route, Route)]
        self._count = count
        self._logs_text = logs_text

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, fields, status = time.monotonic(), log_fields(scope), CLIENT_LEFT

        async def note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, note_status)
        except Exception:
            status = 500
            raise
        finally:
            route = next((one.path for one in self._routes if one.matches(scope)[0] != Match.NONE), None)
            self._count(fields.get("model"), route or "other", status)
            if status >= 400 or route not in _POLLED_ROUTES:
                text = fields.pop("text", {})
                line = {"method": scope["method"], "route": route or quote(scope["path"][:_MAX_PATH_CHARACTERS])}
                line |= {"status": status, "seconds": round(time.monotonic() - started, 3), **fields}
                line |= text if self._logs_text else {}
                logger.info(" ".join(map(_as_text, line.items())), extra={"fields": line})


def _as_text(field: tuple[str, object]) -> str:
    """A value is quoted unless it is one plain word, so that it cannot forge a field or a line."""
    name, value = field
    return f"{name}={value if re.fullmatch(r'[-A-Za-z0-9_./]+', str(value)) else json.dumps(value)}"
