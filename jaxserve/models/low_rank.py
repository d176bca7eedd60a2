"""LoRA beside a linear layer: a few slots for adapters, of which each token takes one or none.

Every token meets every slot, and what it gets from the others is masked. At these ranks that costs less than sorting.
"""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from jaxserve.adapter_files import Update, short_name
from jaxserve.models.weights import Entry, Part, Scope, Source


class LowRank(nnx.Module):
    def __init__(self, scope: Scope, parts: list[Part], inputs: Part, axes: tuple[str | None, str | None]) -> None:
        layout = scope.layout
        self.source, self.inputs = Source(scope, parts), Source(scope, [inputs])
        self.modules = tuple(dict.fromkeys(part.name for part in parts))
        slots, rank = layout.adapter_slots, layout.adapter_rank
        self.down = scope.declare(
            (slots, len(self.modules) * rank, inputs.rows.size), layout.dtype, (None, None, axes[1])
        )
        self.up = scope.declare((slots, self.source.num_rows, rank), layout.dtype, (None, axes[0], None))
        self.chosen: Array | None = nnx.data(None)
        """Each token's slot, or -1. It is set for the step that is being traced."""

    def __call__(self, inputs: Float[Array, "tokens inputs"], entry: Entry) -> list[Array]:
        """What to add to each part's outputs."""
        assert self.chosen is not None
        dtype = self.source.scope.layout.operand_dtype
        down, up = (
            lax.dynamic_index_in_dim(stack.get_value(), entry, keepdims=False).astype(dtype)
            for stack in (self.down, self.up)
        )
        narrow = jnp.einsum("ti,sri->tsr", inputs.astype(dtype), down)
        narrow = jnp.where((self.chosen[:, None] == jnp.arange(len(down)))[..., None], narrow, 0)
        by_module = dict(zip(self.modules, jnp.split(narrow, len(self.modules), -1), strict=True))
        ups = jnp.split(up, np.cumsum([part.rows.shape[1] for part in self.source.parts])[:-1], 1)
        return [
            jnp.einsum("tsr,sor->to", by_module[part.name], some, preferred_element_type=jnp.float32)
            for part, some in zip(self.source.parts, ups, strict=True)
        ]

    def adaptable(self) -> dict[str, tuple[int, int]]:
        """Its modules' short names, outputs and inputs."""
        scope, [inputs] = self.source.scope, self.inputs.parts
        entries = range(len(scope.layers))
        return {self._name(part.name, n): (part.size, inputs.size) for part in self.source.parts for n in entries}

    def arrange(self, updates: Mapping[str, Update]) -> list[np.ndarray]:
        """One slot's `down` and `up`, each with an entry for every layer."""
        down, up = (np.zeros(np.delete(p.get_value().shape, 1), p.get_value().dtype) for p in (self.down, self.up))
        columns, rank, parts = self.inputs.parts[0].rows.ravel(), up.shape[-1], self.source.parts
        for entry in range(len(down)):
            ups = np.split(
                up[entry].reshape(len(parts[0].rows), -1, rank), np.cumsum([p.rows.shape[1] for p in parts]), 1
            )
            for part, target in zip(parts, ups, strict=False):
                if update := updates.get(self._name(part.name, entry)):
                    first, own_rank = self.modules.index(part.name) * rank, len(update.down)
                    down[entry, first : first + own_rank] = np.where(columns >= 0, update.down[:, columns], 0)
                    target[..., :own_rank] = np.where(part.rows[..., None] >= 0, update.up[part.rows], 0)
        return [down, up]

    def _name(self, module: str, entry: int) -> str:
        return short_name(self.source.scope.resolve(module, (entry,)))
