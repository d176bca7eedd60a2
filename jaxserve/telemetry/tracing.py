"""Named spans from the front and from every core, appended to one file that Perfetto opens.

The file is in Chrome's JSON array format, whose closing bracket is optional, so it survives any crash.
"""

import contextlib
import logging
import os
import tempfile
import time
from collections.abc import Iterator
from typing import Any, Self

import msgspec

from jaxserve.errors import StartupError

logger = logging.getLogger(__name__)

MAX_BYTES = 256 << 20
_TRACKS = {"host": 1, "device": 2}


class Trace:
    """Without a path, it records nothing."""

    def __init__(self, path: str | None = None, process: str = "") -> None:
        self.path, self._file = path, None
        if path:
            with contextlib.suppress(OSError):  # A deleted trace must not keep a new core from starting.
                self._file = os.open(path, os.O_WRONLY | os.O_APPEND)
        self._write(ph="M", name="process_name", args={"name": process})
        for track, number in _TRACKS.items():
            self._write(ph="M", name="thread_name", tid=number, args={"name": track})

    @classmethod
    def begin(cls, folder: str | None) -> Self:
        if folder is None:
            return cls()
        path = None
        try:
            os.makedirs(folder, exist_ok=True)
            file, path = tempfile.mkstemp(".json", time.strftime("trace-%Y%m%d-%H%M%S-"), os.path.abspath(folder))
            with open(file, "wb") as stream:
                stream.write(b'[{"ph":"M","name":"jaxserve_trace","pid":0,"args":{"version":1}}')
        except OSError as error:
            if path:
                os.unlink(path)
            raise StartupError(
                f"A trace cannot be written to {folder}: {error.strerror}. Pass another profile_dir, or none."
            ) from error
        logger.info("Writing a trace to %s. Open it at https://ui.perfetto.dev.", path)
        return cls(path, "front")

    def record(self, name: str, start: float, end: float, track: str = "host", **args: Any) -> None:
        """Times are those of time.monotonic, which all processes share."""
        if self._file is not None:
            begins, ends = round(start * 1e6), round(end * 1e6)
            self._write(ph="X", name=name, ts=begins, dur=ends - begins, tid=_TRACKS[track], args=args)

    @contextlib.contextmanager
    def span(self, name: str) -> Iterator[None]:
        start = time.monotonic()
        yield
        self.record(name, start, time.monotonic())

    def end(self) -> None:
        """Call this once every core is gone."""
        if self._file is not None:
            os.close(self._file)
        path, self.path, self._file = self.path, None, None
        if path:
            with contextlib.suppress(OSError), open(path, "r+b") as stream:
                stream.seek(0, os.SEEK_END)
                stream.write(b"]\n")

    def _write(self, **event: Any) -> None:
        if self._file is None:
            return
        try:
            if os.fstat(self._file).st_size >= MAX_BYTES:
                raise OSError(f"it has reached {MAX_BYTES >> 20} MiB")
            line = b",\n" + msgspec.json.encode(event | {"pid": os.getpid()})
            if (written := os.write(self._file, line)) < len(line):  # Half an event would spoil the whole file.
                os.ftruncate(self._file, os.lseek(self._file, 0, os.SEEK_CUR) - written)
                raise OSError("the disk is full")
        except OSError as error:
            logger.warning("The trace in %s stops here: %s. Serving carries on.", self.path, error.strerror or error)
            os.close(self._file)
            self._file = None
