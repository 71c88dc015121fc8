"""Reduces timed streams to figures, named as in SGLang-Omni's `speed_results.json`."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from benchmarks.serving_client import Stream
from benchmarks.serving_workload import FRAME_SECONDS


def summarize(streams: Sequence[Stream], seconds: float) -> dict[str, Any]:
    good = [stream for stream in streams if not stream.error]
    summary: dict[str, Any] = {
        "completed_requests": len(good),
        "failed_requests": len(streams) - len(good),
        "first_error": next((stream.error for stream in streams if stream.error), None),
    }
    if not good:
        return summary
    audio_s = np.array([stream.frames * FRAME_SECONDS for stream in good])
    latencies = np.array([stream.latency_s for stream in good])
    gaps = [later - earlier for stream in good for earlier, later in pairwise(stream.arrivals)]
    # A stream of one chunk cannot underrun, so upstream leaves it out of these shares.
    underruns = np.array([stream.underrun_s for stream in good if len(stream.sizes) > 1])
    summary |= {
        "frames_per_s": audio_s.sum() / FRAME_SECONDS / seconds,
        "throughput_qps": len(good) / seconds,
        "audio_throughput_s_per_s": audio_s.sum() / seconds,
        "audio_duration_mean_s": audio_s.mean(),
        "first_chunk_frames_median": np.median([s.sizes[0] / s.frame_bytes for s in good]),
        "stalled_requests": int((underruns > 0).sum()),
    }
    summary |= _spread("latency_{}_s", latencies) | _spread("rtf_{}", latencies / audio_s)
    summary |= _spread("audio_ttfp_{}_s", [stream.arrivals[0] for stream in good])
    summary |= _spread("inter_chunk_{}_s", gaps) | _spread("max_playback_underrun_{}_s", underruns)
    for limit_ms in (50, 100, 200):
        within = underruns <= limit_ms / 1000
        summary[f"c{limit_ms}"] = 100 * within.mean() if len(within) else None
    summary |= _outcomes([stream.outcome for stream in good if stream.outcome])
    return {k: round(float(v), 4) if isinstance(v, float) else v for k, v in summary.items()}


def summarize_long(streams: Sequence[Stream]) -> dict[str, Any]:
    """The clients beside the main load, with their pace early and late in a take."""
    summary = summarize(streams, sum(stream.latency_s for stream in streams))
    quarters = [_quarter_paces(stream) for stream in streams if not stream.error]
    if quarters:
        summary["ms_per_frame_by_quarter"] = np.round(np.mean(quarters, 0), 3).tolist()
    return summary


def summarize_bulk(clients: Sequence[Sequence[Stream]]) -> dict[str, Any]:
    """The clients start together, and each sends its requests back to back."""
    seconds = max(sum(stream.latency_s for stream in streams) for streams in clients)
    return summarize([stream for streams in clients for stream in streams], seconds)


def describe(stream: Stream) -> dict[str, Any]:
    """One entry of `per_request`."""
    if stream.error:
        return {"is_success": False, "error": stream.error}
    audio_s = stream.frames * FRAME_SECONDS
    return {
        "is_success": True,
        "latency_s": round(stream.latency_s, 4),
        "audio_duration_s": round(audio_s, 4),
        "rtf": round(stream.latency_s / audio_s, 4),
        "audio_ttfp_s": round(stream.arrivals[0], 4),
        "max_playback_underrun_s": round(stream.underrun_s, 4),
        "finish_reason": stream.outcome.get("finish_reason"),
    }


def _spread(name: str, values: Any) -> dict[str, float | None]:
    names = [name.format(kind) for kind in ("mean", "median", "p95", "p99")]
    if not len(values):
        return dict.fromkeys(names)
    return dict(zip(names, [np.mean(values), *np.percentile(values, [50, 95, 99])], strict=True))


def _outcomes(outcomes: list[dict[str, Any]]) -> dict[str, Any]:
    """A figure that the server does not report is None, never zero."""
    usages = [outcome.get("usage") or {} for outcome in outcomes]
    usages = [usage for usage in usages if usage.get("prompt_tokens")]
    prompt_rows = sum(usage["prompt_tokens"] for usage in usages)
    cached = [usage["cached_tokens"] for usage in usages if "cached_tokens" in usage]
    guards = [outcome["guard"] for outcome in outcomes if "guard" in outcome]
    return {
        "finish_reason_observed": sum("finish_reason" in outcome for outcome in outcomes),
        "max_token_hits": sum(outcome.get("finish_reason") == "length" for outcome in outcomes),
        "prompt_tokens_mean": prompt_rows / len(usages) if usages else None,
        "cached_share": sum(cached) / prompt_rows if cached else None,
        "guard_events": sum(len(events) for events in guards) if guards else None,
    }


def _quarter_paces(stream: Stream) -> np.ndarray:
    frames = np.cumsum(stream.sizes) / stream.frame_bytes
    marks = np.linspace(frames[0], frames[-1], 5)
    seconds = np.diff(np.interp(marks, frames, stream.arrivals))
    return 1000 * seconds / np.maximum(np.diff(marks), 1)
