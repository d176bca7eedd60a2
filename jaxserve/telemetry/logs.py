"""One log format for the front and its cores: plain text, or a JSON object a line."""

import json
import logging
import os
from datetime import UTC, datetime

_FORMAT_VARIABLE = "JAXSERVE_LOG_FORMAT"


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        if not is_json():
            return super().format(record)
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
        }
        return json.dumps(entry | ({"exception": self.formatException(record.exc_info)} if record.exc_info else {}))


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
