"""Which lines a job has, and where each one's result is. It lives on disk, so that memory does not grow."""

import sqlite3
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from jaxserve.api.batch.input_file import ID_PREFIX, Line
from jaxserve.api.errors import ApiError
from jaxserve.errors import brief


class Entry(NamedTuple):
    number: int
    id: str
    """Empty for an answer whose line is no longer in the input."""
    digest: str


class Ledger:
    """Each run builds its own from the input and the output, so there is no third file that could disagree."""

    def __init__(self) -> None:
        # SQLite keeps a nameless database in a temporary file, which is gone however the process ends.
        self._db = sqlite3.connect("")
        self._db.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA cache_size = -4096;"
            "CREATE TABLE lines "
            "(number INTEGER PRIMARY KEY, id TEXT, digest TEXT, custom_id BLOB UNIQUE, start INT, size INT);"
        )
        self.num_lines = 0

    def add(self, line: Line) -> None:
        key = None if self._first_use(line.custom_id) or line.custom_id is None else line.custom_id.encode()
        query = "INSERT INTO lines (number, id, digest, custom_id) VALUES (?, ?, ?, ?)"
        self._db.execute(query, (line.number, line.id, line.digest, key))
        self.num_lines += 1

    def add_removed(self, custom_id: str) -> Entry:
        """Make a place, after the input's lines, for an answer whose line is gone."""
        self._db.execute("INSERT INTO lines (id, digest, custom_id) VALUES ('', '', ?)", (custom_id.encode(),))
        entry = self.find(custom_id)
        assert entry
        return entry

    def find(self, custom_id: str) -> Entry | None:
        query = "SELECT number, id, digest FROM lines WHERE custom_id = ?"
        row = self._db.execute(query, (custom_id.encode(),)).fetchone()
        return Entry(*row) if row else None

    def to_do(self, line: Line) -> Line | None:
        """None if the line has its result, or is not the one that was added. A repeated custom_id makes it bad."""
        query = "SELECT 1 FROM lines WHERE number = ? AND id = ? AND start IS NULL"
        if not self._db.execute(query, (line.number, line.id)).fetchone():
            return None
        if (first := self._first_use(line.custom_id)) in (None, line.number):
            return line
        problem = f"Line {first} already has the custom_id {brief(line.custom_id)}. Give each line its own."
        error = ApiError(400, problem, code="duplicate_custom_id")
        return replace(line, id=f"{ID_PREFIX}{line.number:032x}", custom_id=None, problem=error)

    def record(self, number: int, start: int, size: int) -> bool:
        """Note where a line's result is in the output. False if it already has one."""
        query = "UPDATE lines SET start = ?, size = ? WHERE number = ? AND start IS NULL"
        return self._db.execute(query, (start, size, number)).rowcount == 1

    def forget_results(self) -> None:
        self._db.execute("UPDATE lines SET start = NULL WHERE start IS NOT NULL")

    def spans(self) -> Iterator[tuple[int, int]]:
        """Each result's start and size, in the input's order."""
        return self._db.execute("SELECT start, size FROM lines WHERE start IS NOT NULL ORDER BY number")

    def close(self) -> None:
        self._db.close()

    def _first_use(self, custom_id: str | None) -> int | None:
        entry = None if custom_id is None else self.find(custom_id)
        return entry.number if entry else None
