"""The requests that `speak` makes, and what each kind of failure means for the run."""

import json
import re
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any

import aiohttp

from sglang_drama3.speak.work import SpeakError, role_key

# A busy server may queue a request for a while, and a CPU takes its time over each chunk.
_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=10, sock_read=600)
# A whole reply is silent until it is done, however much work is ahead of it.
_UNHURRIED = aiohttp.ClientTimeout(total=None, sock_connect=10)
_KEEP_ALIVE_S = 3  # uvicorn closes an idle connection after 5
_LINE_FIELDS = ("input", "instructions", "duration_seconds")


class UnavailableError(SpeakError):
    """The server is full, stopping or gone. The request is not to blame."""


class TakeError(SpeakError):
    """This request failed. Others may succeed, and so may this one, unless it was `refused`."""

    def __init__(self, message: str, refused: bool = False) -> None:
        super().__init__(message)
        self.refused = refused


@dataclass(frozen=True, slots=True)
class Server:
    """What a server adds to the shape of a take."""

    model: str
    voices: dict[str, list[str]]  # the name and fingerprint of each, by its `role_key`

    @property
    def default_voice(self) -> str:
        """The fingerprint of `api.default_voice`, if that is set."""
        return self.voices.get("default", ["", ""])[1]


class Client:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session, self._url = session, url

    async def voices(self) -> list[str]:
        return list(await self._fingerprints())

    async def server(self) -> Server:
        stored = await self._fingerprints()
        voices = {role_key(name): [name, fingerprint] for name, fingerprint in stored.items()}
        # The folder that holds a checkpoint does not change its sound.
        names = {card["id"].rstrip("/").rpartition("/")[2] for card in await self._models()}
        return Server(" ".join(sorted(names)), voices)

    async def workers(self) -> int:
        """How many servers stand behind the address. Only a router says."""
        with _failures(self._url):
            async with self._session.get(f"{self._url}/health") as reply:
                return (await reply.json()).get("healthy_workers", 1) if reply.ok else 1

    @asynccontextmanager
    async def speech(
        self, body: dict[str, Any], roles: list[str], stream: bool = True
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """PCM. `roles` are the references' names, for error messages."""
        body = body | {"stream": stream, "response_format": "pcm"}
        url, timeout = f"{self._url}/v1/audio/speech", _TIMEOUT if stream else _UNHURRIED
        with _failures(self._url):
            async with self._session.post(url, json=body, timeout=timeout) as reply:
                await _check(reply, roles)
                yield reply

    async def outcome(self, speech: aiohttp.ClientResponse) -> dict[str, Any]:
        # Behind a router, only the worker that spoke has the outcome.
        worker = speech.headers.get("X-SGLang-Omni-Worker")
        headers = {"X-SGLang-Omni-Route-Worker": worker} if worker else {}
        speech_id = speech.headers["X-SGLang-Omni-Speech-Id"]
        return await self._get(f"/v1/audio/speech/{speech_id}", headers)

    async def encode(self, clip: dict[str, Any], role: str) -> list[list[int]]:
        """The codes of a reference's audio.

        A router does not forward `/v1/audio/encode`, so this asks for one frame in the voice.
        """
        body = {"input": "Hello.", "references": [clip], "max_new_tokens": 1}
        async with self.speech(body | {"silence_guard": False}, [role], stream=False) as reply:
            await reply.read()
        outcome = await self.outcome(reply)
        if not outcome.get("reference_codes"):
            raise SpeakError("the server is older than this command; upgrade it to cast clips")
        return outcome["reference_codes"][0]

    async def _fingerprints(self) -> dict[str, str]:
        listing = await self._get("/v1/audio/voices")
        names = (voice if isinstance(voice, str) else voice["name"] for voice in listing["voices"])
        return {name: listing.get("fingerprints", {}).get(name, "") for name in names}

    async def _models(self) -> list[dict[str, str]]:
        return (await self._get("/v1/models"))["data"]

    async def _get(self, path: str, headers: dict[str, str] | None = None) -> dict[str, Any]:
        with _failures(self._url):
            async with self._session.get(self._url + path, headers=headers) as reply:
                await _check(reply)
                return await reply.json()


@asynccontextmanager
async def connect(url: str, api_key: str | None) -> AsyncIterator[Client]:
    url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S)
    async with aiohttp.ClientSession(
        connector=connector, headers=headers, timeout=_TIMEOUT
    ) as session:
        yield Client(session, url)


@contextmanager
def _failures(url: str) -> Iterator[None]:
    try:
        yield
    except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
        raise UnavailableError(
            f"no server answers at {url}; start one with `sglang-drama3 serve`, or set --url"
        ) from error
    except (aiohttp.ContentTypeError, aiohttp.InvalidURL) as error:
        raise SpeakError(f"{url} is not a Drama 3 server; set --url") from error
    except (aiohttp.ClientError, TimeoutError) as error:
        raise TakeError(f"the server at {url} broke off its reply; see its log") from error


async def _check(reply: aiohttp.ClientResponse, roles: list[str] | None = None) -> None:
    if reply.status == 200:
        return
    if reply.status == 404 and reply.url.name in ("speech", "voices"):
        raise SpeakError(f"there is no {reply.url}, so this is not a Drama 3 server; set --url")
    if reply.status == 401:
        raise SpeakError("the server refused the request: set --api-key to its key")
    text = await reply.text(errors="replace")
    try:
        error = json.loads(text)["error"]
        message, field = str(error["message"]), str(error.get("param"))
    except (ValueError, KeyError, TypeError):
        message, field = text[:200], ""
    if roles and (blamed := re.search(r"references[\[.](\d+)|^voice_description", message)):
        message += f" (the voice of {roles[int(blamed[1] or 0)].upper()})"
    message = f"the server answered {reply.status}: {message}"
    if reply.status in (429, 502, 503):  # a proxy says 502 while its server restarts
        raise UnavailableError(message)
    if reply.status >= 500 or reply.status in (404, 408):  # a restart loses the outcomes
        raise TakeError(message)
    if field in _LINE_FIELDS:
        raise TakeError(message, refused=True)
    raise SpeakError(message)
