"""The layers that families share. Each holds the weights of every layer of its kind, and takes a layer index.

Activations are float32 between matmuls, whatever the weights' type.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from jaxserve.models.config import ModelConfig
from jaxserve.models.rope import Rotation, rotate
from jaxserve.models.sharding import Layout
from jaxserve.models.weights import Source, Weight
from jaxserve.pallas_kernels import matmul_cpu
from jaxserve.pallas_kernels.attention import PagedAttention
from jaxserve.pallas_kernels.batch import Pool

type Hidden = Float[Array, "tokens hidden"]
type LayerIndex = Int[Array, ""]


class Linear(nnx.Module):
    """The one matmul of the models. `source` names modules, whose `.weight` is stored [outputs, inputs]."""

    def __init__(
        self, source: Source, axes: tuple[str, str], layout: Layout, *, layers: int | None = None, bias: bool = False
    ) -> None:
        matrices = {f"{name}.weight": shape for name, shape in source.tensors.items()}
        vectors = {f"{name}.bias": shape[:1] for name, shape in source.tensors.items()}
        bias_source = Source(vectors, 0, source.order if source.axis == 0 else None)
        self.weight = Weight(Source(matrices, source.axis, source.order), axes, layout, layers)
        self.bias = Weight(bias_source, axes[:1], layout, layers) if bias else None
        self.dtype, self.on_cpu = layout.dtype, layout.on_cpu
        # Across GPUs, partial sums travel in the weights' type, which halves the traffic.
        self.result_dtype = layout.dtype if source.axis == 1 and not layout.on_cpu else jnp.float32

    def __call__(
        self, inputs: Float[Array, "rows inputs"], layer: LayerIndex | None = None
    ) -> Float[Array, "rows outputs"]:
        precision = lax.Precision.HIGHEST if self.dtype == jnp.float32 else None

        def multiply(weight: Array) -> Array:
            if self.on_cpu:
                return matmul_cpu.multiply(inputs, weight)
            return lax.dot_general(
                inputs.astype(self.dtype), weight, (((1,), (1,)), ((), ())), precision, self.result_dtype
            )

        outputs = self.weight.apply(multiply, layer).astype(jnp.float32)
        return outputs if self.bias is None else outputs + self.bias.at(layer)


class Vocabulary(Linear):
    """One row for each token: an embedding, an output head, or both."""

    def __init__(self, name: str, config: ModelConfig, layout: Layout) -> None:
        source = Source({name: (config.vocab_size, config.hidden_size)}, 0, layout.split_evenly(config.vocab_size))
        super().__init__(source, ("vocab", "hidden"), layout)
        self.size = config.vocab_size

    def embed(self, token_ids: Int[Array, " tokens"]) -> Hidden:
        return self.weight.at().at[token_ids].get(mode="clip").astype(jnp.float32)

    def logits(self, hidden: Hidden) -> Float[Array, "tokens vocab"]:
        return self(hidden)[:, : self.size]


class RMSNorm(nnx.Module):
    def __init__(self, name: str, config: ModelConfig, layout: Layout, *, layers: int | None = None) -> None:
        self.scale = Weight(Source({f"{name}.weight": (config.hidden_size,)}), ("hidden",), layout, layers)
        self.epsilon = config.norm_epsilon

    def __call__(self, hidden: Hidden, layer: LayerIndex | None = None) -> Hidden:
        return hidden * lax.rsqrt(jnp.mean(hidden * hidden, -1, keepdims=True) + self.epsilon) * self.scale.at(layer)


def _shift(indices: np.ndarray, by: int) -> np.ndarray:
    return np.where(indices < 0, -1, indices + by)


class GatedMLP(nnx.Module):
    """The gate and up projections are one matmul, whose rows are ordered [device, gate or up, share]."""

    def __init__(self, *, gate: str, up: str, down: str, config: ModelConfig, layout: Layout) -> None:
        inner, hidden = config.intermediate_size, config.hidden_size
        shares = layout.split_evenly(inner)
        fused = Source({gate: (inner, hidden), up: (inner, hidden)}, 0, np.stack([shares, _shift(shares, inner)], 1))
        layers, bias = config.num_layers, config.mlp_bias
        self.gate_up = Linear(fused, ("mlp", "hidden"), layout, layers=layers, bias=bias)
        self.down = Linear(
            Source({down: (hidden, inner)}, 1, shares), ("hidden", "mlp"), layout, layers=layers, bias=bias
        )
        self.devices = layout.mesh.size

    def __call__(self, hidden: Hidden, layer: LayerIndex) -> Hidden:
        both = self.gate_up(hidden, layer).reshape(len(hidden), self.devices, 2, -1)
        return self.down((jax.nn.silu(both[:, :, 0]) * both[:, :, 1]).reshape(len(hidden), -1), layer)


class SelfAttention(nnx.Module):
    """Queries, keys and values are one matmul, whose rows are ordered [kv_head, its queries + key + value]."""

    def __init__(self, *, query: str, key: str, value: str, output: str, config: ModelConfig, layout: Layout) -> None:
        hidden, head_dim, heads, kv_heads = config.hidden_size, config.head_dim, config.num_heads, config.num_kv_heads
        queries, keys = layout.place_heads(heads, kv_heads)

        def rows_of(head_indices: np.ndarray) -> np.ndarray:
            return np.where(head_indices[..., None] < 0, -1, head_indices[..., None] * head_dim + np.arange(head_dim))

        kv_shape = (kv_heads * head_dim, hidden)
        order = np.column_stack([queries, _shift(keys, heads), _shift(keys, heads + kv_heads)])
        fused = Source({query: (heads * head_dim, hidden), key: kv_shape, value: kv_shape}, 0, rows_of(order))
        merged = Source({output: (hidden, heads * head_dim)}, 1, rows_of(queries))
        layers, bias = config.num_layers, config.attention_bias
        self.qkv = Linear(fused, ("heads", "hidden"), layout, layers=layers, bias=bias)
        self.output = Linear(merged, ("hidden", "heads"), layout, layers=layers, bias=bias)
        self.num_kv_heads, self.group = queries.shape
        self.head_dim = head_dim

    def __call__(
        self, hidden: Hidden, layer: LayerIndex, rotation: Rotation, attend: PagedAttention, pool: Pool
    ) -> tuple[Hidden, Pool]:
        tokens = len(hidden)
        heads = self.qkv(hidden, layer).reshape(tokens, self.num_kv_heads, self.group + 2, self.head_dim)
        queries = rotate(heads[:, :, :-2].reshape(tokens, -1, self.head_dim), rotation)
        keys_and_values = jnp.stack([rotate(heads[:, :, -2], rotation), heads[:, :, -1]], axis=1)
        attended, pool = attend(queries, keys_and_values, pool, layer)
        return self.output(attended.reshape(tokens, -1), layer), pool
