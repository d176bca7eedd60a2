"""The small operations between matmuls, each of which treats every row by itself, in plain XLA."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

type Activation = Literal["silu", "gelu", "gelu_tanh", "sigmoid", "tanh", "softplus", "exp"]
type Gate = Activation | Literal["clamped_swiglu"]

ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
    "sigmoid": jax.nn.sigmoid,
    "tanh": jnp.tanh,
    "softplus": jax.nn.softplus,
    "exp": jnp.exp,
}
_SWIGLU_LIMIT, _SWIGLU_SHARPNESS = 7.0, 1.702


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rotation:
    cos: Float[Array, "tokens 1 pairs"]
    sin: Float[Array, "tokens 1 pairs"]
    interleaved: bool = field(metadata={"static": True})


@dataclass(frozen=True, kw_only=True)
class XlaRowwise:
    def norm(
        self, inputs: Float[Array, "*rows size"], scale: Array, *, epsilon: float, subtracts_mean: bool = False
    ) -> Float[Array, "*rows size"]:
        """Divide each row by its root mean square."""
        if subtracts_mean:
            inputs -= inputs.mean(-1, keepdims=True)
        return inputs * lax.rsqrt(jnp.mean(inputs * inputs, -1, keepdims=True) + epsilon) * scale

    def layer_norm(
        self, inputs: Array, scale: Array, bias: Array, *, epsilon: float, residual: Array | None = None
    ) -> Array:
        """Any `residual` is added to the inputs first."""
        inputs = inputs if residual is None else residual + inputs
        return self.norm(inputs, scale, epsilon=epsilon, subtracts_mean=True) + bias

    def rope_angles(
        self, positions: Int[Array, " tokens"], frequencies: Float[Array, " pairs"], magnitude: float
    ) -> tuple[Float[Array, "tokens 1 pairs"], Float[Array, "tokens 1 pairs"]]:
        """Cosines and sines."""
        angles = positions[:, None, None] * frequencies
        return jnp.cos(angles) * magnitude, jnp.sin(angles) * magnitude

    def rotate(
        self, heads: Float[Array, "tokens heads head_dim"], rotation: Rotation
    ) -> Float[Array, "tokens heads head_dim"]:
        """Interleaved pairs come out in halves, which changes no product of a query and a key."""
        cos, sin = rotation.cos, rotation.sin
        turned, rest = jnp.split(heads, [2 * cos.shape[-1]], -1)
        first, second = (turned[..., 0::2], turned[..., 1::2]) if rotation.interleaved else jnp.split(turned, 2, -1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1)

    def activate(self, kind: Activation, inputs: Array) -> Array:
        return ACTIVATIONS[kind](inputs)

    def gate(self, kind: Gate, halves: Float[Array, "*rows 2*size"]) -> Float[Array, "*rows size"]:
        """The activation of each row's first half, times its second."""
        gate, up = jnp.split(halves, 2, -1)
        if kind != "clamped_swiglu":
            return ACTIVATIONS[kind](gate) * up
        gate = jnp.minimum(gate, _SWIGLU_LIMIT)
        return gate * jax.nn.sigmoid(_SWIGLU_SHARPNESS * gate) * (jnp.clip(up, -_SWIGLU_LIMIT, _SWIGLU_LIMIT) + 1)

    def route(
        self, logits: Float[Array, "tokens experts"], active: int, *, renormalised: bool
    ) -> tuple[Float[Array, "tokens active"], Int[Array, "tokens active"]]:
        """The weights of each token's best experts, and their numbers."""
        weights, chosen = lax.top_k(jax.nn.softmax(logits), active)
        return (weights / weights.sum(-1, keepdims=True) if renormalised else weights), chosen

    def weighted_sum(
        self, terms: Float[Array, "tokens count size"], weights: Float[Array, "tokens count"]
    ) -> Float[Array, "tokens size"]:
        return (terms * weights[..., None]).sum(1)

    def low_rank(
        self,
        inputs: Float[Array, "tokens inputs"],
        down: Float[Array, "stack slots modules*rank inputs"],
        up: Float[Array, "stack slots outputs rank"],
        entry: Int[Array, ""] | int,
        slots: Int[Array, " tokens"],
        parts: Sequence[tuple[int, int]],
    ) -> Float[Array, "tokens outputs"]:
        """What each token's adapter adds, or zeros for slot -1. Each part is a module and its number of outputs.

        Every token meets every slot, and what it gets from the others is masked. That costs less than sorting.
        """
        down, up = (lax.dynamic_index_in_dim(stack, entry, keepdims=False).astype(inputs.dtype) for stack in (down, up))
        narrow = jnp.einsum("ti,sri->tsr", inputs, down)
        narrow = jnp.where((slots[:, None] == jnp.arange(len(down)))[..., None], narrow, 0)
        by_module = jnp.split(narrow, narrow.shape[-1] // up.shape[-1], -1)
        by_part = jnp.split(up, list(accumulate(size for _, size in parts[:-1])), 1)
        outputs = [
            jnp.einsum("tsr,sor->to", by_module[module], some, preferred_element_type=jnp.float32)
            for (module, _), some in zip(parts, by_part, strict=True)
        ]
        return jnp.concatenate(outputs, -1)

    def sum_over_devices(self, partial: Array, axis_name: str) -> Array:
        return lax.psum(partial, axis_name)
