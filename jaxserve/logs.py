"""One log format for both processes."""

import logging


def configure_logging(level: int) -> None:
    """Send jaxserve's log to standard error, unless the application has arranged logging itself."""
    logger = logging.getLogger("jaxserve")
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        logger.addHandler(handler)
        logger.setLevel(level)
        logger.propagate = False
