"""What every request passes first: ids, cross-origin rules, the API key and body limits."""

import hmac
import re
import secrets
from contextlib import closing
from urllib.parse import parse_qs

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sglang_drama3.api.http.body import BodyLimits, LimitedBody
from sglang_drama3.api.http.connection import Connection
from sglang_drama3.api.http.failures import Failure
from sglang_drama3.api.http.messages import LimitedMessages
from sglang_drama3.api.metrics import Metrics
from sglang_drama3.api.settings import ApiSettings

_OPEN_PATHS = ("/v1/", "/health", "/metrics", "/docs", "/openapi.json")
_LOCAL_ORIGIN = re.compile(r"https?://(?:localhost|127\.0\.0\.1|\[::1\])(?::[0-9]+)?")
_CALLER_ID = re.compile(rb"[\x21-\x7e]{1,200}")
_EXPOSED_HEADERS = (
    "Content-Disposition",
    "Retry-After",
    "X-Assumed-Encoding",
    "X-Bit-Depth",
    "X-Cached-Tokens",
    "X-Channels",
    "X-Completion-Tokens",
    "X-Engine-Time",
    "X-Finish-Reason",
    "X-Guard-Events",
    "X-Ignored-Fields",
    "X-Prompt-Tokens",
    "X-Request-Id",
    "X-SGLang-Omni-Input-Tokens",
    "X-SGLang-Omni-Output-Tokens",
    "X-SGLang-Omni-Speech-Id",
    "X-SGLang-Omni-Total-Tokens",
    "X-Sample-Rate",
    "X-Seed",
)


def new_speech_id() -> str:
    """Unguessable, since it is all that guards a take's codes."""
    return f"speech-{secrets.token_hex(16)}"


class Gate:
    """ASGI middleware. The scope gains `speech_id`, `connection`, and `body` or `messages`."""

    def __init__(self, app: ASGIApp, settings: ApiSettings, metrics: Metrics) -> None:
        self._app, self._settings, self._metrics = app, settings, metrics
        self._key = settings.api_key.encode() if settings.api_key else None
        self._prefix = settings.root_path.rstrip("/")
        self._bodies = BodyLimits(settings)
        self._cross_origin = CORSMiddleware(
            self._admit,
            allow_origins=settings.allowed_origins,
            allow_methods=["GET", "HEAD", "POST", "DELETE"],
            allow_headers=["*"],
            allow_credentials="*" not in settings.allowed_origins,
            expose_headers=_EXPOSED_HEADERS,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        scope = self._routed(scope)
        scope["connection"] = connection = Connection(receive, self._settings.reader_timeout_s)
        if any(name == b"origin" for name, _ in scope["headers"]):
            await self._cross_origin(scope, receive, send)
        else:
            await self._admit(scope, receive, send)
        if connection.timed_out:
            self._metrics.reader_timeouts.inc()

    def _routed(self, scope: Scope) -> Scope:
        """HEAD is answered as GET: the server keeps its own scope, and so drops the body."""
        scope = dict(scope)
        if scope.get("method") == "HEAD":
            scope["method"] = "GET"
        if prefix := self._prefix:
            # Some proxies strip the prefix, and some do not. A prefix such as /v1 must be stripped.
            kept = f"{scope['path']}/".startswith(f"{prefix}/") and _is_admin(f"{prefix}/")
            scope["root_path"] = prefix
            scope["path"] = prefix + (scope["path"].removeprefix(prefix if kept else "") or "/")
        return scope

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        scope["speech_id"] = speech_id = new_speech_id()
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        for_fish = path.startswith("/v1/tts")
        if scope["type"] == "websocket":
            if refusal := self._refusal(scope, path, headers):
                self._metrics.errors.labels(refusal.status).inc()
                await refusal.response(for_fish)(scope, receive, send)
            else:
                transport = scope["connection"].transport
                with closing(LimitedMessages(receive, self._bodies, transport)) as messages:
                    scope["messages"] = messages
                    await self._app(scope, messages, send)
            return

        request_id = headers.get(b"x-request-id", b"")
        ids = [
            (b"x-sglang-omni-speech-id", speech_id.encode()),
            (
                b"x-request-id",
                request_id if _CALLER_ID.fullmatch(request_id) else speech_id.encode(),
            ),
        ]
        started = False

        async def send_with_ids(message: Message) -> None:
            nonlocal started
            if not started:
                started = True
                message["headers"] = [*message.get("headers", ()), *ids]
            await send(message)

        scope["body"] = body = LimitedBody(receive, self._bodies)
        try:
            if failure := self._refusal(scope, path, headers):
                raise failure
            self._bodies.check_stated(headers.get(b"content-length", b""))
            await self._app(scope, body, send_with_ids)
        except ClientDisconnect:
            pass
        except Exception as error:
            failure = Failure.of(error)
            if not started:  # otherwise the server breaks the unfinished body
                self._metrics.errors.labels(failure.status).inc()
                await failure.response(for_fish)(scope, receive, send_with_ids)
        finally:
            body.release()

    def _refusal(self, scope: Scope, path: str, headers: dict[bytes, bytes]) -> Failure | None:
        if self._key and not self._is_public(scope, path) and not self._has_key(scope, headers):
            return Failure(401, "send the API key as `Authorization: Bearer KEY`")
        if _is_admin(path) and not self._settings.admin_routes:
            return Failure(404, "there is no such route")
        if (origin := headers.get(b"origin")) and not _is_own_origin(origin, headers):
            return self._origin_refusal(origin.decode("latin-1"), _changes_server(scope, path))
        return None

    def _origin_refusal(self, origin: str, changes_server: bool) -> Failure | None:
        """CORS hides replies from other origins, but stops neither WebSockets nor form posts."""
        if not self._cross_origin.is_allowed_origin(origin):
            return Failure(403, "this origin is not in the server's api.allowed_origins")
        named = origin in self._settings.allowed_origins or _LOCAL_ORIGIN.fullmatch(origin)
        if changes_server and not (named or self._key):
            return Failure(
                403,
                "a web page may change this server only if api.allowed_origins names its origin, "
                "or api.api_key is set",
            )
        return None

    def _is_public(self, scope: Scope, path: str) -> bool:
        if _is_page(path):  # fixed files, which ask for the key themselves
            return scope.get("method") == "GET"
        return path == "/health" or (
            self._settings.public_voice_names
            and (scope.get("method"), path) == ("GET", "/v1/audio/voices")
            and scope["query_string"] == b"names_only=true"
        )

    def _has_key(self, scope: Scope, headers: dict[bytes, bytes]) -> bool:
        scheme, _, offered = headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() != b"bearer":
            offered = b""
        if not offered and scope["type"] == "websocket":  # browsers cannot set its headers
            query = parse_qs(scope["query_string"].decode("latin-1"))
            offered = query.get("api_key", [""])[0].encode()
        return hmac.compare_digest(offered.strip(), self._key or b"")


def _changes_server(scope: Scope, path: str) -> bool:
    if path.startswith("/v1/audio/voices"):
        return scope.get("method") != "GET"
    return _is_admin(path)


def _is_page(path: str) -> bool:
    return path == "/" or path.startswith("/page/")


def _is_admin(path: str) -> bool:
    return not path.startswith(_OPEN_PATHS) and not _is_page(path)


def _is_own_origin(origin: bytes, headers: dict[bytes, bytes]) -> bool:
    """A proxy may rewrite Host, but no page can forge the browser's own verdict."""
    same_host = origin.partition(b"://")[2] == headers.get(b"host")
    return same_host or headers.get(b"sec-fetch-site") == b"same-origin"
