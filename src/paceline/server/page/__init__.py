"""The demo page at /, which shows speculative decoding as it runs."""

import mimetypes
import time
from importlib.resources import files

from fastapi import FastAPI, Request, Response

from paceline.build import Runtime
from paceline.server.metrics import Metrics, kv_usage
from paceline.server.middleware import PAGE_FILES
from paceline.server.reply import Json
from paceline.spec_decode.remote.client.breaker import State

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_HEALTH = {State.CLOSED: "in use", State.HALF_OPEN: "on trial", State.OPEN: "down"}


class Page:
    """Serves the page's static files, and the statistics that it polls from /page/state."""

    def __init__(self, runtime: Runtime, metrics: Metrics) -> None:
        self._runtime = runtime
        self._metrics = metrics
        self._files = {path: (files(__name__) / name).read_bytes() for path, name in PAGE_FILES.items()}

    def add_routes(self, app: FastAPI) -> None:
        for path in PAGE_FILES:
            app.get(path, include_in_schema=False)(self._serve_file)
        app.get("/page/state", include_in_schema=False)(self._serve_state)

    async def _serve_file(self, http_request: Request) -> Response:
        path = http_request.scope["route"].path
        return Response(self._files[path], headers=_HEADERS, media_type=mimetypes.guess_type(PAGE_FILES[path])[0])

    async def _serve_state(self) -> Json:
        runtime = self._runtime
        remote = runtime.remote
        total = self._metrics.total
        health = "down" if runtime.engine.speculator.is_resting else "in use"
        drafters = [{"name": name, "health": health, "problem": None} for name in runtime.local_drafters]
        for client in remote.clients if remote else ():
            drafters.append(
                {"name": client.address, "health": _HEALTH[client.breaker.state], "problem": client.problem}
            )
        return {
            "engine": runtime.description,
            "has_chat_template": bool(runtime.input_processor.tokenizer.chat_template),
            "seconds": time.monotonic(),
            "tokens": total("generation_tokens"),
            "drafts": total("spec_decode_num_drafts"),
            "accepted": total("spec_decode_num_accepted_tokens"),
            "kv_usage": kv_usage(runtime.engine.runner),
            "drafters": drafters,
            "rounds": [round_record._asdict() for round_record in remote.modes.recent.copy()] if remote else None,
        }
