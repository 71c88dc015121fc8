"""One sentence of a session, on its way to the listener."""

import time
from collections.abc import Awaitable, Callable
from contextlib import closing

from sglang_drama3.api.routes.sessions.history import History
from sglang_drama3.api.routes.sessions.listener import Listener
from sglang_drama3.api.service import Service
from sglang_drama3.audio.effects import Samples
from sglang_drama3.audio.encode import FileEncoder, Output, StreamEncoder
from sglang_drama3.script.outcome import Outcome
from sglang_drama3.script.performer import Performance
from sglang_drama3.script.speech import Speech

Send = Callable[[bytes | memoryview], Awaitable[None]]


class Sentence:
    """Is spoken once, by `stream` or `send_file`. Either may be cancelled at any moment."""

    def __init__(
        self,
        service: Service,
        speech_id: str,
        speech: Speech,
        output: Output,
        history: History,
        listener: Listener,
    ) -> None:
        self._service, self._speech, self._output = service, speech, output
        self._history, self._scene = history, history.draft()
        self._listener = listener
        self._since = time.perf_counter()
        self._sent_samples = 0  # of the model's
        self.id, self.text = speech_id, speech.text
        self.seconds = 0.0  # of audio that has been sent

    async def stream(self, encoder: StreamEncoder, send: Send) -> Outcome:
        """What the encoder holds back at the end is the caller's to send."""

        async def write(samples: Samples) -> None:
            await send(await encoder.write(samples))
            self._count(len(samples))

        return await self._speak(lambda performance: self._play(performance, write))

    async def send_file(self, send: Send) -> Outcome:
        async def deliver(performance: Performance) -> None:
            with closing(FileEncoder(self._output)) as file:
                await self._play(performance, file.write)
                await file.finish()
                await send(b"".join([block async for block in file.blocks()]))
            frames = performance.outcome.completion_tokens
            self._count(frames * self._service.codec.samples_per_frame)

        return await self._speak(deliver)

    async def _speak(self, deliver: Callable[[Performance], Awaitable[None]]) -> Outcome:
        performance = await self._service.performer.prepare(self._speech, self._scene)
        outcome = performance.outcome
        try:
            await deliver(performance)
        except BaseException:
            frames = self._sent_samples // self._service.codec.samples_per_frame
            self._history.break_off(self.text, outcome.codes[:, :frames])
            raise
        self._history.keep(self._scene, outcome.takes)
        return outcome

    async def _play(
        self, performance: Performance, write: Callable[[Samples], Awaitable[None]]
    ) -> None:
        live, ahead_s = self._speech.stream, self._listener.ahead_s
        await self._service.play(
            self.id, performance, self._output, write, self._since, live, ahead_s
        )

    def _count(self, samples: int) -> None:
        seconds = samples / (self._output.source_rate * self._output.speed)
        self._sent_samples += samples
        self.seconds += seconds
        self._listener.receive(seconds)
