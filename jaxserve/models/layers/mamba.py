"""Mamba2, as Nemotron-H has it. pallas_kernels/recurrence/mamba.py gives the paper's names for what is here."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxserve.errors import StartupError
from jaxserve.models.batch import Batch
from jaxserve.models.caches import LayerCache
from jaxserve.models.layers.basic import Hidden
from jaxserve.models.layers.block import Mixer
from jaxserve.models.layers.linear import Linear
from jaxserve.models.layers.matrix_state import MatrixStateSpec
from jaxserve.models.sharding import spread
from jaxserve.models.weights import Entry, Part, Scope, Vector
from jaxserve.pallas_kernels.recurrence.tiles import Tokens
from jaxserve.pallas_kernels.recurrence.xla import RecurrentState


@dataclass(frozen=True, kw_only=True)
class MambaConfig(MatrixStateSpec):
    """Its key heads are the groups, and its `key_dim` is the size of the state."""

    has_bias: bool
    has_conv_bias: bool
    step_limits: tuple[float, float]

    def __post_init__(self) -> None:
        if self.num_value_heads % self.num_key_heads:
            raise StartupError(
                f"config.json has {self.num_value_heads} Mamba heads, which {self.num_key_heads} groups do not divide."
            )
        if self.conv_width < 2:
            raise StartupError(f"In config.json, conv_kernel is {self.conv_width}, and must be at least 2.")


class Mamba(Mixer):
    """The rows of the checkpoint's one projection are: gates | values | keys | queries | steps."""

    cache_spec: MambaConfig

    def __init__(self, scope: Scope, config: MambaConfig) -> None:
        self.cache_spec = config
        self.layout = scope.layout
        self.epsilon = scope.config.norm_epsilon
        num_heads = config.num_value_heads
        heads, groups = scope.layout.place_heads(num_heads, config.num_key_heads)
        value_rows = num_heads * config.value_dim
        key_rows = config.num_key_heads * config.key_dim
        num_channels = value_rows + 2 * key_rows
        own_values = spread(heads, config.value_dim)

        def channels(name: str, size: int, start: int = 0) -> list[Part]:
            return [
                Part(name, size, spread(heads, config.value_dim, start=start)),
                Part(name, size, spread(groups, config.key_dim, start=start + value_rows)),
                Part(name, size, spread(groups, config.key_dim, start=start + value_rows + key_rows)),
            ]

        size = value_rows + num_channels + num_heads
        gates = Part("in_proj", size, own_values)
        steps = Part("in_proj", size, spread(heads, 1, start=value_rows + num_channels))
        parts = [gates, *channels("in_proj", size, value_rows), steps]
        self.input = Linear(scope, parts, ("heads", None), bias=config.has_bias)
        self.taps = Vector(scope, channels("conv1d.weight", num_channels), "heads", (1, config.conv_width))
        self.conv_bias = Vector(scope, channels("conv1d.bias", num_channels), "heads") if config.has_conv_bias else None
        self.log_rates = Vector(scope, [Part("A_log", num_heads, heads)], "heads")
        self.step_bias = Vector(scope, [Part("dt_bias", num_heads, heads)], "heads")
        self.skips = Vector(scope, [Part("D", num_heads, heads)], "heads")
        self.norm_scale = Vector(scope, [Part("norm.weight", value_rows, own_values)], "heads")
        inputs = Part("", value_rows, own_values)
        self.output = Linear.to_hidden(scope, "out_proj", inputs, "heads", bias=config.has_bias)
        self.groups_per_device = groups.shape[1]
        self.devices_per_group = int((groups == 0).sum())

    def __call__(self, hidden: Hidden, entry: Entry, batch: Batch, cache: LayerCache) -> tuple[Hidden, RecurrentState]:
        num_tokens = len(hidden)
        config = self.cache_spec
        activate = self.layout.backend.rowwise.activate
        state = cache.arrays or RecurrentState(None, None)  # Training keeps none.
        gates, *channels, steps = self.input(hidden, entry, batch.rows)

        taps = self.taps[entry][:, 0].T
        mixed, recent = cache.kernel.convolve(jnp.concatenate(channels, -1), taps, state.recent, cache.depth)
        if self.conv_bias:
            mixed += self.conv_bias[entry]
        values, keys_and_queries = jnp.split(activate("silu", mixed), [gates.shape[1]], -1)
        keys, queries = jnp.split(keys_and_queries.reshape(num_tokens, -1, config.key_dim), 2, 1)

        steps = jnp.clip(activate("softplus", steps + self.step_bias[entry]), *config.step_limits)
        tokens = Tokens(
            queries=queries,
            keys=keys,
            values=values.reshape(num_tokens, -1, config.value_dim),
            log_decays=-activate("exp", self.log_rates[entry]) * steps,
            strengths=steps,
        )
        outputs, matrices = cache.kernel.mamba(tokens, self.skips[entry], state.matrices, cache.depth)

        gated = outputs.reshape(num_tokens, -1) * activate("silu", gates)
        normed = self._norm_each_group(gated) * self.norm_scale[entry]
        return self.output.fused(normed, entry, batch.rows), RecurrentState(matrices, recent)

    def _norm_each_group(self, share: Float[Array, "tokens share"]) -> Float[Array, "tokens share"]:
        if self.devices_per_group == 1:
            return self._norm(share.reshape(len(share), self.groups_per_device, -1)).reshape(share.shape)
        # With more devices than groups, each needs its neighbours' heads too.
        width = share.shape[1]
        group_width = self.devices_per_group * width
        group, place = divmod(self.layout.share_index("heads"), self.devices_per_group)
        whole = lax.dynamic_slice_in_dim(self.layout.gather(share, "heads"), group * group_width, group_width, 1)
        return lax.dynamic_slice_in_dim(self._norm(whole), place * width, width, 1)

    def _norm(self, groups: Array) -> Array:
        """A group may be padded with zeros, which must not count towards its mean."""
        config = self.cache_spec
        width = groups.shape[-1]
        real_part = config.num_value_heads // config.num_key_heads * config.value_dim / width
        scale = jnp.full(width, math.sqrt(real_part), jnp.float32)
        return self.layout.backend.rowwise.norm(groups, scale, epsilon=self.epsilon * real_part)
