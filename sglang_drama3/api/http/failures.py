"""One error shape for every route: OpenAI's, with SGLang-Omni's type names."""

import logging
from collections.abc import Mapping
from typing import Any

import orjson
from pydantic import BaseModel
from starlette.responses import Response

from sglang_drama3.errors import BackendError, OverloadedError, RequestError

logger = logging.getLogger(__name__)

_MESSAGE_CHARS = 600
_ECHO_CHARS = 40
_TYPES = {
    401: "AuthenticationError",
    403: "PermissionDeniedError",
    404: "NotFoundError",
    413: "RequestTooLargeError",
    500: "server_error",
    503: "server_error",
}


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: int


class ErrorReply(BaseModel):
    error: ErrorDetail


class Failure(Exception):
    """What a caller is told when a request fails."""

    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.param, self._headers = status, param, headers or {}
        self.message = message[:_MESSAGE_CHARS].encode(errors="replace").decode()

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        """Classes an error by its type, never by its wording."""
        if isinstance(error, Failure):
            return error
        if isinstance(error, RequestError):
            return cls(400, str(error), error.field)
        if isinstance(error, OverloadedError):
            return cls(503, str(error) or "the server is full; try again shortly")
        if isinstance(error, BackendError):
            logger.error("A request failed in the pipeline: %s", error)
            return cls(500, str(error).partition("\n")[0] or "the model failed")
        logger.error("A request failed", exc_info=error)
        return cls(500, "internal error; see the server's log")

    def detail(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "BadRequestError")
        return {"message": self.message, "type": kind, "param": self.param, "code": self.status}

    def response(self, plain_message: bool = False) -> Response:
        """`plain_message` repeats the message at the top level, where Fish's SDK looks for it."""
        extra = {"message": self.message} if plain_message else {}
        response = json_response({"error": self.detail()} | extra, self.status)
        response.headers.update(self._headers)
        if self.status == 503:
            response.headers["Retry-After"] = "1"
        if self.status == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        return response


def json_response(content: Any, status: int = 200) -> Response:
    body = orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)
    return Response(body, status, media_type="application/json")


def short(text: str) -> str:
    """As much of a caller's string as an error may repeat."""
    start = text[:_ECHO_CHARS].encode(errors="replace").decode()
    return start if len(text) <= _ECHO_CHARS else f"{start}..."
