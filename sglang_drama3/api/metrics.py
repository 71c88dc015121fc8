"""Prometheus series: the front end's own, and whatever the pipeline reports."""

import asyncio
import logging
from collections.abc import Iterable, Iterator
from time import perf_counter
from typing import get_args, get_type_hints

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import Metric

from sglang_drama3.errors import BackendError
from sglang_drama3.script.outcome import GuardEvent, Outcome
from sglang_drama3.takes import Backend

logger = logging.getLogger(__name__)

_PREFIX = "drama3_"
_STATS_SECONDS = 2.0
_DELAYS = (0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_FACTORS = (0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5, 0.75, 1, 1.5, 2, 5)


class Playback:
    """A listener who starts at the first packet, and waits whenever the audio runs out."""

    __slots__ = ("_runs_out", "first_audio_s", "seconds", "since", "underruns", "worst_gap_s")

    def __init__(self, since: float, ahead_s: float = 0.0) -> None:
        """With `ahead_s` of earlier audio still to play, it does not wait for a first packet."""
        self.since, self.seconds = since, 0.0
        self.first_audio_s: float | None = None
        self.underruns, self.worst_gap_s = 0, 0.0
        self._runs_out = perf_counter() + ahead_s if ahead_s else 0.0

    def hear(self, seconds: float) -> None:
        now = perf_counter()
        if not self._runs_out:
            self.first_audio_s = now - self.since
        elif now > self._runs_out:
            self.underruns += 1
            self.worst_gap_s = max(self.worst_gap_s, now - self._runs_out)
        self._runs_out = max(now, self._runs_out) + seconds
        self.seconds += seconds


class Metrics:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._registry = CollectorRegistry()
        self._stats: dict[str, float] = {}
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

        self.open_requests = Gauge(
            f"{_PREFIX}open_requests", "Requests admitted and not ended.", registry=self._registry
        )
        self.errors = self._counter("http_errors", "Error replies.", "status")
        self.reader_timeouts = self._counter("reader_timeouts", "Callers cut off for not reading.")
        self._finished = self._counter(
            "requests", "Speech requests, by how they ended.", "finish_reason"
        )
        self._frames = self._counter("delivered_frames", "Frames in replies that have ended.")
        self._underruns = self._counter("underruns", "Times that a live stream ran out of audio.")
        self._guard = self._counter("guard_events", "Acts of the silence guard.", "kind", "action")
        self._first_audio = self._histogram(
            "first_audio_seconds", "From a stream's arrival to its first packet.", _DELAYS
        )
        self._worst_gap = self._histogram(
            "worst_underrun_seconds", "The longest gap of each stream.", (0, *_DELAYS)
        )
        self._real_time_factor = self._histogram(
            "real_time_factor", "A reply's time in all over its playing time.", _FACTORS
        )
        # A series that starts at its first event hides that event from rate().
        for reason in ("stop", "length", "cancelled", "failed"):
            self._finished.labels(reason)
        hints = get_type_hints(GuardEvent)
        for kind in get_args(hints["kind"]):
            for action in get_args(hints["action"]):
                self._guard.labels(kind, action)

    def record(self, outcome: Outcome, playback: Playback, live: bool) -> None:
        """Counts a request once, at its end, so that a packet costs only `Playback.hear`."""
        self._finished.labels(outcome.finish_reason or outcome.status).inc()
        self._frames.inc(outcome.completion_tokens)
        for event in outcome.guard:
            self._guard.labels(event.kind, event.action).inc()
        if live and playback.first_audio_s is not None:
            self._first_audio.observe(playback.first_audio_s)
        if live and playback.seconds:
            self._worst_gap.observe(playback.worst_gap_s)
            self._underruns.inc(playback.underruns)
        if outcome.finish_reason and playback.seconds:
            elapsed = perf_counter() - playback.since
            self._real_time_factor.observe(elapsed / playback.seconds)

    async def render(self) -> bytes:
        try:
            async with asyncio.timeout(_STATS_SECONDS):
                self._stats = await self._backend.stats() | {"pipeline_up": 1}
        except (TimeoutError, BackendError) as error:
            logger.warning("The pipeline gave no statistics: %r", error)
            self._stats = {"pipeline_up": 0}
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        families: dict[tuple[str, str], Metric] = {}
        for key, value in self._stats.items():
            sample, *labels = (_PREFIX + key).split(",")
            name, _, suffix = sample.rpartition("_")
            if suffix == "total":
                kind = "counter"
            elif suffix == "bucket" or (
                suffix in ("count", "sum") and (name, "histogram") in families
            ):
                kind = "histogram"
            else:
                name, kind = sample, "gauge"
            if (name, kind) not in families:
                families[name, kind] = Metric(name, "Reported by the pipeline.", kind)
            families[name, kind].add_sample(
                sample, dict(label.split("=") for label in labels), value
            )
        yield from families.values()

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(_PREFIX + name, text, labels, registry=self._registry)

    def _histogram(self, name: str, text: str, buckets: Iterable[float]) -> Histogram:
        return Histogram(_PREFIX + name, text, buckets=tuple(buckets), registry=self._registry)
