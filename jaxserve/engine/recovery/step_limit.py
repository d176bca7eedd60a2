"""How many tokens a step may hold. It shrinks while the device runs out of memory, and grows back afterwards."""

import logging
import math
import time

logger = logging.getLogger(__name__)

SMALLEST = 16
_MEMORY_SECONDS = 600
_CALM_SECONDS = 60


class StepLimit:
    def __init__(self, full: int) -> None:
        self.tokens = self._full = full
        self._ran_out_at = self._changed_at = -math.inf
        self._calm_seconds: float = _CALM_SECONDS

    def ran_out_of_memory(self, largest_step: int) -> None:
        now = time.monotonic()
        if now - self._ran_out_at < _MEMORY_SECONDS + self._calm_seconds:
            if self._changed_at > self._ran_out_at:  # It grew back too soon, and each such try costs a recovery.
                self._calm_seconds *= 2
            self.tokens = max(min(self.tokens, largest_step // 2), SMALLEST)
            logger.warning("Out of memory again, so for now steps hold at most %d tokens.", self.tokens)
        else:
            self._calm_seconds = _CALM_SECONDS
        self._ran_out_at = self._changed_at = now

    def grow_if_calm(self) -> bool:
        """Returns whether it grew."""
        if self.tokens == self._full or time.monotonic() - self._changed_at < self._calm_seconds:
            return False
        self.tokens, self._changed_at = min(2 * self.tokens, self._full), time.monotonic()
        logger.info("Steps hold up to %d tokens again.", self.tokens)
        return True

    def restore(self) -> None:
        self.tokens = self._full
