"""The result of a step that may still be running."""

from dataclasses import dataclass

import torch

from sglang_drama3.takes import Rows


@dataclass(frozen=True, slots=True)
class PendingStep:
    """A launched step. Collect it before four more are launched."""

    _sampled: Rows
    _event: torch.cuda.Event | None = None

    def rows(self) -> Rows:
        """Waits for the step. One row for each decode slot, then each prefill that samples."""
        if self._event is not None:
            self._event.synchronize()
        return self._sampled.copy()
