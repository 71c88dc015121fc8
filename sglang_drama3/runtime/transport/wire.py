"""What crosses between the API process and the stages, in types that msgpack can carry."""

from dataclasses import astuple
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sglang_drama3.clips.recording import Clip, Recording
from sglang_drama3.errors import BackendError, OverloadedError, RequestError
from sglang_drama3.takes import Codes, Lane, Prompt, Sampling, TakeRequest

ENGINE_STAGE = "tts_engine"
VOCODER_STAGE = "vocoder"
STATS_ACTION = "drama3_stats"
CALLS_ACTION = "drama3_calls"
_REQUEST_ERROR = "Drama 3 request: "
_OVERLOADED = "The request queue is full."


def pack_array(array: NDArray[Any]) -> list[Any]:
    return [array.dtype.str, array.shape, array.tobytes()]


def unpack_array(packed: list[Any]) -> NDArray[Any]:
    dtype, shape, data = packed
    return np.frombuffer(bytearray(data), dtype).reshape(shape)


def pack_take(take: TakeRequest) -> dict[str, Any]:
    seed, temperature, top_p, top_k, *switches, epsilon = astuple(take.sampling)
    # The low 64 bits of the seed, signed. Any larger top_k is no cap either.
    seed, top_k = (int(seed) + 2**63) % 2**64 - 2**63, min(int(top_k), 2**31 - 1)
    numbers = seed, float(temperature), float(top_p), top_k
    return {
        "rows": pack_array(take.prompt.rows.astype(np.int32, copy=False)),
        "cache_points": [int(point) for point in take.prompt.cache_points],
        "sampling": [*numbers, *map(bool, switches), float(epsilon)],
        "max_frames": min(int(take.max_frames), 2**31 - 1),
        "stream": bool(take.stream),
        "lane": take.lane,
        "ahead_s": float(take.ahead_s),
        "lead_in": _pack_lead_in(take.lead_in),
    }


def unpack_take(packed: dict[str, Any]) -> TakeRequest:
    return TakeRequest(
        prompt=Prompt(unpack_array(packed["rows"]), tuple(packed["cache_points"])),
        sampling=Sampling(*packed["sampling"]),
        max_frames=packed["max_frames"],
        stream=packed["stream"],
        lead_in=_unpack_lead_in(packed["lead_in"]),
        lane=packed["lane"],
        ahead_s=packed["ahead_s"],
    )


def pack_clip(clip: Clip) -> dict[str, Any]:
    """A clip is large, so neither this nor `unpack_clip` copies it."""
    if isinstance(clip, Recording):
        return pack_clip(clip.samples) | {"rates": [clip.rate, clip.codec_rate]}
    samples = np.ascontiguousarray(clip, np.float32)
    return {"samples": [samples.dtype.str, samples.shape, samples.reshape(-1).view(np.uint8).data]}


def unpack_clip(packed: dict[str, Any]) -> Clip:
    """Takes the samples out, since the request goes back with the codes."""
    dtype, shape, data = packed.pop("samples")
    samples: NDArray[np.float32] = np.frombuffer(data, dtype).reshape(shape)
    return Recording(samples, *packed["rates"]) if "rates" in packed else samples


def pack_decode(codes: Codes, lead_in: Codes | None, lane: Lane) -> dict[str, Any]:
    packed = pack_array(codes.astype(np.int32))
    return {"codes": packed, "lead_in": _pack_lead_in(lead_in), "lane": lane}


def unpack_decode(packed: dict[str, Any]) -> tuple[Codes, Codes | None, Lane]:
    return unpack_array(packed["codes"]), _unpack_lead_in(packed["lead_in"]), packed["lane"]


def _pack_lead_in(codes: Codes | None) -> list[Any] | None:
    return None if codes is None else pack_array(codes.astype(np.int32))


def _unpack_lead_in(packed: list[Any] | None) -> Codes | None:
    return None if packed is None else unpack_array(packed)


def pack_error(error: Exception) -> str:
    """Stages report errors as text, so the text carries the type."""
    if isinstance(error, RequestError):
        return f"{_REQUEST_ERROR}{error}"
    if isinstance(error, OverloadedError):
        return _OVERLOADED
    return f"{type(error).__name__}: {error}"


def unpack_error(text: str) -> Exception:
    if text.startswith(_REQUEST_ERROR):
        field, _, message = text.removeprefix(_REQUEST_ERROR).partition(": ")
        return RequestError(field, message)
    if text == _OVERLOADED:
        return OverloadedError("the queue is full")
    return BackendError(text)
