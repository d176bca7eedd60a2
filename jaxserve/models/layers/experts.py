"""A mixture of experts in static shapes. No token is dropped, and an expert that no token chose costs nothing.

Each choice of an expert is a row. Rows are sorted by expert, and each expert's are padded to whole tiles:

    tiles    | 0 0 0 . | 3 3 3 3 | 3 . . . | 7 7 . . | unused ...
"""

from collections.abc import Callable
from dataclasses import replace

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Int

from jaxserve.errors import StartupError
from jaxserve.models.batch import Batch
from jaxserve.models.layers.basic import MLP, Hidden
from jaxserve.models.layers.linear import Linear
from jaxserve.models.layers.router import Router, Routes
from jaxserve.models.weights import Entry, Part, Scope
from jaxserve.pallas_kernels.matmul.matrix import RowTiles


class Experts(nnx.Module):
    """`shared` names an MLP that every token takes, and `shared_gate` a module that weighs its output.

    `latent` names the projections into and out of the narrower space in which some families' chosen experts work.
    """

    def __init__(
        self,
        scope: Scope,
        make_expert: Callable[..., MLP] = MLP,
        *,
        router: Router | None = None,
        shared: str = "shared_experts",
        shared_gate: str | None = None,
        latent: tuple[str, str] = ("fc1_latent_proj", "fc2_latent_proj"),
    ) -> None:
        config = scope.config.experts
        assert config
        self.config = config
        self.layout = scope.layout
        shares = self.layout.shares("experts")
        if config.count % shares:
            raise StartupError(
                f"{config.count} experts cannot be shared evenly among {shares} devices. "
                "Leave enable_expert_parallel out, or change tensor_parallel_size."
            )
        self.num_held = config.count // shares
        self.router = router or Router(scope)
        each = replace(scope / "experts.{expert}", experts=config.count)
        self.experts = make_expert(each, size=config.intermediate_size, width=config.latent_size)
        self.latent = _Latent(scope, *latent, config.latent_size) if config.latent_size else None
        self.shared = make_expert(scope / shared, size=config.shared_size) if config.shared_size else None
        self.shared_gate = (
            Linear(scope, [Part.whole(shared_gate, 1)], (None, None), keep_unquantised=True) if shared_gate else None
        )

    def __call__(self, hidden: Hidden, entry: Entry, batch: Batch) -> Hidden:
        """A partial sum."""
        rowwise = self.layout.backend.rowwise
        routes = self.router(hidden, entry, batch)
        if self.latent:
            narrow = self.latent.into.fused(hidden, entry, batch.rows)
            mixed = self.latent.out_of.fused(self.follow(routes, narrow, entry, batch), entry, batch.rows)
        else:
            mixed = self.follow(routes, hidden, entry, batch)
        if not self.shared:
            return mixed
        shared = self.shared(hidden, entry, batch)
        if self.shared_gate:
            gate = rowwise.activate("sigmoid", self.shared_gate.fused(hidden, entry, batch.rows))
            shared = rowwise.weighted_sum(shared[:, None], gate)
        return mixed + shared

    def follow(self, routes: Routes, hidden: Hidden, entry: Entry, batch: Batch) -> Hidden:
        """The weighted outputs of each token's chosen experts, as a partial sum."""
        config = self.config
        chosen = routes.experts - self.layout.share_index("experts") * self.num_held
        is_held = (chosen >= 0) & (chosen < self.num_held) & batch.is_real[:, None]

        experts_in_use = config.count * (1 - (1 - config.active / config.count) ** len(hidden))
        height = self.layout.backend.matmul.tile_height(chosen.size / experts_in_use)
        rows, tiles = _arrange(jnp.where(is_held, chosen, self.num_held).ravel(), self.num_held, height)
        sources = jnp.zeros(len(tiles.matrices) * height, jnp.int32)
        sources = sources.at[rows].set(jnp.arange(chosen.size) // config.active, mode="drop")
        inputs = hidden.astype(self.layout.operand_dtype).at[sources.reshape(-1, height)].get(mode="clip")
        outputs = self.experts(inputs, replace(tiles, matrices=entry * self.num_held + tiles.matrices))
        outputs = outputs.reshape(len(sources), -1).at[rows.reshape(chosen.shape)].get(mode="clip")
        return self.layout.backend.rowwise.weighted_sum(jnp.where(is_held[..., None], outputs, 0), routes.weights)


class _Latent(nnx.Module):
    """Every device holds both projections whole. They have no bias, so a partial sum stays one."""

    def __init__(self, scope: Scope, into: str, out_of: str, size: int) -> None:
        self.into = Linear(scope, [Part.whole(into, size)], (None, None))
        outputs = Part.whole(out_of, scope.config.hidden_size)
        self.out_of = Linear(scope, [outputs], (None, None), inputs=Part.whole("", size))


def _arrange(experts: Int[Array, " choices"], count: int, height: int) -> tuple[Int[Array, " choices"], RowTiles]:
    """Find each choice's row, and each tile's expert. A choice of expert `count` gets a row past the end."""
    choices = len(experts)
    most_in_use = min(count, choices)
    num_tiles = most_in_use + (choices - most_in_use) // height
    sizes = jnp.zeros(count + 1, jnp.int32).at[experts].add(1)
    tile_counts = -(-sizes[:count] // height)
    tile_ends = jnp.cumsum(tile_counts)
    first_rows = jnp.append(tile_ends - tile_counts, num_tiles) * height
    ordered, order = lax.sort_key_val(experts, jnp.arange(choices))
    rows = jnp.arange(choices) + (first_rows - (jnp.cumsum(sizes) - sizes))[ordered]
    owners = jnp.minimum((jnp.arange(num_tiles)[:, None] >= tile_ends).sum(-1), count - 1)
    return jnp.zeros_like(rows).at[order].set(rows), RowTiles(matrices=owners, num_used=tile_ends[-1])
