"""How much arithmetic a model does, counted from its weights."""

from dataclasses import dataclass

import jax
from flax import nnx

from jaxserve.models.caches import PagedSpec
from jaxserve.models.decoder import Decoder
from jaxserve.models.layers.linear import Matrices
from jaxserve.models.weights import find_modules


def weights_of(module: nnx.Module) -> list[jax.Array]:
    return jax.tree.leaves(nnx.state(module))


@dataclass(frozen=True, kw_only=True)
class Flops:
    flops_per_token: int
    """In the layers' matmuls, with only the experts that a token chooses."""
    flops_per_row: int
    flops_per_pair: int
    """For a query that meets a key, in the layers that see every key."""

    @classmethod
    def of(cls, model: Decoder) -> "Flops":
        config, weights = model.config, 0
        for matrices in find_modules(model.blocks, Matrices):
            scope = matrices.source.scope
            copies = len(scope.layers) * (config.experts.active if config.experts and scope.experts else 1)
            weights += copies * matrices.source.num_rows * matrices.num_inputs
        paged = [spec for spec in model.cache_specs if isinstance(spec, PagedSpec)]
        unlimited = [spec for spec in paged if spec.window is None] or paged
        return cls(
            flops_per_token=2 * weights,
            flops_per_row=2 * model.head.size * config.hidden_size,
            flops_per_pair=sum(spec.flops_per_pair for spec in unlimited),
        )
