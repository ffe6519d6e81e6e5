"""The static files of the page at /, which shows speculative decoding as it runs."""

import mimetypes
from importlib.resources import files

from fastapi import FastAPI, Request, Response

from paceline.server.middleware import PAGE_FILES

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def add_files(app: FastAPI) -> None:
    contents = {path: (files(__name__) / name).read_bytes() for path, name in PAGE_FILES.items()}

    async def serve_file(http_request: Request) -> Response:
        path = http_request.scope["route"].path
        return Response(contents[path], headers=_HEADERS, media_type=mimetypes.guess_type(PAGE_FILES[path])[0])

    for path in PAGE_FILES:
        app.get(path, include_in_schema=False)(serve_file)
