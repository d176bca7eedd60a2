"""LoRA beside a linear layer: a few slots for adapters, of which each token takes one or none."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from jaxserve.files.adapter_files import Update, short_name
from jaxserve.models.batch import Rows
from jaxserve.models.sharding import own_row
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

    def __call__(self, inputs: Float[Array, "tokens inputs"], entry: Entry, rows: Rows) -> Array:
        """What to add to the outputs."""
        assert rows.adapters is not None
        layout = self.source.scope.layout
        parts = [(self.modules.index(part.name), part.rows.shape[1]) for part in self.source.parts]
        down, up = self.down.get_value(), self.up.get_value()
        return layout.backend.rowwise.low_rank(
            inputs.astype(layout.operand_dtype), down, up, entry, rows.adapters, parts
        )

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


class TrainedLowRank(nnx.Module):
    """The one adapter that a trainer changes. It has PEFT's shapes, in float32, and every device holds all of it."""

    def __init__(
        self, source: Source, columns: np.ndarray, *, modules: set[str], rank: int, scale: float, rngs: nnx.Rngs
    ) -> None:
        """`columns` are the inputs that each device is given, and `modules` names the parts to adapt."""
        layers, inputs, everywhere = len(source.scope.layers), int(columns.max()) + 1, source.scope.layout.sharding()
        self.source, self.inputs, self.scale = source, Source(source.scope, [Part("", inputs, columns)]), scale
        sizes, bound = {part.name: part.size for part in source.parts if part.name in modules}, inputs**-0.5

        def weight(values: Array) -> nnx.LoRAParam:
            return nnx.LoRAParam(jax.device_put(values, everywhere), logical_axes=())

        shape = layers, rank, inputs
        self.down = nnx.Dict({name: weight(rngs.uniform(shape, jnp.float32, -bound, bound)) for name in sizes})
        self.up = nnx.Dict({name: weight(jnp.zeros((layers, size, rank), jnp.float32)) for name, size in sizes.items()})

    def __call__(self, inputs: Float[Array, "tokens inputs"], entry: Entry, rows: Rows) -> Array:
        """What to add to the outputs."""

        def own(matrix: Array, rows: np.ndarray) -> Array:
            return matrix.at[own_row(rows)].get(mode="fill", fill_value=0, wrap_negative_indices=False)

        columns = self.inputs.parts[0].rows
        narrow = {name: inputs @ own(down.get_value()[entry].T, columns) for name, down in self.down.items()}
        by_part = [
            narrow[part.name] * self.scale @ own(self.up[part.name].get_value()[entry], part.rows).T
            if part.name in narrow
            else jnp.zeros((len(inputs), part.rows.shape[1]))
            for part in self.source.parts
        ]
        return jnp.concatenate(by_part, -1)

    def pairs(self) -> dict[str, Update]:
        """By the modules' full names, and without the scale."""
        return {
            self.source.scope.resolve(name, (entry,)): Update(down, up)
            for name in self.down
            for entry, (down, up) in enumerate(zip(np.asarray(self.down[name]), np.asarray(self.up[name]), strict=True))
        }
