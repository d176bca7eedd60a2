"""A job's progress: a bar on a terminal, and elsewhere a line in the log now and then."""

import logging
import sys
import time
from contextlib import ExitStack
from typing import Self

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn

logger = logging.getLogger(__name__)

_LOG_SECONDS = 10
_MOST_LOGGED_FAILURES = 10


class Tally(ExitStack):
    def __init__(self, num_lines: int, num_answered: int) -> None:
        super().__init__()
        self.num_lines, self.num_answered, self.num_failed = num_lines, num_answered, 0
        console = Console(stderr=True)
        self._bar = Progress(
            *Progress.get_default_columns(),
            MofNCompleteColumn(),
            TextColumn("{task.fields[failed]:,} failed"),
            console=console,
            disable=not console.is_interactive,
        )
        self._task = self._bar.add_task("Requests", total=num_lines, completed=num_answered, failed=0)
        self._logged_at = time.monotonic()

    def __enter__(self) -> Self:
        if not self._bar.disable:
            terminal = sys.stderr
            self.enter_context(self._bar)  # Which replaces sys.stderr with a stream that prints above the bar.
            for handler in logging.getLogger("jaxserve").handlers:
                if isinstance(handler, logging.StreamHandler) and handler.stream is terminal:
                    self.callback(handler.setStream, handler.setStream(sys.stderr) or terminal)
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
        self._bar.update(self._task, completed=self.num_done, failed=self.num_failed)
        if self._bar.disable and time.monotonic() - self._logged_at > _LOG_SECONDS:
            self._logged_at = time.monotonic()
            logger.info("%s.", self)

    def __str__(self) -> str:
        return f"{self.num_answered:,} of {self.num_lines:,} requests are answered, and {self.num_failed:,} failed"
