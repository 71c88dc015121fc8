"""What a request means by the fields that it leaves out. That depends on whose client sent it."""

from typing import Literal, TypeAlias, TypeVar

from sglang_drama3.api.requests.models import AudioRequest
from sglang_drama3.api.settings import ApiSettings
from sglang_drama3.audio.encode import Output
from sglang_drama3.audio.formats import FORMATS, FormatName
from sglang_drama3.errors import RequestError

Delivery: TypeAlias = Literal["whole", "stream", "sse"]
_Request = TypeVar("_Request", bound=AudioRequest)

OPENAI_MODELS = ("tts-1", "tts-1-hd", "gpt-4o-mini-tts")
OPENAI_VOICES = frozenset(
    {"alloy", "ash", "ballad", "cedar", "coral", "echo", "fable"}
    | {"marin", "nova", "onyx", "sage", "shimmer", "verse"}
)
FISH_VOICE = "933563129e564b19a115bedd57b7406a"  # of the hosted service; LiveKit's default
STAND_IN_VOICES = OPENAI_VOICES | {FISH_VOICE}  # clients send these unless told otherwise
_OPENAI_PCM_RATE = 24_000
_OPUS_AUTOMATIC = -1000
_OPUS_BIT_RATES = range(6000, 256_001)


def assume(request: _Request, settings: ApiSettings) -> _Request:
    """With `api.openai_conventions`, a request is read as if it named one of OpenAI's models."""
    if settings.openai_conventions:
        return request.model_copy(update={"model": OPENAI_MODELS[0]})
    return request


def is_openai(request: AudioRequest) -> bool:
    """Dated snapshots count, and so does a gateway's prefix, as in `openai/tts-1`."""
    return (request.model or "").rpartition("/")[2].lower().startswith(OPENAI_MODELS)


def delivery(request: AudioRequest) -> Delivery:
    if request.stream_format == "sse":
        return "sse"
    if request.stream is None:
        return "stream" if request.stream_format or is_openai(request) else "whole"
    return "stream" if request.stream else "whole"


def default_format(request: AudioRequest) -> FormatName:
    if is_openai(request):
        return "mp3"
    return "pcm" if request.stream or request.stream_format == "sse" else "wav"


def output(request: AudioRequest, source_rate: int, default: FormatName) -> Output:
    chosen = FORMATS[request.response_format or default]
    rate = request.sample_rate
    if rate is None:
        uncompressed_openai = not chosen.codec and is_openai(request)
        rate = chosen.nearest_rate(_OPENAI_PCM_RATE if uncompressed_openai else source_rate)
    elif chosen.nearest_rate(rate) != rate:
        rates = ", ".join(map(str, chosen.rates))
        raise RequestError("sample_rate", f"{chosen.name} can carry only {rates} Hz")
    speed, volume = request.speed or 1.0, request.volume or 0.0
    return Output(chosen, source_rate, rate, speed, volume, _bit_rate(request, chosen.name))


def _bit_rate(request: AudioRequest, name: FormatName) -> int:
    if name == "mp3":
        return 1000 * (request.mp3_bitrate or 0)
    if name != "opus" or request.opus_bitrate in (None, _OPUS_AUTOMATIC):
        return 0
    for unit in (1, 1000):  # Fish's older SDK counts in kbit/s
        if (bit_rate := unit * (request.opus_bitrate or 0)) in _OPUS_BIT_RATES:
            return bit_rate
    raise RequestError("opus_bitrate", "must be from 6000 to 256000 bit/s, or -1000 for automatic")
