"""Turns a kernel's mismatch or failure into a few words for the log."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np


def difference(got: Any, expected: Any, tolerance: float) -> str | None:
    """Both are trees of arrays. A NaN never matches."""
    for pair in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        ours, theirs = (np.asarray(array).astype(np.float64) for array in pair)
        if not np.allclose(ours, theirs, rtol=tolerance, atol=tolerance):
            return f"it differs from its fallback by up to {np.abs(ours - theirs).max():.3g}"
    return None


def guarded(check: Callable[[], str | None]) -> str | None:
    try:
        return (check() or "").rstrip(".") or None
    except Exception as error:
        return f"it failed with {type(error).__name__}: {str(error)[:300]}"
