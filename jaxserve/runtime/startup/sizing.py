"""Choose the static sizes: buckets, slots, the pool and the context limit."""

import logging
import math
from dataclasses import replace
from typing import Any

import jax

from jaxserve.config import EngineArgs
from jaxserve.config.engine import AS_MUCH_AS_FITS
from jaxserve.config.machine import host_memory
from jaxserve.errors import StartupError
from jaxserve.models.decoder import Decoder
from jaxserve.models.flops import Flops, weights_of
from jaxserve.runtime.cache.page_store import TRANSIT_BYTES
from jaxserve.runtime.drafting.drafts import Speculation
from jaxserve.runtime.execution.sampler import XLA_VARIANTS
from jaxserve.runtime.execution.shapes import Shapes
from jaxserve.runtime.scheduling.buckets import Ladder
from jaxserve.runtime.scheduling.limits import Limits

logger = logging.getLogger(__name__)

GIB = 1 << 30
CPU_POOL_BYTES = 2 * GIB


def initial_shapes(args: EngineArgs, model: Decoder, memory: int | None = None) -> Shapes:
    """Everything but the pool's size, which stands at one page. `memory` is what a GPU may use."""
    config, defaults = model.config, model.layout.backend.defaults
    if args.asked_context and args.asked_context > config.context_length:
        raise StartupError(
            f"max_model_len is {args.max_model_len:,} and the model's context is {config.context_length:,}. Lower it."
        )
    slots = args.max_num_seqs or _default_slots(model, memory)
    budget = args.max_num_batched_tokens or defaults.step_tokens
    # Scoring a prompt takes a row of logits for each token, so even a few slots get a fair number of rows.
    rows = min(max(slots, 32), budget)
    smallest, halves_from = defaults.smallest_bucket, defaults.halves_from
    flops = Flops.of(model)
    limits = Limits(
        num_pages=1,
        page_size=args.block_size,
        num_slots=slots,
        token_buckets=Ladder.up_to(budget, smallest=smallest, halves_from=halves_from),
        row_buckets=Ladder.up_to(rows, smallest=smallest, halves_from=max(halves_from, 64)),
        tolerated_padding=defaults.tolerated_padding,
        tokens_per_weight_read=defaults.tokens_per_weight_read,
        prefix_caching=args.enable_prefix_caching,
        # Attention runs at about half the speed of a matmul.
        keys_per_token=flops.flops_per_token / flops.flops_per_pair / 2 if flops.flops_per_pair else math.inf,
        windows=model.cache_layout.windows,
        num_snapshots=_snapshots_for(slots) if model.cache_layout.num_recurrent_layers else 0,
        has_store=args.swap_space != 0,
        num_adapter_slots=model.layout.adapter_slots,
        speculation=Speculation.of(
            args.speculative_config, room=2 * defaults.tolerated_padding, waits_when_alone=defaults.has_host_memory
        ),
    )
    max_model_len = args.asked_context or config.context_length
    return Shapes(
        limits=limits,
        max_model_len=max_model_len,
        max_alternatives=min(args.max_logprobs, config.vocab_size),
        has_two_ropes=bool(config.rope and config.rope.short_context),
        sampler_variants=("native",) if model.layout.backend.sampler else XLA_VARIANTS,
    )


def making_room_for(draft: Decoder, shapes: Shapes, *, is_mtp_head: bool) -> Shapes:
    """The target's shapes, with what a drafting model needs of it and of the scheduler."""
    limits, settings = shapes.limits, shapes.limits.speculation
    assert settings
    if is_mtp_head:
        return replace(shapes, hidden_cells=limits.num_slots * settings.ring_size + limits.token_buckets.sizes[-1])
    if draft.cache_layout.num_recurrent_layers:
        return replace(shapes, limits=replace(limits, num_snapshots=_snapshots_for(limits.num_slots)))
    return shapes


