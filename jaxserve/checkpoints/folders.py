"""Replace a folder in one move, so that a reader finds all of the old one or all of the new."""

import ctypes
import fcntl
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from jaxserve.errors import StartupError, brief

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextmanager
def replacing(folder: Path, expendable: Collection[str]) -> Iterator[Path]:
    """An empty folder, which takes the place of `folder` once it is filled. That may hold only what is `expendable`."""
    folder = folder.resolve()
    if folder.is_mount() or folder == Path.cwd():
        raise StartupError(f"{folder} is a mount point or the current folder, and cannot be replaced. Name one in it.")
    work = folder.with_name(f".{folder.name}.writing")
    new, old = work / "new", work / "old"
    try:
        _refuse_to_lose(folder, expendable)
        work.mkdir(parents=True, exist_ok=True)
        with (work / "lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StartupError(f"Something else is writing {folder}. Wait for it, or name another.") from None
            try:
                for leftover in new, *([old] if folder.exists() else []):  # Of a writer that was killed.
                    shutil.rmtree(leftover, ignore_errors=True)
                new.mkdir()
                yield new
                _flush(*new.rglob("*"), new)
                _refuse_to_lose(folder, expendable)
                if not _exchange(new, folder):
                    if folder.exists():
                        folder.rename(old)
                    new.rename(folder)
                _flush(folder.parent)
            finally:
                if old.exists() and not folder.exists():
                    old.rename(folder)
                shutil.rmtree(work, ignore_errors=True)
    except OSError as error:
        raise StartupError(f"Cannot write {folder}: {error}.") from error


def _refuse_to_lose(folder: Path, expendable: Collection[str]) -> None:
    if folder.exists() and (others := sorted(set(os.listdir(folder)) - set(expendable))):
        raise StartupError(f"{folder} would be replaced, and {brief(others[0])} in it lost. Name another folder.")


def _exchange(first: Path, second: Path) -> bool:
    """Linux can swap two names at once, on most local file systems."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return rename is not None and not rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE)


def _flush(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
