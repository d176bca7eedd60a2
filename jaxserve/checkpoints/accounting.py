"""Before anything is read: the checkpoint has every tensor that the model needs, and none that it would ignore."""

from collections.abc import Iterator, Mapping

import numpy as np

from jaxserve.checkpoints.formats import FLOATS, Expected, StoredModule
from jaxserve.checkpoints.tensor_files import Tensor
from jaxserve.errors import StartupError, brief
from jaxserve.models.decoder import Decoder
from jaxserve.models.layers.linear import Matrices
from jaxserve.models.weights import Source, Vector, find_modules

# For activations in fewer bits, for an FP8 cache, which cache_scales.py reads, and a shape that is known anyway.
_SPARE = frozenset(
    [f"{what}_scale" for what in ("input", "input_global", "output", "activation", "q", "k", "v", "kv", "prob")]
    + [f"{what}_zero_point" for what in ("input", "output", "k", "v")]
    + ["k_bias", "v_bias", "weight_shape"]
)


def account_for_every_tensor(model: Decoder, tensors: Mapping[str, Tensor]) -> None:
    wanted: dict[str, Expected] = {}
    for vector in find_modules(model, Vector):
        for name, size in _names(vector.source):
            wanted[name] = Expected(FLOATS, ((size, *vector.row_shape),))
    for matrices in find_modules(model, Matrices):
        for name, size in _names(matrices.source):
            wanted |= StoredModule(tensors, name, matrices.stored_scheme, size, matrices.num_inputs).expected()
    found = [(name, tensors[name], expected) for name, expected in wanted.items() if name in tensors]
    problems = {
        "lacks": [name for name, expected in wanted.items() if name not in tensors and not expected.is_optional],
        "has unexpected": [
            brief(tensor.name) for name, tensor in tensors.items() if name not in wanted and not _is_spare(name, tensor)
        ],
        "has misshapen": [
            f"{name} ({list(tensor.shape)}, not {list(expected.shapes[0])})"
            for name, tensor, expected in found
            if tensor.shape not in expected.shapes
        ],
        "has mistyped": [
            f"{name} ({tensor.type}, not {' or '.join(expected.types)})"
            for name, tensor, expected in found
            if tensor.type not in expected.types
        ],
    }
    for problem, names in problems.items():
        if names:
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            raise StartupError(
                f"The checkpoint does not match its config.json: it {problem} tensors {', '.join(names[:3])}{more}."
            )


def _names(source: Source) -> Iterator[tuple[str, int]]:
    sizes = {part.name: part.size for part in source.parts}
    for entry in np.ndindex(source.scope.stack_shape):
        yield from ((source.scope.resolve(name, entry), size) for name, size in sizes.items())


def _is_spare(name: str, tensor: Tensor) -> bool:
    """Some quantisers give every module a bias of zeros. A head or an embedding that is not wanted is a copy."""
    kind = name.rpartition(".")[2]
    is_idle_bias = kind == "bias" and tensor.type in FLOATS and all(tensor.shape) and not tensor.read().any()
    return kind in _SPARE or name in ("lm_head.weight", "embed_tokens.weight") or is_idle_bias
