"""`GET /`: a page for trying voices. Its files are fixed, and it calls only the public API."""

import base64
import hashlib
import re
from pathlib import Path

from fastapi import FastAPI
from starlette.responses import Response

from sglang_drama3.api.http.failures import Failure
from sglang_drama3.api.service import Service

_FOLDER = Path(__file__).parents[1] / "page"
_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self' {inline}; style-src 'self'; img-src 'self';"
    " connect-src 'self'; media-src blob:; base-uri 'none'; form-action 'none';"
    " frame-ancestors 'none'"
)


def add_routes(app: FastAPI, service: Service) -> None:
    if not service.settings.page:
        return
    html = (_FOLDER / "index.html").read_text(encoding="utf-8")
    files = {
        path.name: (path.read_bytes(), _MEDIA_TYPES[path.suffix])
        for path in _FOLDER.iterdir()
        if path.suffix in _MEDIA_TYPES
    }
    inline = " ".join(map(_script_hash, re.findall(r"<script>(.*?)</script>", html, re.DOTALL)))
    headers = {
        "cache-control": "no-cache",
        "content-security-policy": _POLICY.format(inline=inline),
        "x-content-type-options": "nosniff",
    }

    @app.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
    async def page() -> Response:
        return Response(html, headers=headers, media_type="text/html")

    @app.api_route("/page/{name}", methods=["GET", "HEAD"], include_in_schema=False)
    async def page_file(name: str) -> Response:
        if name not in files:
            raise Failure(404, "the page has no such file")
        content, media_type = files[name]
        return Response(content, headers=headers, media_type=media_type)


def _script_hash(script: str) -> str:
    digest = hashlib.sha256(script.encode()).digest()
    return f"'sha256-{base64.b64encode(digest).decode()}'"
