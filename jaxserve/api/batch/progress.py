"""A job's progress: a bar on a terminal, and elsewhere a line in the log now and then."""

import logging
import time
from contextlib import ExitStack
from typing import Self

from jaxserve.telemetry.progress import has_terminal, progress_bar

logger = logging.getLogger(__name__)

_LOG_SECONDS = 10
_MOST_LOGGED_FAILURES = 10


class Tally(ExitStack):
    def __init__(self, num_lines: int, num_answered: int) -> None:
        super().__init__()
        self.num_lines, self.num_answered, self.num_failed = num_lines, num_answered, 0
        self._has_bar = has_terminal()
        self._logged_at = time.monotonic()

    def __enter__(self) -> Self:
        bar = progress_bar("Requests", self.num_lines, completed=self.num_answered, is_hidden=not self._has_bar)
        self._advance = self.enter_context(bar)
        return self

    @property
    def num_done(self) -> int:
        return self.num_answered + self.num_failed

    def count(self, failure: str | None) -> None:
        self.num_answered += failure is None
        self.num_failed += failure is not None
        if failure and self.num_failed <= _MOST_LOGGED_FAILURES:
            is_last = self.num_failed == _MOST_LOGGED_FAILURES
            text = "".join(c if c.isprintable() else " " for c in failure[:400])
            logger.warning("%s%s", text, " Further errors are only in the output." if is_last else "")
        self._advance(1, f"{self.num_done}/{self.num_lines} {self.num_failed:,} failed")
        if not self._has_bar and time.monotonic() - self._logged_at > _LOG_SECONDS:
            self._logged_at = time.monotonic()
            logger.info("%s.", self)

    def __str__(self) -> str:
        return f"{self.num_answered:,} of {self.num_lines:,} requests are answered, and {self.num_failed:,} failed"
