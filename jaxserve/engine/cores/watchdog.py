"""Tells a core that is stuck from one that is slow."""

import time
from collections import deque

from jaxserve.protocol.messages import StepStarted

TICK_SECONDS = 0.1
_SHORTEST_LIMIT = 10.0
_MARGIN = 20


class Watchdog:
    def __init__(self, step_timeout: float | None) -> None:
        self.in_flight: deque[StepStarted] = deque()
        self._step_timeout = step_timeout
        self._seconds_per_work = 0.0
        self._silence = 0.0
        self._ticked_at = self.step_began_at = self._excused_until = time.monotonic()

    def watch_new_core(self, seconds_per_work: float = 0.0) -> None:
        self.in_flight.clear()
        self._seconds_per_work = max(self._seconds_per_work, seconds_per_work)
        self.saw_progress()

    def saw_progress(self) -> None:
        self._silence = 0.0

    def excuse(self, seconds: float) -> None:
        """The core has a known job ahead, during which it can say nothing."""
        self._excused_until = time.monotonic() + seconds

    def step_started(self, step: StepStarted) -> None:
        if not self.in_flight:
            self.step_began_at = time.monotonic()
            self.saw_progress()
        self.in_flight.append(step)

    def step_finished(self) -> StepStarted:
        step, now = self.in_flight.popleft(), time.monotonic()
        # Follows a slow step at once, and takes hundreds of quick ones to forget it.
        seconds = min(now - self.step_began_at, self._silence + 2 * TICK_SECONDS)
        self._seconds_per_work = max(self._seconds_per_work * 0.99, seconds / step.work)
        self.step_began_at = now
        self.saw_progress()
        return step

    @property
    def step_limit(self) -> float:
        expected = self._seconds_per_work * sum(step.work for step in self.in_flight)
        return self._step_timeout or max(_SHORTEST_LIMIT, _MARGIN * expected)

    def tick(self) -> float:
        """Seconds without progress. Time that this process itself spent suspended or starved does not count."""
        now = time.monotonic()
        if now >= self._excused_until:
            self._silence += min(now - self._ticked_at, 2 * TICK_SECONDS)
        self._ticked_at = now
        return self._silence
