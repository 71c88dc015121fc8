"""Errors that cross package boundaries."""


class CheckpointError(ValueError):
    """A checkpoint that cannot be served. The message names the file, key or tensor."""


class RequestError(ValueError):
    """A caller's mistake. `field` names what to fix; the message never echoes large input."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(f"{field}: {message}")
        self.field = field


class OverloadedError(RuntimeError):
    """The server cannot take more work now; the same request may succeed later."""


class BackendError(RuntimeError):
    """A pipeline stage failed or died while it served the request."""


class EmptyTakeError(BackendError):
    """Every try at a chunk ended without speech."""

    def __init__(self, text: str, tries: int) -> None:
        start = " ".join(text[:40].split())
        super().__init__(
            f"the model made no speech in {tries} {'try' if tries == 1 else 'tries'}: every take"
            f" was empty for the chunk that begins {start!r}; try another seed, voice or wording"
        )


class KernelMismatchError(RuntimeError):
    """A kernel gives wrong results on this device. The message names it."""
