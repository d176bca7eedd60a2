"""The scales that a checkpoint was calibrated to have for its keys and values in an FP8 cache."""

import math
import re
from collections.abc import Mapping

import numpy as np

from jaxserve.checkpoints.tensors import Tensor
from jaxserve.errors import StartupError

# Quantisers spell these in several ways.
_NAME = re.compile(r"\.(\d+)\.\w*attn\.(?:(?:\w+\.)?(k|v|kv)_scale|(k|v)_proj\.output_scale)$")


def read_cache_scales(tensors: Mapping[str, Tensor], num_layers: int) -> tuple[tuple[float, float], ...] | None:
    """Each layer's, for keys and for values. Of several for its heads, the largest lets none saturate."""
    if any(name.endswith((".k_bias", ".v_bias")) for name in tensors):
        return None  # ModelOpt's affine cache subtracts these first, and its scales are too small without that.
    scales: dict[tuple[int, str], float] = {}
    for name, tensor in tensors.items():
        if match := _NAME.search(name):
            scale = float(tensor.read().astype(np.float32).max())
            if not 0 < scale < math.inf:
                raise StartupError(f"{tensor.name} is {scale}, which is no scale. Leave kv_cache_dtype out.")
            scales |= {(int(match[1]), kind): scale for kind in match[2] or match[3]}
    if not scales:
        return None
    return tuple((scales.get((layer, "k"), 1.0), scales.get((layer, "v"), 1.0)) for layer in range(num_layers))
