"""Turns a request's voice, references and previous takes into clips of text and codes."""

import asyncio
import math
import zlib
from contextlib import aclosing
from dataclasses import dataclass, field

from sglang_drama3.api.http.failures import short
from sglang_drama3.api.requests import conventions, text
from sglang_drama3.api.requests.media import MediaReader
from sglang_drama3.api.requests.models import PreviousTake, Reference, Sample, SpeechRequest
from sglang_drama3.api.settings import ApiSettings
from sglang_drama3.audio.decode import MAX_SECONDS
from sglang_drama3.codec.config import CodecConfig
from sglang_drama3.errors import BackendError, RequestError
from sglang_drama3.prompt.builder import MAX_PROMPT_ROWS
from sglang_drama3.prompt.language import load_tables
from sglang_drama3.prompt.text import SPEAKER_TAG, is_blank, leading_speaker
from sglang_drama3.script.cast import cast, check_line
from sglang_drama3.script.outcome import TAKE_FORMS, OutcomeStore
from sglang_drama3.script.performer import Performer
from sglang_drama3.script.speech import Clip, Speech
from sglang_drama3.takes import Codes, Sampling
from sglang_drama3.voices.encoder import ClipEncoder, LoadedClip
from sglang_drama3.voices.folder import name_key
from sglang_drama3.voices.store import VoiceStore

DEFAULT_VOICE = "default"
_AUDITION = "Hello there. This is how I sound when I read a few plain words aloud."
_AUDITION_FRAMES = 192


@dataclass(slots=True)
class _Parts:
    """A request's clips, while some are still audio."""

    references: list[tuple[str, Codes | LoadedClip]] = field(default_factory=list)
    takes: list[tuple[str, Codes | LoadedClip]] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    frames: int = 0


@dataclass(frozen=True, slots=True)
class Cast:
    references: tuple[Clip, ...]
    previous_takes: tuple[Clip, ...]
    ignored: list[str]  # fields that lost to another source of the same clip
    encoded: tuple[Codes, ...] = ()  # of the references that came as audio


