"""The flags of one command line. It notes which are read, so that none is ignored in silence."""

from collections.abc import Mapping
from typing import Any


class Given:
    def __init__(self, flags: Mapping[str, Any]) -> None:
        self._flags = {name: value for name, value in flags.items() if value is not None}
        self._read: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._flags

    def get(self, *names: str, default: Any = None) -> Any:
        """The value of the first of these flags that was given."""
        for name in names:
            if name in self._flags:
                self._read.add(name)
                return self._flags[name]
        return default

    def unread(self) -> list[str]:
        return [name for name in self._flags if name not in self._read]
