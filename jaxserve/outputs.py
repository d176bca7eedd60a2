"""What a request returns."""

from dataclasses import dataclass


@dataclass(slots=True, kw_only=True)
class Logprob:
    logprob: float
    rank: int
    """1 for the likeliest token."""
    decoded_token: str | None


@dataclass(slots=True, kw_only=True)
class CompletionOutput:
    """One of a request's `n` choices."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None = None
    logprobs: list[dict[int, Logprob]] | None = None
    """For each token: itself first, then the likeliest alternatives."""
    finish_reason: str | None = None
    """`stop`, `length`, `abort` or `error`; None while it runs."""
    stop_reason: int | str | None = None
    """The stop string or stop token id that ended it, if one did."""

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(slots=True, kw_only=True)
class EmbeddingOutput:
    embedding: list[float]
    """Of length one. Empty if the prompt was refused or failed."""


@dataclass(slots=True, kw_only=True)
class EmbeddingRequestOutput:
    request_id: str
    prompt_token_ids: list[int]
    outputs: EmbeddingOutput
    finished: bool = True
    num_cached_tokens: int = 0
    error: Exception | None = None


@dataclass(slots=True, kw_only=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    finished: bool
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    """For each prompt token; None for the first, which nothing predicts."""
    num_cached_tokens: int = 0
    error: Exception | None = None
    """Why this prompt of a batch was refused or failed."""
