"""HTTP errors in the format of OpenAI's API or of Anthropic's."""

import json
import re
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response
from starlette.types import Scope

from paceline.server.request_log import log_fields

MESSAGES_PATH = "/v1/messages"
CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"

_MESSAGES_ERROR_TYPES = {413: "request_too_large", 500: "api_error", 503: "overloaded_error"}
_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    429: "rate_limit_error",
    503: "service_unavailable",
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "5"}}
_MAX_MESSAGE_LENGTH = 1000  # A message or a field's name may quote the request, which can be very long.


class ApiError(Exception):
    """An error to send to the client. `param` names the field of the request that caused it."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message[:_MAX_MESSAGE_LENGTH])
        self.status = status
        self.param = param and param[:_MAX_MESSAGE_LENGTH]
        self.code = code

    def body(self, path: str = "") -> dict[str, Any]:
        """`path` is the route that was asked for, whose API decides the format."""
        error_type = _ERROR_TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        if not path.startswith(MESSAGES_PATH):
            return {"error": {"message": str(self), "type": error_type, "param": self.param, "code": self.code}}
        # That API has no codes. Its clients shorten a conversation when they see these words.
        message = "prompt is too long: " * (self.code == CONTEXT_LENGTH_EXCEEDED) + str(self)
        return {
            "type": "error",
            "error": {"type": _MESSAGES_ERROR_TYPES.get(self.status, error_type), "message": message},
        }

    def log(self, scope: Scope) -> None:
        """Adds the cause to the request's line. The message, and the keys below a field, may quote the request."""
        fields = log_fields(scope)
        fields["reason"] = self.code or self.body()["error"]["type"]
        if self.param:
            fields["field"] = re.split(r"[.\[]", self.param)[0]
        fields.setdefault("text", {})["error"] = str(self)

    def response(self, scope: Scope, headers: Mapping[str, str] | None = None) -> Response:
        self.log(scope)
        headers = {**_HEADERS.get(self.status, {}), **(headers or {})}
        return Response(json.dumps(self.body(scope["path"])), self.status, headers, "application/json")


def bad_request(param: str | None, message: str, code: str | None = None) -> ApiError:
    return ApiError(400, message, param, code)


def server_error() -> ApiError:
    return ApiError(500, "the server failed; its log has the cause")
