"""Ragged paged attention for NVIDIA GPUs, on Pallas's Mosaic GPU backend. See docs/internals/gpu-attention.md."""

import math
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxserve.pallas_kernels.attention.batch import Pool, RaggedBatch
from jaxserve.pallas_kernels.attention.gpu_launches import attend_tiles
from jaxserve.pallas_kernels.attention.gpu_plan import Geometry, Work, plan_launches
from jaxserve.pallas_kernels.attention.gpu_softmax import LOG2_E, Scoring
from jaxserve.pallas_kernels.attention.gpu_tiles import HEAD_DIMS, Tiles
from jaxserve.pallas_kernels.attention.pool_types import FP8


def unsupported(
    *, dtype: DTypeLike, pool_dtype: DTypeLike | None = None, head_dim: int, page_size: int, compute_capability: int
) -> str | None:
    """Why the kernel cannot serve this configuration, or None if it can.

    `dtype` is that of the queries, and `pool_dtype` defaults to it. 86 stands for compute capability 8.6.
    """
    if compute_capability < 80:
        return f"The GPU attention kernel needs an sm_80 card or a later one, not sm_{compute_capability}."
    if jnp.dtype(dtype) not in (jnp.bfloat16, jnp.float16):
        return f"The GPU attention kernel takes bfloat16 or float16, not {jnp.dtype(dtype).name}."
    if pool_dtype is not None and jnp.dtype(pool_dtype) not in (jnp.dtype(dtype), FP8):
        return (
            f"With {jnp.dtype(dtype).name} queries, the GPU attention kernel takes a pool of that type or of FP8 "
            f"in uint8, not {jnp.dtype(pool_dtype).name}."
        )
    if head_dim not in HEAD_DIMS:
        return f"The GPU attention kernel takes heads of size {', '.join(map(str, HEAD_DIMS))}, not {head_dim}."
    if page_size not in (16, 32, 64):
        return f"The GPU attention kernel takes pages of 16, 32 or 64 tokens, not {page_size}."
    return None


def plan_work(
    batch: RaggedBatch,
    *,
    tokens: int,
    heads: int,
    kv_heads: int,
    head_dim: int,
    page_size: int,
    window: int | None = None,
    value_dim: int | None = None,
    tiles: Tiles,
) -> Work:
    """Plan a step once, for all the layers that share a window. Head counts are those of one device."""
    if heads % kv_heads:
        raise ValueError(f"{heads} query heads cannot be shared evenly between {kv_heads} KV heads.")
    if window is not None and window < 1:
        raise ValueError(f"A window holds at least 1 token, not {window}. Pass None for full attention.")
    shape = {"tokens": tokens, "heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "page_size": page_size}
    return plan_launches(batch, Geometry(**shape, window=window, value_dim=_summed(value_dim, head_dim)), tiles)


def _summed(value_dim: int | None, head_dim: int) -> int:
    """How many of a value's elements are summed. They are read from shared memory in whole pieces."""
    return head_dim if value_dim is None else min(value_dim + -value_dim % 64, head_dim)


def paged_attention(
    queries: Float[Array, "tokens heads head_dim"],
    pool: Pool,
    layer: Int[Array, ""],
    batch: RaggedBatch,
    *,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Float[Array, " heads"] | None = None,
    slot_offset: Int[Array, ""] | int = 0,
    value_dim: int | None = None,
    compute_capability: int,
    tiles: Tiles,
    work: Work | None = None,
    interpret: Any = None,
) -> Float[Array, "tokens heads value_dim"]:
    """Attend each token to itself and the earlier tokens of its own sequence. Padding tokens get zeros.

    The options are as in `xla.paged_attention`, and one plan serves any `softcap`, `sinks` and `slot_offset`.
    `compute_capability` must be that of the card that JAX lowers for: it selects TMA from 90 up and cp.async below.
    `work` is the result of `plan_work`, and brings its own tiles. `interpret` is passed on to Pallas.
    """
    tokens, heads, head_dim = queries.shape
    _, _, _, kv_heads, page_size, _ = pool.shape
    _check(queries, pool, compute_capability)
    shape = {"tokens": tokens, "heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "page_size": page_size}
    geometry = Geometry(**shape, window=window, value_dim=_summed(value_dim, head_dim))
    if work is None:
        work = plan_work(batch, **vars(geometry), tiles=tiles)
    elif work.geometry != geometry:
        raise ValueError(f"The work was planned for {work.geometry}, and this call has {geometry}. Plan it again.")

    # With the KV head outermost, a sequence's rows are contiguous. The padding keeps the last tile in bounds.
    rows = queries.reshape(tokens, kv_heads, -1, head_dim).swapaxes(0, 1).reshape(kv_heads, -1, head_dim)
    rows = jnp.pad(rows, ((0, 0), (0, max(launch.tile.rows for launch in work.launches)), (0, 0)))
    layer, slot_offset = jnp.asarray(layer, jnp.int32), jnp.asarray(slot_offset, jnp.int32)
    sinks = None if sinks is None else sinks.astype(jnp.float32).reshape(kv_heads, geometry.group) * LOG2_E
    scoring = Scoring(scale=scale, softcap=softcap, sinks=sinks)
    target = {"compute_capability": compute_capability, "interpret": interpret}
    result = jnp.zeros((tokens, heads, geometry.value_dim), queries.dtype)
    for launch in work.launches:
        tiled = attend_tiles(rows, pool, layer, batch.page_table, slot_offset, launch, work, scoring, **target)
        kv_head, member = jnp.divmod(jnp.arange(heads), geometry.group)
        picked = tiled.reshape(kv_heads, -1, geometry.value_dim)[kv_head, launch.result_rows[:, None] + member]
        result = jnp.where(launch.serves[:, None, None], picked, result)
    return result[..., :value_dim]


def _check(queries: Array, pool: Pool, compute_capability: int) -> None:
    *_, page_size, head_dim = pool.shape
    reason = unsupported(
        dtype=queries.dtype,
        pool_dtype=pool.dtype,
        head_dim=head_dim,
        page_size=page_size,
        compute_capability=compute_capability,
    )
    if reason is not None:
        raise ValueError(reason)
    if queries.shape[-1] != head_dim:
        raise ValueError(
            f"The queries have heads of size {queries.shape[-1]}, and the pool {head_dim}. They must agree."
        )
    if (vectors := math.prod(pool.shape[:-1])) >= 2**31:
        raise ValueError(f"The pool holds {vectors:,} keys and values, and the limit is 2^31. Use fewer pages.")
