"""What a request returns."""

from dataclasses import dataclass
from typing import Any, NoReturn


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

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass(slots=True, kw_only=True)
class ClassificationOutput:
    probs: list[float]
    """One for each of the model's labels."""

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass(slots=True, kw_only=True)
class ScoringOutput:
    score: float


@dataclass(slots=True, kw_only=True)
class PoolingRequestOutput[Output]:
    request_id: str
    prompt_token_ids: list[int]
    outputs: Output
    finished: bool = True
    num_cached_tokens: int = 0
    error: Exception | None = None
    """Why this input of a batch was refused or failed."""


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]):
    pass


class ClassificationRequestOutput(PoolingRequestOutput[ClassificationOutput]):
    pass


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]):
    pass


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


class _Failed:
    """Stands in a batch for a result that there is not, and that must not pass for an empty one."""

    _error: Exception

    def _raise(self) -> NoReturn:
        raise self._error

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._error!r})"

    def __eq__(self, other: object) -> bool:
        return self is other


class FailedCompletion(_Failed, CompletionOutput):
    text = token_ids = property(_Failed._raise)

    def __init__(self, partial: CompletionOutput, error: Exception) -> None:
        self.partial, self._error = partial, error
        """What it had written by then."""
        self.index, self.finish_reason = partial.index, "error"
        self.cumulative_logprob = self.logprobs = self.stop_reason = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.partial, self._error)


class _FailedPooling(_Failed):
    def __init__(self, error: Exception) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._error,)


class FailedEmbedding(_FailedPooling, EmbeddingOutput):
    embedding = property(_Failed._raise)


class FailedClassification(_FailedPooling, ClassificationOutput):
    probs = property(_Failed._raise)


class FailedScoring(_FailedPooling, ScoringOutput):
    score = property(_Failed._raise)
