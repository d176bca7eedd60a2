"""The last steps from the core's vectors to embeddings, probabilities and scores, which each call may choose."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from jaxserve.files.input_settings import Similarity


def _unit(values: np.ndarray) -> np.ndarray:
    return values / np.maximum(np.linalg.norm(values, axis=-1, keepdims=True), 1e-12)


def _softmax(values: np.ndarray) -> np.ndarray:
    powers = np.exp(values - values.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "identity": lambda values: values,
    "unit": _unit,
    "sigmoid": lambda values: np.exp(-np.logaddexp(0, -values)),
    "tanh": np.tanh,
    "softmax": _softmax,
}
_SIMILARITIES: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "cosine": lambda one, other: np.vecdot(_unit(one), _unit(other)),
    "dot": np.vecdot,
    "euclidean": lambda one, other: -np.linalg.norm(one - other, axis=-1),
    "manhattan": lambda one, other: -np.abs(one - other).sum(axis=-1),
}


@dataclass(frozen=True, kw_only=True)
class Readout:
    activation: str
    dimensions: int | None = None
    """Kept before the activation, so that a cut embedding has length one."""
    truncate_dim: int | None = None
    """Kept after it, as sentence-transformers does."""
    logit_mean: float = 0.0
    logit_sigma: float = 1.0
    similarity: Similarity | None = None
    """Set if a pair is scored by comparing its two embeddings, and is not one input."""

    def values(self, vectors: Sequence[bytes]) -> np.ndarray:
        """A row of float32 for each."""
        rows = np.frombuffer(b"".join(vectors), "<f4").reshape(len(vectors), -1)[:, : self.dimensions]
        if (self.logit_mean, self.logit_sigma) != (0, 1):
            rows = (rows - self.logit_mean) / self.logit_sigma
        return _ACTIVATIONS[self.activation](rows)[:, : self.truncate_dim]

    def scores(self, vectors: Sequence[bytes], num_queries: int) -> list[float]:
        """`vectors` are those of the inputs that `PoolingCall.pairs` gave."""
        rows = self.values(vectors)
        if self.similarity is None:
            return rows[:, 0].tolist()
        return _SIMILARITIES[self.similarity](rows[:num_queries], rows[num_queries:]).tolist()
