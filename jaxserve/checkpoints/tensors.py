"""A checkpoint's tensor, wherever it is kept. Nothing is read until it is needed."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from jaxserve.models.tensor_names import View

TYPES: dict[str, np.dtype] = {
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "BOOL": np.dtype(bool),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
"""By their names in safetensors."""


class Tensor(NamedTuple):
    name: str
    """As the checkpoint has it."""
    type: str
    stored_shape: tuple[int, ...]
    fetch: Callable[[tuple[Any, ...]], np.ndarray]
    """Takes an index, and reads that part."""
    view: View = View()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.view.of(np.broadcast_to(np.False_, self.stored_shape)).shape

    @property
    def stored_bytes(self) -> int:
        return math.prod(self.stored_shape) * TYPES[self.type].itemsize

    def read(self) -> np.ndarray:
        """A scalar comes as one element, and 8-bit floats as their bytes."""
        part = np.atleast_1d(self.fetch((*self.view.where, ...)))
        part = part.view(np.uint8) if self.type == "F8_E4M3" else part
        return self.view.arrange(part)
