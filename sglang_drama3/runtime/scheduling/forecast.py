"""How long the loop may listen for new takes before it must plan the next step.

A step that is planned as soon as the one before it starts shuts out all that arrives meanwhile.
One that is planned late leaves the device idle. So the loop waits for part of the shortest time
that steps like the running one have lately taken.

A step ends with its tail, beside which the next step's backbone should already run. So the launch
must also come a tail's time before that end.
"""

import math
from collections import defaultdict, deque

from sglang_drama3.engine.plan import StepPlan

_STEPS_KEPT, _LAUNCHES_KEPT = 4, 16
_SIZES_AN_OCTAVE = 3


class Forecast:
    def __init__(self, share: float, lead_s: float = 0.0) -> None:
        """The next step should be launched when this `share` of the running one has passed, and
        at least `lead_s` before it ends."""
        self._share, self._lead_s = share, lead_s
        self._steps: defaultdict[tuple[int, bool], deque[float]] = defaultdict(
            lambda: deque(maxlen=_STEPS_KEPT)
        )
        self._launches: deque[float] = deque(maxlen=_LAUNCHES_KEPT)

    def step_took(self, plan: StepPlan, seconds: float) -> None:
        self._steps[_size(plan)].append(seconds)

    def launch_took(self, seconds: float) -> None:
        """From when the loop meant to stop listening, so a late wake-up counts."""
        self._launches.append(seconds)

    def listen_s(self, running: StepPlan) -> float:
        """From the start of that step. Nothing, for a size that has not been timed."""
        shortest = min(self._steps[_size(running)], default=0.0)
        launched_by = min(self._share * shortest, shortest - self._lead_s)
        return max(0.0, launched_by - max(self._launches, default=0.0))


def _size(plan: StepPlan) -> tuple[int, bool]:
    rows = len(plan.decode_slots) + sum(prefill.end - prefill.start for prefill in plan.prefills)
    return math.ceil(_SIZES_AN_OCTAVE * math.log2(rows)), bool(plan.prefills)
