"""One log format for the front and its cores: plain text, or a JSON object a line."""

import json
import logging
import os
import re
import select
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

_FORMAT_VARIABLE = "JAXSERVE_LOG_FORMAT"
_PLAIN_WORD = re.compile(r"[\w./:@+,-]+", re.ASCII)
_STANDARD_ERROR = 2
_PATIENCE_MILLISECONDS = 1000


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "jaxserve_fields", {})
        if not is_json():
            return " ".join([super().format(record), *(f"{name}={_word(value)}" for name, value in fields.items())])
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
            **fields,
        }
        return json.dumps(entry | ({"exception": self.formatException(record.exc_info)} if record.exc_info else {}))


def _word(value: Any) -> str:
    """Anybody's text is quoted and in ASCII, so it cannot pose as another field or line, or steer a terminal."""
    if isinstance(value, str) and _PLAIN_WORD.fullmatch(value):
        return value
    return json.dumps(value)


def log_fields(logger: logging.Logger, level: int, event: str, fields: Mapping[str, Any]) -> None:
    """As name=value in text, and as keys of their own in JSON. A field that is None is left out."""
    present = {name: value for name, value in fields.items() if value is not None}
    logger.log(level, event, extra={"jaxserve_fields": present})


class _DropWhileStalled(logging.Filter):
    """A write to a full pipe waits for its reader, and every stream would wait with it."""

    def __init__(self) -> None:
        super().__init__()
        self._num_dropped = 0

    def filter(self, record: logging.LogRecord) -> bool:
        room = select.poll()
        room.register(_STANDARD_ERROR, select.POLLOUT)
        if not room.poll(0 if self._num_dropped else _PATIENCE_MILLISECONDS):
            self._num_dropped += 1
            return False
        num_dropped, self._num_dropped = self._num_dropped, 0
        if num_dropped:
            logging.getLogger(__name__).warning("%d lines were dropped while nothing read this log.", num_dropped)
        return True


def configure_for_serving() -> None:
    """uvicorn's lines join ours, and a reader that stalls costs lines and not streams."""
    handlers = logging.getLogger("jaxserve").handlers
    for handler in handlers:
        handler.addFilter(_DropWhileStalled())
    uvicorn = logging.getLogger("uvicorn")
    uvicorn.handlers = list(handlers)
    uvicorn.propagate = not handlers


def configure_logging(level: int) -> None:
    """Send jaxserve's log to standard error, unless the application has arranged logging itself."""
    logger = logging.getLogger("jaxserve")
    if not logger.hasHandlers():
        logger.addHandler(_handler())
        logger.setLevel(level)
        logger.propagate = False
    _gather_libraries()


def set_format(name: str) -> None:
    """For this process, and for the cores that it starts from now on."""
    os.environ[_FORMAT_VARIABLE] = name
    _gather_libraries()


def is_json() -> bool:
    return os.environ.get(_FORMAT_VARIABLE) == "json"


def _gather_libraries() -> None:
    """Whatever reads JSON lines needs the libraries' warnings in that form too."""
    if is_json() and not logging.root.handlers:
        logging.root.addHandler(_handler())
        logging.captureWarnings(True)


def _handler() -> logging.Handler:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    return handler