class Casting:
    def __init__(
        self,
        settings: ApiSettings,
        codec: CodecConfig,
        performer: Performer,
        encoder: ClipEncoder,
        voices: VoiceStore,
        outcomes: OutcomeStore,
        media: MediaReader,
    ) -> None:
        self._settings, self._codec, self._performer = settings, codec, performer
        self._encoder, self._voices, self._outcomes, self._media = encoder, voices, outcomes, media
        self._aliases = {name_key(name): voice for name, voice in settings.voice_map.items()}
        self._auditions: dict[str, asyncio.Task[Clip]] = {}
        self._knows_languages = False

    async def check_settings(self) -> None:
        named = {f"voice_map.{alias}": name for alias, name in self._aliases.items()}
        if self._settings.default_voice:
            named["default_voice"] = self._settings.default_voice
        for key, name in named.items():
            if await self._voices.get(name, f"api.{key}") is None:
                raise ValueError(f"api.{key} names the voice {name!r}, which is not stored")

    async def resolve(self, request: SpeechRequest) -> Cast:
        """Nothing is encoded until every clip has passed its checks and all of them fit."""
        if request.language and not self._knows_languages:
            await asyncio.to_thread(load_tables)
            self._knows_languages = True
        parts = _Parts()
        name = (request.voice_name or "").strip() or DEFAULT_VOICE
        if request.voice_description:
            _check_designed(request, name)
        for index, reference in enumerate(request.references or ()):
            await self._add_reference(parts, reference, f"references[{index}]")
        await self._add_flat_reference(parts, request)
        if not parts.references and not request.voice_description:
            # An OpenAI client sends a passage sentence by sentence, and expects one voice. With
            # previous takes the voice comes from them.
            steady = conventions.is_openai(request) and not request.previous_takes
            if clip := await self._voice(name, "voice", steady):
                transcript = clip.text
                if not SPEAKER_TAG.search(request.input or ""):
                    transcript = _as_speaker_zero(transcript)
                self._add(parts, parts.references, transcript, clip.codes, "voice")
        elif name_key(name) != DEFAULT_VOICE:
            parts.ignored.append("voice")
        for index, take in enumerate(request.previous_takes or ()):
            await self._add_take(parts, take, f"previous_takes[{index}]")
        references = await self._encode(parts.references)
        encoded = tuple(
            clip.codes
            for clip, (_, sound) in zip(references, parts.references, strict=True)
            if isinstance(sound, LoadedClip)
        )
        return Cast(references, await self._encode(parts.takes), parts.ignored, encoded)

    async def _add_reference(self, parts: _Parts, reference: Reference, field: str) -> None:
        transcript, stored = _transcript(reference.text, f"{field}.text"), False
        sound = await self._sound(parts, reference, f"{field}.audio", f"{field}.vq_codes")
        if sound is None:
            if reference.voice is None:
                raise RequestError(field, "needs audio, vq_codes or the name of a stored voice")
            clip = await self._voice(reference.voice.strip(), f"{field}.voice", steady=True)
            assert clip is not None
            transcript, sound, stored = transcript or clip.text, clip.codes, not transcript
        elif reference.voice is not None:
            parts.ignored.append(f"{field}.voice")
        transcript = cast(transcript, reference.speaker, field, stored)
        self._add(parts, parts.references, transcript, sound, field)

    async def _add_flat_reference(self, parts: _Parts, request: SpeechRequest) -> None:
        transcript = _transcript(request.ref_text, "ref_text")
        if request.ref_audio is None and request.ref_audio_codes is None:
            if transcript.strip():
                raise RequestError("ref_text", "needs ref_audio or ref_audio_codes beside it")
            return
        transcript = cast(transcript, None, "ref_text")
        sample = Sample.model_construct(audio=request.ref_audio, vq_codes=request.ref_audio_codes)
        sound = await self._sound(parts, sample, "ref_audio", "ref_audio_codes")
        assert sound is not None
        field = "ref_audio" if request.ref_audio_codes is None else "ref_audio_codes"
        self._add(parts, parts.references, transcript, sound, field)

    async def _add_take(self, parts: _Parts, take: PreviousTake, field: str) -> None:
        if take.id is not None:
            if take.model_fields_set != {"id"}:
                raise RequestError(field, f"mixes two forms; {TAKE_FORMS}")
            for clip in self._outcomes.takes(take.id, f"{field}.id"):
                self._add(parts, parts.takes, clip.text, clip.codes, field)
            return
        if take.text is None or (take.audio is None and take.vq_codes is None):
            raise RequestError(field, f"is incomplete; {TAKE_FORMS}")
        spoken = text.speakable(take.text, f"{field}.text")
        check_line(spoken, f"{field}.text")
        sound = await self._sound(parts, take, f"{field}.audio", f"{field}.vq_codes")
        assert sound is not None
        self._add(parts, parts.takes, spoken, sound, field)

    async def _sound(
        self, parts: _Parts, sample: Sample, audio_field: str, codes_field: str
    ) -> Codes | LoadedClip | None:
        if sample.vq_codes is not None:
            if sample.audio is not None:
                parts.ignored.append(audio_field)
            return self._performer.check_codes(sample.vq_codes, codes_field)
        if sample.audio is None:
            return None
        data = await self._media.read(sample.audio, audio_field)
        return await self._encoder.load(data, audio_field)

    def _add(
        self,
        parts: _Parts,
        clips: list[tuple[str, Codes | LoadedClip]],
        spoken: str,
        sound: Codes | LoadedClip,
        field: str,
    ) -> None:
        if isinstance(sound, LoadedClip):
            parts.frames += -(-sound.length // self._codec.samples_per_frame)
        else:
            parts.frames += sound.shape[1]
        if parts.frames > MAX_PROMPT_ROWS:
            seconds = MAX_PROMPT_ROWS / self._codec.frame_rate
            raise RequestError(
                field, f"brings references and previous takes to over {seconds:.0f} s in all"
            )
        clips.append((spoken, sound))

    async def _encode(self, clips: list[tuple[str, Codes | LoadedClip]]) -> tuple[Clip, ...]:
        encoded = []
        for spoken, sound in clips:
            codes = await self._encoder.encode(sound) if isinstance(sound, LoadedClip) else sound
            encoded.append(Clip(spoken, codes))
        return tuple(encoded)

    async def _voice(self, name: str, field: str, steady: bool) -> Clip | None:
        """The named voice. Only the default one may be no clip at all, unless `steady`."""
        key = name_key(name)
        if key != DEFAULT_VOICE and (clip := await self._voices.get(name, field)):
            return clip
        stand_in = key == DEFAULT_VOICE or key in conventions.STAND_IN_VOICES
        target = self._aliases.get(key) or (self._settings.default_voice if stand_in else None)
        if target is not None and (clip := await self._voices.get(target, field)):
            return clip
        if target is not None or not stand_in:
            raise RequestError(
                field, f"there is no voice {short(target or name)!r}; see GET /v1/audio/voices"
            )
        return await self._invented(key) if steady or key != DEFAULT_VOICE else None

    async def _invented(self, name: str) -> Clip:
        """A voice that the model makes up once, from a seed. A seed alone holds no voice steady
        from one text to the next, but a reference does."""
        task = self._auditions.get(name)
        if task is None or (task.done() and (task.cancelled() or task.exception())):
            task = self._auditions[name] = asyncio.create_task(self._audition(name))
        return await asyncio.shield(task)

    async def _audition(self, name: str) -> Clip:
        sampling = Sampling(seed=zlib.crc32(name.encode()))
        frames = min(_AUDITION_FRAMES, self._settings.script.max_new_tokens)
        speech = Speech(
            _AUDITION, sampling=sampling, max_new_tokens=frames, stream=False, split_text=False
        )
        performance = await self._performer.prepare(speech)
        async with aclosing(performance.audio()) as audio:
            async for _ in audio:
                pass
        if not performance.outcome.takes:
            raise BackendError(f"the model made no speech for the voice {name!r}")
        return performance.outcome.takes[0]


def max_clip_frames(codec: CodecConfig) -> int:
    return math.ceil(MAX_SECONDS * codec.frame_rate)


def _check_designed(request: SpeechRequest, voice: str) -> None:
    """The model's prompt for a described voice has no place for a clip."""
    others = {
        "references": request.references,
        "ref_audio": request.ref_audio,
        "ref_audio_codes": request.ref_audio_codes,
        "voice": name_key(voice) != DEFAULT_VOICE,
    }
    for name, given in others.items():
        if given:
            fix = f'set voice to "{DEFAULT_VOICE}"' if name == "voice" else "send one of them"
            raise RequestError("voice_description", f"cannot be sent with {name}; {fix}")


def _transcript(given: str | None, field: str) -> str:
    """Checked before a speaker tag is added, so that an error points into what was sent."""
    transcript = text.clean(given or "")
    if not is_blank(transcript):
        check_line(transcript, field)
    return transcript


def _as_speaker_zero(transcript: str) -> str:
    """Untagged input is speaker 0's, and would not use a voice that was stored as another's."""
    if leading_speaker(transcript) and len(set(SPEAKER_TAG.findall(transcript))) == 1:
        return cast(transcript, 0, "voice", stored=True)
    return transcript
