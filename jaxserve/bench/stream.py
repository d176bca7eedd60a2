"""What one request got, and when."""

import time
from dataclasses import dataclass, field
from typing import Any


@dataclass(kw_only=True)
class Stream:
    """Times are those of time.monotonic."""

    started_at: float = field(default_factory=time.monotonic)
    ended_at: float = 0.0
    chunk_times: list[float] = field(default_factory=list)
    choices: list[dict[str, Any]] = field(default_factory=list)
    """Every chunk's choices, if they were to be kept."""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    status: int = 0
    error: str | None = None
