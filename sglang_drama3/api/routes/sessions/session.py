"""A session, apart from the messages that its protocol is made of."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

from fastapi import WebSocket, WebSocketDisconnect
from starlette.requests import ClientDisconnect

from sglang_drama3.api.http.failures import Failure
from sglang_drama3.api.requests import conventions
from sglang_drama3.api.requests.models import SessionConfig
from sglang_drama3.api.routes.sessions.agenda import Agenda
from sglang_drama3.api.routes.sessions.buffer import Cutting, TextBuffer
from sglang_drama3.api.routes.sessions.history import History
from sglang_drama3.api.routes.sessions.listener import Listener
from sglang_drama3.api.routes.sessions.peer import Peer
from sglang_drama3.api.routes.sessions.sentence import Sentence
from sglang_drama3.api.service import Service, speech_of
from sglang_drama3.audio.encode import Output
from sglang_drama3.script.speech import Speech

HANG_UPS = (ClientDisconnect, WebSocketDisconnect)

_IDLE_CHECK_SECONDS = 1.0  # also how long a quiet session may stay once the server is stopping
_PAUSE_SECONDS = 0.15  # without text, after which a sentence need not wait for the next word
_FEED_CHARS = 2000  # split between two turns of the event loop
_CONFIG_CHARS = 2000  # what a config that waits counts for
_CLOSE_CODES = {500: 1011, 503: 1013}


@dataclass(frozen=True, slots=True)
class Setup:
    """A config that has passed every check. It holds none of the caller's audio."""

    speech: Speech
    output: Output
    cutting: Cutting
    history: History
    ignored: list[str]