def for_the_draft(shapes: Shapes) -> Shapes:
    limits, rows = shapes.limits, shapes.limits.row_buckets
    assert limits.speculation
    most_rows = rows.fit(min(limits.speculation.room // 2, limits.num_slots, rows.sizes[-1]))
    rows = Ladder(tuple(size for size in rows.sizes if size <= most_rows))
    return replace(
        shapes,
        limits=replace(limits, windows=(None,), row_buckets=rows, num_adapter_slots=0, tower=None),
        max_alternatives=0,
        sampler_variants=tuple(variant for variant in shapes.sampler_variants if variant != "full"),
        is_draft=True,
        position_offset=int(shapes.hidden_cells > 0),
    )


def _snapshots_for(slots: int) -> int:
    return max(slots // 4, 4)


def _default_slots(model: Decoder, memory: int | None) -> int:
    """Fewer than usual if their recurrent state and their logits would crowd out the pool."""
    devices = model.layout.mesh.size
    state = bytes_per_device(model.cache_layout.declare_recurrent(model.layout, slots=1))
    defaults = model.layout.backend.defaults
    slots, logits, room = defaults.most_sequences, 0, math.inf
    if defaults.has_host_memory:
        room = CPU_POOL_BYTES / devices
    elif memory is not None:
        logits = model.config.vocab_size * (8 + 2 * sampler_bytes_per_logit(devices))
        room = (memory - bytes_per_device(weights_of(model))) / 3
    while slots > 8 and (slots + _snapshots_for(slots)) * state + slots * logits > room:
        slots //= 2
    return slots


def sampler_bytes_per_logit(devices: int) -> int:
    """About what XLA's temporaries come to on a GPU."""
    return 24 if devices > 1 else 16


def with_pool(shapes: Shapes, args: EngineArgs, *, page_bytes: int, default_bytes: int) -> Shapes:
    """Size the pool, which must let one sequence reach the context limit alone, unless max_model_len is auto."""
    num_pages = args.num_gpu_blocks_override or (args.kv_cache_memory_bytes or default_bytes) // page_bytes
    if args.swap_space and not page_bytes * args.tensor_parallel_size <= args.swap_space * GIB < host_memory():
        raise StartupError(
            f"swap_space is {args.swap_space:g} GiB. It must hold a page, and be less than this machine's "
            f"{host_memory() / GIB:.1f} GiB."
        )
    limits = replace(shapes.limits, num_pages=num_pages)
    capacity = limits.longest_sequence(shapes.max_model_len)
    if capacity < shapes.max_model_len:
        problem = (
            f"The pool holds {capacity:,} tokens ({num_pages * page_bytes / GIB:.2f} GiB a device), "
            f"fewer than a context of {shapes.max_model_len:,}."
        )
        remedy = "raise gpu_memory_utilization, tensor_parallel_size or kv_cache_memory_bytes"
        if args.max_model_len != AS_MUCH_AS_FITS or not capacity:
            raise StartupError(f"{problem} Pass --max-model-len auto to take what fits, or {remedy}.")
        logger.info("%s max_model_len is now %s; for more, %s.", problem, f"{capacity:,}", remedy)
    return replace(shapes, limits=limits, max_model_len=capacity)


def bytes_per_device(arrays: Any) -> int:
    leaves = jax.tree.leaves(arrays)
    return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in leaves)


def total_bytes(arrays: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(arrays))


def working_bytes(largest_programs: list[jax.stages.Compiled]) -> int:
    """What steps need on a GPU beside what is resident. The sampler's share covers logprobs for every row."""
    analyses = [analysis for program in largest_programs if (analysis := program.memory_analysis())]
    # Two steps are in flight at once, and libraries and fragmentation take a little more.
    return 2 * sum(a.temp_size_in_bytes + a.output_size_in_bytes - a.alias_size_in_bytes for a in analyses) + GIB // 4


def transit_bytes(limits: Limits) -> int:
    """What copies to the store take of a GPU."""
    return TRANSIT_BYTES * (2 if limits.num_snapshots else 1) if limits.has_store else 0


def spare_bytes(limit: int, taken: int) -> int:
    """What is left for the pool. It is rounded, so that the next start finds the same programs cached."""
    return max(limit - taken - (limit - taken) % (GIB // 16), 0)
