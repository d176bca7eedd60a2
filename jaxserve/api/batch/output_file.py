"""The file of results, which is all that a job keeps between runs.

It changes in two ways only: a line is appended, or a finished copy takes its place. So a kill leaves at worst a torn
last line.
"""

import contextlib
import fcntl
import logging
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from io import FileIO
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec

from jaxserve.api.batch import settings
from jaxserve.api.batch.input_file import ID_PREFIX, Line
from jaxserve.api.batch.ledger import Entry, Ledger
from jaxserve.errors import StartupError, brief

logger = logging.getLogger(__name__)

_OPENING = b'{"id":"' + ID_PREFIX.encode()


class _Result(msgspec.Struct):
    id: str
    custom_id: str | None
    error: Any = None
    request: str | None = None
    settings: str | None = None
    adapter: tuple[str, str] | None = None
    """Its name and its stamp. The first release wrote none of these three."""


@dataclass
class Stock:
    """What earlier runs left in the file."""

    num_answers: int = 0
    num_removed: int = 0
    """Answers to lines that are no longer in the input. They are kept, after the others."""
    has_other_name: bool = False
    """Whether an answer came from a model that was named differently, which may or may not be this one."""
    has_waste: bool = False


class OutputFile:
    def __init__(self, path: str, ledger: Ledger) -> None:
        """Holds the file against other jobs until it is closed."""
        self._name, self._path, self._ledger = path, Path(os.path.realpath(path)), ledger
        self._copy_path = self._path.with_name(f".{self._path.name}.tmp")
        self._earlier_stamps: set[str] = set()
        self._earlier_adapters: set[tuple[str, str]] = set()
        self._stamp: str | None = None
        self._adapters: dict[str, str] = {}
        with self._writing():
            if os.path.exists(path) and not self._path.is_file():
                raise StartupError(f"The output must be a file, from which a job can resume, and {path} is not one.")
            self._file = self._open_locked(self._path)

    def resume(self) -> Stock:
        """Keep the answers of earlier runs. Errors go, so that their lines are tried again."""
        with self._writing():
            self._copy_path.unlink(missing_ok=True)
            stock = self._take_stock()
            if stock.has_waste:
                self._keep_recorded()
                self._ledger.forget_results()
                self._take_stock()
        return stock

    def hold_to(self, stamp: dict[str, str], adapters: dict[str, str]) -> None:
        """Put this stamp on each new result. Raises if an earlier answer has another."""
        changed = [name for earlier in self._earlier_stamps for name in settings.differences(stamp, earlier)]
        changed += [
            f"the adapter {brief(name)}" for name, old in self._earlier_adapters if adapters.get(name, old) != old
        ]
        if changed:
            raise StartupError(
                f"The answers in {self._name} were made with other settings: {', '.join(dict.fromkeys(changed))}. "
                "No answer was changed. Run it as before, or name another output."
            )
        self._stamp, self._adapters = settings.as_text(stamp), adapters

    def append(self, line: Line, response: dict[str, Any] | None, error: dict[str, Any] | None) -> None:
        result: dict[str, Any] = {"id": line.id, "custom_id": line.custom_id, "response": response, "error": error}
        if self._stamp and not error:
            result |= {"request": line.digest, "settings": self._stamp}
            if line.model in self._adapters:
                result["adapter"] = line.model, self._adapters[line.model]
        data, start = msgspec.json.encode(result) + b"\n", self._file.seek(0, os.SEEK_END)
        with self._writing():
            try:
                _write_all(self._file, data)
            except OSError:
                self._file.truncate(start)
                raise
        self._ledger.record(line.number, start, len(data))

    def finish(self) -> None:
        """Put the results in the input's order. They were written as they came, so that a kill would lose none."""
        with self._writing():
            os.fsync(self._file.fileno())
            if not self._path.exists():
                logger.warning("%s was moved or deleted while the job ran. Writing it again.", self._name)
                self._keep_recorded()
                return
            is_intact = self._file.seek(0, os.SEEK_END) == sum(size for _, size in self._ledger.spans())
            if not (is_intact and _is_at(self._file, self._path)):
                raise StartupError(f"{self._name} changed while the job ran. Run the same command to carry on.")
        if any(first > second for first, second in pairwise(self._ledger.spans())):
            try:
                self._keep_recorded()
            except OSError as error:
                logger.warning("%s is complete, but not in the input's order: %s.", self._name, error.strerror)

    def close(self) -> None:
        self._file.close()

    def _take_stock(self) -> Stock:
        """Record each answer in the ledger."""
        stock, end = Stock(), 0
        with open(self._file.fileno(), "rb", closefd=False) as reader:
            reader.seek(0)
            for position, data in enumerate(reader, 1):
                start, end = end, end + len(data)
                text = data.decode("utf-8-sig", "replace").strip()
                if not text:
                    stock.has_waste = True
                    continue
                try:
                    result = msgspec.json.decode(text, type=_Result)
                except (ValueError, RecursionError):
                    # After a power cut, the part that was never written reads as zeros.
                    if data.endswith(b"\n") or not _OPENING.startswith(data.rstrip(b"\0")[: len(_OPENING)]):
                        raise self._foreign(position, "is not a result of run-batch") from None
                    self._file.truncate(start)
                    break
                if result.error and result.id.startswith(ID_PREFIX):
                    stock.has_waste = True
                    continue
                entry = self._line_answered_by(result, position)
                if result.settings:
                    self._earlier_stamps.add(result.settings)
                if result.adapter:
                    self._earlier_adapters.add(result.adapter)
                is_open = not data.endswith(b"\n")
                if not self._ledger.record(entry.number, start, len(data) + is_open):
                    stock.has_waste = True
                elif entry.id:
                    stock.num_answers += 1
                    stock.has_other_name |= entry.id != result.id
                else:
                    stock.num_removed += 1
                if is_open:
                    _write_all(self._file, b"\n")
                    break
        return stock

    def _line_answered_by(self, result: _Result, position: int) -> Entry:
        if result.custom_id is None or not result.id.startswith(ID_PREFIX):
            raise self._foreign(position, "is not a result of run-batch")
        entry = self._ledger.find(result.custom_id) or self._ledger.add_removed(result.custom_id)
        if entry.id in ("", result.id) or (result.settings and result.request == entry.digest):
            return entry
        change = "has changed since" if result.request else "has changed since, or the model was named differently then"
        raise StartupError(
            f"Line {position} of {self._name} answers {brief(result.custom_id)}, and that request, on line "
            f"{entry.number} of the input, {change}. No result was changed. Undo that, give the request a new "
            "custom_id, or name another output."
        )

    def _keep_recorded(self) -> None:
        """Replace the file with the results that the ledger knows, in the input's order."""
        copy = self._open_locked(self._copy_path)
        try:
            with contextlib.suppress(OSError):  # Some file systems have no modes.
                shutil.copymode(self._path, self._copy_path)
            for start, size in self._ledger.spans():
                _write_all(copy, os.pread(self._file.fileno(), size, start))
            os.fsync(copy.fileno())
            self._copy_path.replace(self._path)
        except BaseException:
            copy.close()
            self._copy_path.unlink(missing_ok=True)
            raise
        self._file.close()
        self._file = copy

    def _open_locked(self, path: Path) -> FileIO:
        while True:
            file = FileIO(path, "a+")
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                file.close()
                raise StartupError(
                    f"Another job is writing {self._name}. Wait for it, or name another output."
                ) from None
            except OSError as error:
                logger.warning("Cannot lock %s: %s. Run only one job on it at a time.", self._name, error.strerror)
                return file
            if _is_at(file, path):
                return file
            file.close()  # Another job put a copy in its place just now.

    def _foreign(self, position: int, what: str) -> StartupError:
        return StartupError(
            f"Line {position} of {self._name} {what}. No result was changed. Delete the file, or name another output."
        )

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            problem = f"Cannot write {self._name}: {error.strerror}. Fix that, and run the same command to carry on."
            raise StartupError(problem) from error


def _is_at(file: FileIO, path: Path) -> bool:
    return os.path.samestat(path.stat(), os.fstat(file.fileno()))


def _write_all(file: FileIO, data: bytes) -> None:
    while data:
        data = data[os.write(file.fileno(), data) :]
