"""Every option, declared once. The command line and `LLM`'s keywords are derived from these classes."""

import os
from pathlib import Path

from jaxserve.config.engine import EngineArgs
from jaxserve.config.options import alternatives, option
from jaxserve.config.server import ServerArgs

__all__ = ["EngineArgs", "ServerArgs", "alternatives", "cache_dir", "option"]


def cache_dir() -> Path:
    """Where compiled programs, prepared tokenizers and incident reports are kept."""
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("JAXSERVE_CACHE_DIR") or base / "jaxserve")
