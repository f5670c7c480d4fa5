"""Stops trying batched code whose assumptions fail on call after call, since each try is work on top of eager's."""

from jagfuse.ir.compat.autograd import has_saved_tensor_hooks

FAILURES_BEFORE_PAUSE = 4
DOUBLINGS = 6


class Backoff:
    """Each failure in a row doubles the pause."""

    def __init__(self) -> None:
        self.failures = 0
        self.pause = 0
        """How many more calls are to run as written."""
        self._cause: Exception | None = None

    def reason_to_skip(self) -> Exception | None:
        """Takes one call off the pause. A checkpoint is never paused, since its two runs must save the same tensors."""
        if has_saved_tensor_hooks():
            return None
        self.pause -= 1
        return self._cause

    def failed(self, cause: Exception) -> None:
        self.failures, self._cause = self.failures + 1, type(cause)(f"{cause}, on several calls before this one")
        if self.failures >= FAILURES_BEFORE_PAUSE:
            self.pause = 2 ** min(self.failures - FAILURES_BEFORE_PAUSE + 1, DOUBLINGS)
