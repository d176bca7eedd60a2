"""What one request got, and when."""

import time
from dataclasses import dataclass, field
from typing import Any


@dataclass(kw_only=True)
class Stream:
    """Times are those of time.monotonic."""

    started_at: float = field(default_factory=time.monotonic)
    ended_at: float = 0.0
    waited: float = 0.0
    """Seconds from when it was due until it was sent."""
    chunk_times: list[float] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    choices: list[dict[str, Any]] = field(default_factory=list)
    """Every chunk's choices, if they were to be kept."""
    inputs: int = 1
    """The texts that were embedded or ranked."""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    status: int = 0
    error: str | None = None

    def add_chunk(self, text: str) -> None:
        self.chunk_times.append(time.monotonic())
        self.texts.append(text)

    @property
    def problem(self) -> str | None:
        return self.error or (None if self.chunk_times else "The stream held no token.")

    @property
    def ttft(self) -> float:
        return self.chunk_times[0] - self.started_at

    @property
    def tpot(self) -> float:
        """The mean time for each token after the first, or 0 if there was none."""
        later_tokens = self.output_tokens - 1
        return (self.chunk_times[-1] - self.chunk_times[0]) / later_tokens if later_tokens > 0 else 0.0

    @property
    def e2el(self) -> float:
        return self.chunk_times[-1] - self.started_at
