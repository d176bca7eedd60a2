"""Bytes that are slow to make, kept between runs. Losing any of them costs only time."""

import contextlib
import hashlib
import logging
import os
import tempfile
import zlib
from pathlib import Path

from jaxserve.config import cache_dir

logger = logging.getLogger(__name__)

_HEADER = b"jaxserve cache 1\n"
MAX_BYTES = 8 << 30


class DiskCache:
    """One folder of checksummed files, private to the user, from which the least recently used are dropped."""

    def __init__(self, name: str) -> None:
        self._folder = cache_dir() / name
        self._has_warned = False

    def get(self, key: str) -> bytes | None:
        path = self._path(key)
        try:
            with path.open("rb") as file:
                # Loading a compiled program runs it, so one that somebody else wrote is never read.
                if os.fstat(file.fileno()).st_uid != os.getuid():
                    return None
                preamble, value = file.read(len(_HEADER) + 4), file.read()
        except OSError:
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return value if preamble == _preamble(value) else None

    def put(self, key: str, value: bytes) -> None:
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            descriptor, draft = tempfile.mkstemp(dir=self._folder)
            try:
                with open(descriptor, "wb") as file:
                    file.write(_preamble(value) + value)
                os.replace(draft, self._path(key))
            finally:
                Path(draft).unlink(missing_ok=True)
            self._trim()
        except OSError as error:
            if not self._has_warned:
                logger.warning(
                    "Cannot write to %s (%s), so start-up and recovery will be slow. "
                    "Set JAXSERVE_CACHE_DIR to a folder with room.",
                    self._folder,
                    error.strerror,
                )
            self._has_warned = True

    def _path(self, key: str) -> Path:
        return self._folder / hashlib.sha256(key.encode()).hexdigest()

    def _trim(self) -> None:
        with contextlib.suppress(FileNotFoundError):  # Another process is writing or trimming too.
            files = [(path.stat(), path) for path in self._folder.iterdir()]
            room = MAX_BYTES
            for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
                room -= status.st_size
                if room < 0:
                    path.unlink()


def _preamble(value: bytes) -> bytes:
    return _HEADER + zlib.crc32(value).to_bytes(4)
