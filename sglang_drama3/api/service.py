"""What the routes share: admission, the stores, and the playing of one request."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, aclosing, contextmanager
from pathlib import Path

from sglang_drama3.api.metrics import Metrics, Playback
from sglang_drama3.api.requests import text
from sglang_drama3.api.requests.casting import Cast, Casting
from sglang_drama3.api.requests.media import MediaReader
from sglang_drama3.api.requests.models import Generation, SessionConfig, SpeechRequest
from sglang_drama3.api.settings import ApiSettings
from sglang_drama3.audio.decode import decode, read_clip
from sglang_drama3.audio.effects import Samples
from sglang_drama3.audio.encode import Output
from sglang_drama3.codec.config import CodecConfig
from sglang_drama3.errors import OverloadedError, RequestError
from sglang_drama3.prompt.builder import PromptBuilder
from sglang_drama3.script.outcome import OutcomeStore
from sglang_drama3.script.performer import Performer
from sglang_drama3.script.rendering import Rendering
from sglang_drama3.script.speech import Speech, new_seed
from sglang_drama3.takes import Backend, Lane, Resamples, Sampling
from sglang_drama3.voices.encoder import ClipEncoder, codec_id
from sglang_drama3.voices.store import VoiceStore

_DEFAULTS = Sampling()


class Service:
    def __init__(
        self,
        backend: Backend,
        model_folder: Path,
        model_name: str,
        settings: ApiSettings,
        healthy: Callable[[], bool],
        take_rows: int | None = None,
    ) -> None:
        self.settings, self.model_name, self._healthy = settings, model_name, healthy
        self.codec = codec = CodecConfig.load(model_folder)
        self.performer = Performer(
            backend, PromptBuilder.load(model_folder, take_rows), codec, settings.script
        )
        self.outcomes = OutcomeStore(settings.script)
        read = read_clip if isinstance(backend, Resamples) else decode
        self.encoder = ClipEncoder(
            backend,
            lambda data, field: read(data, codec.sample_rate, field),
            codec_id(model_folder),
        )
        self.voices = VoiceStore(settings.voices, self.encoder)
        self.media = MediaReader(settings)
        self.casting = Casting(
            settings, codec, self.performer, self.encoder, self.voices, self.outcomes, self.media
        )
        self.metrics = Metrics(backend)
        self.metrics.open_requests.set_function(lambda: self._open)
        self._open = self._live = 0  # places that are held, and the live ones among them
        self._draining = False
        self._idle = asyncio.Event()
        self._turnstile = asyncio.Lock()

    @property
    def accepting(self) -> bool:
        return not self._draining and self._healthy()

    async def drain(self) -> None:
        """Refuses new work, and returns once open requests and WebSocket sessions have ended."""
        self._draining = True
        while self._open:
            self._idle.clear()
            await self._idle.wait()

    def admit(self, places: int = 1, lane: Lane = "live") -> AbstractContextManager[None]:
        """Places for new work. It counts as live until its body has told its lane."""
        if not self.accepting:
            raise OverloadedError("the server is not taking requests: it is stopping or starting")
        return self.hold(places, lane)

    @contextmanager
    def hold(self, places: int, lane: Lane) -> Iterator[None]:
        """Places for work that has been admitted. Live work is never refused for bulk's sake."""
        taken, live = (self._live, places) if lane == "live" else (self._open, 0)
        if places and taken + places > self.settings.max_requests:
            raise OverloadedError("the server is full; try again shortly")
        self._open += places
        self._live += live
        try:
            yield
        finally:
            self._open -= places
            self._live -= live
            if not self._open:
                self._idle.set()

    async def wait_turn(self) -> None:
        """Lets new requests in one by one, so that a burst cannot hold up running streams."""
        async with self._turnstile:
            await asyncio.sleep(0)

    def input_text(self, request: SpeechRequest) -> str:
        if request.input is None:
            raise RequestError("input", "is required: the text to speak")
        if len(request.input) > (limit := self.settings.script.max_input_chars):
            raise RequestError("input", f"must be at most {limit} characters")
        return text.speakable(request.input, "input")

    async def play(
        self,
        speech_id: str,
        performance: Rendering,
        output: Output,
        write: Callable[[Samples], Awaitable[None]],
        since: float,
        live: bool,
        ahead_s: float = 0.0,
    ) -> None:
        """Hands each packet to `write`. However that ends, the outcome is kept and counted.

        `ahead_s` is the earlier audio that the listener has yet to play.
        """
        if performance.slots > (limit := self.settings.max_requests):
            raise RequestError("parallel_chunks", f"must be at most {limit}, this server's limit")
        playback, samples_per_second = Playback(since, ahead_s), output.source_rate * output.speed
        performance.follow(ahead_s)
        performance.play_at(output.speed)
        with self.hold(performance.slots - 1, performance.lane):  # the request has a place already
            try:
                async with aclosing(performance.audio()) as audio:
                    async for samples in audio:
                        playback.hear(len(samples) / samples_per_second)
                        await write(samples)
            finally:
                self.outcomes.put(speech_id, performance.outcome)
                self.metrics.record(performance.outcome, playback, live)


def sampling_of(request: Generation) -> Sampling:
    # Reference sampling has the cutoff in place of a nucleus.
    top_p = 1.0 if request.epsilon_cutoff else _DEFAULTS.top_p
    return Sampling(
        seed=new_seed() if request.seed is None else request.seed,
        seeded=request.seed is not None,
        temperature=_DEFAULTS.temperature if request.temperature is None else request.temperature,
        top_p=request.top_p or top_p,
        top_k=max(request.top_k or 0, 0),
        repetition_aware=request.repetition_aware is not False,
        epsilon_cutoff=request.epsilon_cutoff or 0.0,
    )


def speech_of(request: SpeechRequest, spoken: str, cast: Cast, stream: bool) -> Speech:
    seconds = request.duration_seconds
    return Speech(
        spoken,
        cast.references,
        cast.previous_takes,
        sampling_of(request),
        request.max_new_tokens,
        stream=stream,
        split_text=request.split_text is not False,
        silence_guard=request.silence_guard is not False,
        lane=request.lane(stream or isinstance(request, SessionConfig)),
        parallel_chunks=request.parallel_chunks or 1,
        split_turns=bool(request.split_turns),
        markdown=request.text_format == "markdown",
        language=request.language_code,
        duration_frames=request.duration_frames,
        duration_seconds=seconds and seconds * (request.speed or 1.0),
        instructions=request.direction and text.clean(request.direction),
        voice_description=request.voice_description and text.clean(request.voice_description),
    )
