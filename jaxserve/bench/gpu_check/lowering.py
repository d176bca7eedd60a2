"""Lets a card run the kernels of an older architecture."""

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from jax.experimental.mosaic.gpu import utils as mosaic_utils


def lowering_as(compute_capability: int) -> AbstractContextManager[Any]:
    """Mosaic picks its instructions by the default device, through this private name, and has no option for it.

    Use one architecture in a process: JAX's lowering caches do not know of the override.
    """
    return mock.patch.object(mosaic_utils, "_infer_arch", lambda: divmod(compute_capability, 10))
