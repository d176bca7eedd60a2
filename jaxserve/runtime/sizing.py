"""Choose the static sizes: buckets, slots, the pool and the context limit."""

import logging
import math
from dataclasses import replace
from typing import Any

import jax

from jaxserve.config import EngineArgs
from jaxserve.errors import StartupError
from jaxserve.models.config import ModelConfig
from jaxserve.runtime.buckets import Ladder
from jaxserve.runtime.programs import Shapes
from jaxserve.runtime.sampler import GPU_VARIANTS
from jaxserve.runtime.scheduler import Limits

logger = logging.getLogger(__name__)

GIB = 1 << 30
CPU_POOL_BYTES = 2 * GIB


def initial_shapes(args: EngineArgs, config: ModelConfig, *, on_cpu: bool) -> Shapes:
    """Everything but the pool's size, which stands at one page."""
    if args.max_model_len and args.max_model_len > config.context_length:
        raise StartupError(
            f"max_model_len is {args.max_model_len:,} and the model's context is {config.context_length:,}. Lower it."
        )
    slots = args.max_num_seqs or (64 if on_cpu else 256)
    budget = args.max_num_batched_tokens or (512 if on_cpu else 4096)
    # Scoring a prompt takes a row of logits for each token, so even a few slots get a fair number of rows.
    rows = min(max(slots, 32), budget)
    # A GPU computes 8 rows in the time of 1, and a small batch in the time that it takes to read the weights.
    smallest, halves_from, tolerated_padding = (1, 8, 8) if on_cpu else (8, 128, 64)
    limits = Limits(
        num_pages=1,
        page_size=args.block_size,
        num_slots=slots,
        token_buckets=Ladder.up_to(budget, smallest=smallest, halves_from=halves_from),
        row_buckets=Ladder.up_to(rows, smallest=smallest, halves_from=max(halves_from, 64)),
        tolerated_padding=tolerated_padding,
        prefix_caching=args.enable_prefix_caching,
        keys_per_token=_keys_per_token(config),
    )
    max_model_len = args.max_model_len or config.context_length
    return Shapes(
        limits=limits,
        max_model_len=max_model_len,
        max_alternatives=min(args.max_logprobs, config.vocab_size),
        sampler_variants=("branching",) if on_cpu else GPU_VARIANTS,
    )


def _keys_per_token(config: ModelConfig) -> float:
    query_width, key_width = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
    weights = config.hidden_size * (2 * query_width + 2 * key_width + 3 * config.intermediate_size)
    return weights / (2 * query_width) / 2  # Attention runs at about half the speed of a matmul.


def with_pool(shapes: Shapes, args: EngineArgs, *, page_bytes: int, default_bytes: int) -> Shapes:
    """Size the pool, and lower the context limit to what one sequence can reach alone in it."""
    limits = shapes.limits
    num_pages = args.num_gpu_blocks_override or (args.kv_cache_memory_bytes or default_bytes) // page_bytes
    capacity = num_pages * limits.page_size
    if capacity < shapes.max_model_len:
        problem = (
            f"The pool holds {capacity:,} tokens ({num_pages * page_bytes / GIB:.2f} GiB a device), "
            f"fewer than a context of {shapes.max_model_len:,}."
        )
        remedy = "raise gpu_memory_utilization, tensor_parallel_size or kv_cache_memory_bytes"
        if args.max_model_len or not capacity:
            raise StartupError(f"{problem} Lower max_model_len, or {remedy}.")
        logger.warning("%s max_model_len is now %s; for more, %s.", problem, f"{capacity:,}", remedy)
    return replace(
        shapes, limits=replace(limits, num_pages=num_pages), max_model_len=min(shapes.max_model_len, capacity)
    )


def bytes_per_device(arrays: Any) -> int:
    leaves = jax.tree.leaves(arrays)
    return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in leaves)


def spare_bytes(limit: int, resident: int, largest_programs: list[jax.stages.Compiled]) -> int:
    """What is left for the pool on a GPU. The sampler's share already covers logprobs for every row."""
    analyses = [program.memory_analysis() for program in largest_programs]
    working = sum(a.temp_size_in_bytes + a.output_size_in_bytes - a.alias_size_in_bytes for a in analyses if a)
    # Two steps are in flight at once, and libraries and fragmentation take a little more.
    spare = limit - resident - 2 * working - GIB // 4
    return max(spare - spare % (GIB // 16), 0)  # Rounded, so that the next start finds the same programs cached.