class Session(ABC):
    """One task listens while another works, so that every message is heard at once."""

    def __init__(self, service: Service, websocket: WebSocket, idle_limit_s: float) -> None:
        self.service, self.peer, self.agenda = service, Peer(websocket), Agenda()
        self.listener = Listener()
        self.setup: Setup | None = None  # of the step that runs
        self.sentences = 0  # that have been started
        self.finished = False  # a step sets this to close the session
        self._websocket, self._idle_limit_s = websocket, idle_limit_s
        self._active_at = time.monotonic()
        self._cutting = Cutting()  # of the latest config
        self._buffer = self._new_buffer()
        self._fragments = 0  # that have come
        self._pause: asyncio.TimerHandle | None = None
        self._held: set[ExitStack] = set()  # the room of configs that wait

    @abstractmethod
    async def take(self, message: str | bytes) -> None:
        """Acts on a message. Whatever takes time goes on the agenda."""

    @abstractmethod
    async def say(self, sentence: Sentence, setup: Setup) -> None: ...

    @abstractmethod
    async def configured(self, setup: Setup) -> None: ...

    @abstractmethod
    async def report(self, failure: Failure) -> None: ...

    async def refuse_config(self, error: Exception) -> None:
        """If this returns, the session goes on with the config before."""
        raise error

    async def first_message(self) -> str | bytes:
        return await self.peer.receive()

    async def serve(self) -> None:
        await self._websocket.accept()
        with suppress(*HANG_UPS):
            try:
                with self.service.admit():
                    await self._run()
                code = 1000
            except HANG_UPS:
                raise
            except Exception as error:
                await self.report(failure := Failure.of(error))
                # A normal close for a caller's mistake, or the router blames the worker.
                code = _CLOSE_CODES.get(failure.status, 1000)
            await self.peer.close(code)

    def configure(self, config: SessionConfig) -> None:
        """Ends the turn. The config holds for all text after it."""
        output = conventions.output(config, self.service.codec.sample_rate, "pcm")
        self.flush_text()
        self._cutting = Cutting.of(config)
        self._buffer = self._new_buffer()
        self._held.add(held := ExitStack())
        held.enter_context(self.peer.keep_message())
        step = partial(self._set_up, config, output, self._cutting, held)
        self.agenda.add(step, _CONFIG_CHARS, lasting=True)

    async def add_text(self, fragment: str) -> None:
        self._check_backlog(len(fragment))
        self._forget_pause()
        self._fragments += 1
        if self._buffer.cutting != self._cutting and not self._buffer.in_turn:
            self._buffer = self._new_buffer()
        for start in range(0, len(fragment), _FEED_CHARS):
            if start:
                await asyncio.sleep(0)
            self._queue(self._buffer.feed(fragment[start : start + _FEED_CHARS]))
        step = partial(self._release, self._fragments)
        self._pause = asyncio.get_running_loop().call_later(_PAUSE_SECONDS, self.agenda.add, step)

    def flush_text(self) -> None:
        self._check_backlog(0)
        self._queue(self._buffer.flush())

    @asynccontextmanager
    async def cancelled(self) -> AsyncIterator[None]:
        """Drops all text and stops the take. Nothing else is sent until the block ends."""
        self._buffer = self._new_buffer()
        async with self.agenda.interrupted():
            self.listener.end_turn()
            yield

    async def _run(self) -> None:
        tasks = [asyncio.create_task(self._listen()), asyncio.create_task(self._work())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            results = await asyncio.gather(*tasks, return_exceptions=True)
            self._forget_pause()
            for held in self._held:
                held.close()
        for result in results:
            if isinstance(result, Exception):
                raise result

    async def _listen(self) -> None:
        receive = self.first_message
        while True:
            message = await receive()
            self._active_at, receive = time.monotonic(), self.peer.receive
            await self.take(message)
            del message  # it may be large, and stops counting once the next is asked for
            await asyncio.sleep(0)  # queued messages arrive without ever yielding

    async def _work(self) -> None:
        while not self.finished:
            if await self.agenda.run_next(min(self._idle_limit_s, _IDLE_CHECK_SECONDS)):
                self._active_at = time.monotonic()
                continue
            idle_s = time.monotonic() - self._active_at
            if idle_s >= _IDLE_CHECK_SECONDS and not self.service.accepting:
                raise Failure(503, "the server is stopping; open a new session")
            if idle_s >= self._idle_limit_s:
                raise Failure(408, f"the session was idle for {self._idle_limit_s:g} s")

    async def _set_up(
        self, config: SessionConfig, output: Output, cutting: Cutting, held: ExitStack
    ) -> None:
        service, earlier = self.service, self.setup
        self.listener.end_turn()
        try:
            with held:
                self._held.remove(held)
                cast = await service.casting.resolve(config)
            speech = speech_of(config, "", cast, stream=bool(config.stream_audio))
            speech = replace(speech, markdown=False)  # the buffer drops the marks
            # Checks the cast now, rather than at every sentence.
            trial = await service.performer.prepare(replace(speech, text="A."))
        except Exception as error:
            if earlier is None:
                raise
            if self._cutting is cutting:
                self._cutting = earlier.cutting
            await self.refuse_config(error)
            return
        history = earlier.history if earlier and earlier.history.suits(speech) else History(speech)
        ignored = [*config.ignored(), *cast.ignored, *trial.ignored]
        self.setup = Setup(speech, output, cutting, history, ignored)
        await self.configured(self.setup)

    async def _say(self, text: str) -> None:
        setup = self.setup
        assert setup is not None
        if setup.speech.split_text:
            text = setup.history.attribute(text)
        speech_id, speech = f"{self.peer.id}-{self.sentences}", replace(setup.speech, text=text)
        self.sentences += 1
        sentence = Sentence(
            self.service, speech_id, speech, setup.output, setup.history, self.listener
        )
        await self.say(sentence, setup)

    async def _release(self, fragments: int) -> None:
        """A pause counts once all else is spoken. Until then, waiting for more costs nothing."""
        if fragments == self._fragments:
            self._queue(self._buffer.pause())

    def _queue(self, sentences: list[str]) -> None:
        for sentence in sentences:
            self.agenda.add(partial(self._say, sentence), len(sentence))

    def _forget_pause(self) -> None:
        if self._pause is not None:
            self._pause.cancel()

    def _check_backlog(self, added: int) -> None:
        """Going on without this text would leave a hole in the speech, so the session ends."""
        limit = 3 * self.service.settings.script.max_input_chars
        if self.agenda.chars + self._buffer.chars + added > limit:
            raise Failure(413, f"text: more than {limit} characters wait to be spoken", "text")

    def _new_buffer(self) -> TextBuffer:
        return TextBuffer(self._cutting, self.service.settings.script.chunk_bytes)
