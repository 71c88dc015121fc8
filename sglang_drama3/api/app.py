"""The web application: the gate, then the routes."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import cache, partial
from pathlib import Path

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.responses import PlainTextResponse, Response

from sglang_drama3.api.http.failures import Failure, json_response
from sglang_drama3.api.http.gate import Gate
from sglang_drama3.api.key import keep_out_of_logs
from sglang_drama3.api.requests import conventions
from sglang_drama3.api.routes import batch, edits, fish, page, schema, speech, voices, websocket
from sglang_drama3.api.service import Service
from sglang_drama3.api.settings import ApiSettings
from sglang_drama3.takes import Backend


def create_app(
    backend: Backend,
    model_folder: Path,
    model_name: str,
    settings: ApiSettings,
    healthy: Callable[[], bool],
    take_rows: int | None = None,
) -> FastAPI:
    """While `healthy()` is false, `/health` fails and new requests get 503; open ones go on.

    `take_rows` is the engine's limit on a prompt plus the frames sampled from it.
    """
    keep_out_of_logs()
    service = Service(backend, model_folder, model_name, settings, healthy, take_rows)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        await service.casting.check_settings()
        yield

    app = FastAPI(title="sglang-drama3", version="1", lifespan=lifespan, redoc_url=None)
    app.state.service = service
    app.openapi = cache(partial(schema.describe, app))  # type: ignore[method-assign]
    app.add_middleware(Gate, settings=settings, metrics=service.metrics)
    app.add_exception_handler(HTTPException, _pass_to_gate)
    app.add_exception_handler(RequestValidationError, _pass_to_gate)
    for module in (speech, batch, edits, websocket, fish, voices, page):
        module.add_routes(app, service)
    _add_server_routes(app, service)
    return app


async def _pass_to_gate(_: Request, error: Exception) -> Response:
    """The framework's own refusals take the shape of all the others."""
    if isinstance(error, HTTPException):
        raise Failure(error.status_code, str(error.detail), headers=error.headers)
    assert isinstance(error, RequestValidationError)
    problem = error.errors()[0]
    field = str(problem["loc"][-1])
    raise Failure(400, f"{field}: {problem['msg']}", field)


def _add_server_routes(app: FastAPI, service: Service) -> None:
    @app.get("/health", **schema.PLAIN)
    async def health() -> Response:
        running = service.accepting
        status = "healthy" if running else "unavailable"
        return json_response({"status": status, "running": running}, 200 if running else 503)

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        return Response(await service.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models", **schema.PLAIN)
    async def models() -> Response:
        name = service.model_name
        card = {"id": name, "object": "model", "created": 0, "owned_by": "sglang-drama3"}
        return json_response({"object": "list", "data": [card | {"root": name}]})

    @app.get("/v1/audio/models", **schema.PLAIN)
    async def audio_models() -> Response:
        """Open WebUI's model picker. OpenAI's names come first, since it expects mp3."""
        names = dict.fromkeys((*conventions.OPENAI_MODELS, service.model_name))
        return json_response({"models": [{"id": name, "name": name} for name in names]})
