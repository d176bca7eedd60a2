"""The gated delta net: linear attention, whose memory of a sequence is a state of fixed size."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxserve.errors import StartupError
from jaxserve.models.batch import Batch
from jaxserve.models.caches import LayerCache
from jaxserve.models.layers.basic import Hidden, RMSNorm
from jaxserve.models.layers.block import Mixer
from jaxserve.models.layers.linear import Linear
from jaxserve.models.layers.matrix_state import MatrixStateSpec
from jaxserve.models.sharding import spread
from jaxserve.models.weights import Entry, Part, Scope, Vector
from jaxserve.pallas_kernels.recurrence.tiles import Tokens
from jaxserve.pallas_kernels.recurrence.xla import RecurrentState


@dataclass(frozen=True, kw_only=True)
class DeltaNetConfig(MatrixStateSpec):
    """The sizes of a delta net, and so of its state."""

    def __post_init__(self) -> None:
        if self.num_value_heads % self.num_key_heads or self.conv_width < 2:
            raise StartupError(f"The linear_* settings in config.json do not fit together: {self}.")


class GatedDeltaNet(Mixer):
    """If `by_key_head`, the checkpoint has two projections, whose rows are grouped by key head. Else it has four."""

    cache_spec: DeltaNetConfig

    def __init__(self, scope: Scope, config: DeltaNetConfig, *, by_key_head: bool) -> None:
        self.cache_spec = config
        heads = config.num_value_heads
        key_dim = config.key_dim
        value_dim = config.value_dim
        values, keys = scope.layout.place_heads(heads, config.num_key_heads)
        key_rows = config.num_key_heads * key_dim
        value_rows = heads * value_dim
        group = heads // config.num_key_heads
        channels = [spread(keys, key_dim, start=start) for start in (0, key_rows)]
        channels.append(spread(values, value_dim, start=2 * key_rows))
        num_channels = 2 * key_rows + value_rows
        if by_key_head:
            stride = 2 * key_dim + 2 * group * value_dim

            def rows_of_values(size: int, stride: int, start: int) -> np.ndarray:
                firsts = np.where(values < 0, -1, values // group * stride + values % group * size)
                return spread(firsts, size, stride=1, start=start)

            rows = [spread(keys, key_dim, stride=stride, start=start) for start in (0, key_dim)]
            rows += [rows_of_values(value_dim, stride, 2 * key_dim + start) for start in (0, group * value_dim)]
            wide = [Part("in_proj_qkvz", num_channels + value_rows, some) for some in rows]
            narrow = [Part("in_proj_ba", 2 * heads, rows_of_values(1, 2 * group, start)) for start in (0, group)]
        else:
            wide = [Part("in_proj_qkv", num_channels, some) for some in channels]
            wide.append(Part("in_proj_z", value_rows, spread(values, value_dim)))
            narrow = [Part(name, heads, values) for name in ("in_proj_b", "in_proj_a")]
        self.rowwise = scope.layout.backend.rowwise
        self.wide = Linear(scope, wide, ("heads", None))
        self.narrow = Linear(scope, narrow, ("heads", None), keep_unquantised=True)
        taps = [Part("conv1d.weight", num_channels, some) for some in channels]
        self.taps = Vector(scope, taps, "heads", (1, config.conv_width))
        self.log_rates = Vector(scope, [Part("A_log", heads, values)], "heads")
        self.step_bias = Vector(scope, [Part("dt_bias", heads, values)], "heads")
        self.norm = RMSNorm(scope / "norm", value_dim)
        self.output = Linear.to_hidden(scope, "out_proj", Part("", value_rows, spread(values, value_dim)), "heads")

    def __call__(self, hidden: Hidden, entry: Entry, batch: Batch, cache: LayerCache) -> tuple[Hidden, RecurrentState]:
        tokens = len(hidden)
        config = self.cache_spec
        activate = self.rowwise.activate
        state = cache.arrays or RecurrentState(None, None)  # Training keeps none.
        *channels, gates = self.wide(hidden, entry, batch.rows)
        strengths, steps = self.narrow(hidden, entry, batch.rows)
        taps = self.taps[entry][:, 0].T
        mixed, recent = cache.kernel.convolve(jnp.concatenate(channels, -1), taps, state.recent, cache.depth)
        *queries_and_keys, values = jnp.split(activate("silu", mixed), self.wide.edges[:2], -1)
        values = values.reshape(tokens, -1, config.value_dim)
        queries, keys = (self._unit(part.reshape(tokens, -1, config.key_dim)) for part in queries_and_keys)
        inputs = Tokens(
            queries=queries * config.key_dim**-0.5,
            keys=keys,
            values=values,
            log_decays=-activate("exp", self.log_rates[entry]) * activate("softplus", steps + self.step_bias[entry]),
            strengths=activate("sigmoid", strengths),
        )
        outputs, matrices = cache.kernel.delta_rule(inputs, state.matrices, cache.depth)
        gated = self.norm(outputs, entry).reshape(tokens, -1) * activate("silu", gates)
        return self.output.fused(gated, entry, batch.rows), RecurrentState(matrices, recent)

    def _unit(self, vectors: Array) -> Array:
        size = vectors.shape[-1]
        return self.rowwise.norm(vectors, jnp.full(size, size**-0.5, jnp.float32), epsilon=1e-6 / size)
