"""The one progress bar, on standard error."""

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Protocol

from rich.console import Console
from rich.progress import Progress, TextColumn


class Advance(Protocol):
    def __call__(self, amount: int = 1, note: str = "") -> None: ...


def has_terminal() -> bool:
    return Console(stderr=True).is_interactive


@contextmanager
def progress_bar(title: str, total: int, *, completed: int = 0, is_hidden: bool = False) -> Iterator[Advance]:
    """Our log goes above it."""
    columns = *Progress.get_default_columns(), TextColumn("{task.fields[note]}")
    bar = Progress(*columns, console=Console(stderr=True), disable=is_hidden, redirect_stdout=False)
    task = bar.add_task(title, total=total, completed=completed, note="")
    terminal = sys.stderr
    with bar, ExitStack() as undo:  # On a terminal, the bar replaces sys.stderr with a stream that prints above it.
        for handler in logging.getLogger("jaxserve").handlers:
            if isinstance(handler, logging.StreamHandler) and handler.stream is terminal:
                handler.setStream(sys.stderr)
                undo.callback(handler.setStream, terminal)
        yield lambda amount=1, note="": bar.update(task, advance=amount, note=note)
