"""What a deployment will take of each device's memory, from its config alone, and what would make it fit."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from jaxserve.config.engine import AS_MUCH_AS_FITS
from jaxserve.errors import StartupError
from jaxserve.files.model_files import ModelFiles
from jaxserve.models.backend import GPU, Backend, DeviceDefaults
from jaxserve.models.flops import weights_of
from jaxserve.models.layers.linear import Matrices
from jaxserve.models.layers.mamba import MambaConfig
from jaxserve.models.sharding import TENSOR
from jaxserve.models.weights import find_modules
from jaxserve.pallas_kernels.attention.kernel import PallasAttention
from jaxserve.pallas_kernels.whole_attention_xla import KEYS_PER_TURN
from jaxserve.runtime.execution.shapes import Shapes
from jaxserve.runtime.startup import sizing
from jaxserve.runtime.startup.blueprint import Blueprint
from jaxserve.runtime.startup.served_models import LoadedModel, ServedModels
from jaxserve.runtime.startup.sizing import GIB

_SHORTEST_CONTEXT = 1024
"""If max_model_len is auto, a model fits if the pool holds this many tokens."""
_SHORTER_INPUTS = 4096
"""What is advised for a model that takes whole inputs, if its own context does not fit."""


@dataclass(frozen=True, kw_only=True)
class Machine:
    memory: int
    """Bytes of one GPU, or of the whole host if the devices are CPUs."""
    defaults: DeviceDefaults = GPU

    @property
    def is_host(self) -> bool:
        return self.defaults.has_host_memory


@dataclass(frozen=True, kw_only=True)
class Budget:
    """Bytes on each GPU, or on all the CPU devices together."""

    usable: int
    weights: int
    state: int
    """Recurrent state and its snapshots, page tables, the sampler's counts, and copies for the store."""
    working: int
    """An estimate. At start-up, the compiler's own figure takes its place."""
    compiling: int
    """For each program that is being compiled, before any of the above is taken."""
    tower_weights: int = 0
    tower_memory: int = 0
    """What pictures take of `weights`, and of `state`."""
    page_bytes: int = 0
    wanted_pool: int = 0
    shapes: Shapes
    """With the pool that the rest leaves room for, or that the options ask for."""

    @classmethod
    def of(cls, blueprint: Blueprint, machine: Machine) -> "Budget":
        args, devices = blueprint.args, blueprint.args.tensor_parallel_size
        mesh, backend = AbstractMesh((devices,), (TENSOR,)), Backend.of(machine.defaults)
        if not machine.is_host and args.attention_backend != "xla":  # It may need wider heads in the pool.
            backend = replace(backend, attention=PallasAttention(compute_capability=90))
        served = ServedModels(*(LoadedModel(each, each.build(mesh, backend)) for each in blueprint.with_draft))
        usable = machine.memory if machine.is_host else int(machine.memory * args.gpu_memory_utilization)
        programs = served.programs(shapes := served.initial_shapes(None if machine.is_host else usable))
        weights, page_bytes, state = (
            sizing.bytes_per_device(arrays) * (devices if machine.is_host else 1)
            for arrays in (served.weights, [each.cache.pool for each in programs], [each.state for each in programs])
        )
        state, working = state - page_bytes, _estimate_working_bytes(blueprint, shapes)
        if not machine.is_host:
            state += sizing.transit_bytes(shapes.limits)
        spare = sizing.spare_bytes(usable, weights + state + working)
        compiling = estimate_compile_bytes(served, shapes)
        tower = served.target.model.tower
        without_a_pool = cls(
            usable=usable,
            weights=weights,
            state=state,
            working=working,
            compiling=compiling,
            tower_weights=sizing.bytes_per_device(weights_of(tower)) if tower else 0,
            tower_memory=sizing.bytes_per_device(programs[0].cache.pictures),
            shapes=shapes,
        )
        if blueprint.pooler:
            return without_a_pool
        asked = args.kv_cache_memory_bytes and args.kv_cache_memory_bytes * (devices if machine.is_host else 1)
        pages = args.num_gpu_blocks_override or (asked or 0) // page_bytes
        context = shapes.max_model_len
        if args.max_model_len == AS_MUCH_AS_FITS:
            context = min(context, _SHORTEST_CONTEXT)
        return replace(
            without_a_pool,
            page_bytes=page_bytes,
            wanted_pool=(pages or shapes.limits.pages_for(context)) * page_bytes,
            shapes=replace(shapes, limits=replace(shapes.limits, num_pages=pages or spare // page_bytes)),
        )

    @property
    def needed(self) -> int:
        return self.weights + self.state + self.working + self.wanted_pool

    @property
    def longest_context(self) -> int:
        return self.shapes.limits.longest_sequence(self.shapes.max_model_len)

    @property
    def fits(self) -> bool:
        return self.needed <= self.usable


def _estimate_working_bytes(blueprint: Blueprint, shapes: Shapes) -> int:
    """In the terms of `sizing.working_bytes`. The tests hold it near the compiler's figure for real deployments."""
    config, limits, devices = blueprint.config, shapes.limits, blueprint.args.tensor_parallel_size
    tokens = limits.token_buckets.sizes[-1]
    per_token = 8 * config.intermediate_size // devices + 10 * config.hidden_size
    if experts := config.experts:
        per_token = experts.active * (8 * experts.intermediate_size // devices + 5 * config.hidden_size)
    if isinstance(mamba := config.mixer_config, MambaConfig):  # Its tiles are float32, with keys for each head.
        per_token += 4 * mamba.num_value_heads * (2 * mamba.key_dim + 3 * mamba.value_dim) // devices
    if blueprint.pooler:
        return 2 * _whole_input_bytes(blueprint, shapes, per_token) + GIB // 4
    logits = limits.row_buckets.sizes[-1] * config.vocab_size
    sampler = logits * sizing.sampler_bytes_per_logit(devices)
    return 2 * (tokens * per_token + sampler + _tower_bytes(blueprint, shapes)) + GIB // 4


def _tower_bytes(blueprint: Blueprint, shapes: Shapes) -> int:
    """For a slice's attention, which takes more than its MLP."""
    tower, limits = blueprint.config.tower, shapes.limits.tower
    if not (tower and limits):
        return 0
    heads = -(-tower.layers.num_heads // blueprint.args.tensor_parallel_size)
    per_patch = heads * (8 * KEYS_PER_TURN + 24 * tower.layers.head_dim) + 10 * tower.layers.hidden_size
    return limits.slices.sizes[-1] * tower.merge**2 * per_patch


def _whole_input_bytes(blueprint: Blueprint, shapes: Shapes, per_token: int) -> int:
    """XLA's attention holds a turn's scores and their weights for every token, but not while an MLP runs."""
    config, limits = blueprint.config, shapes.limits
    heads = -(-config.num_heads // blueprint.args.tensor_parallel_size)
    attention = heads * (8 * KEYS_PER_TURN + 24 * config.head_dim) + 10 * config.hidden_size
    has_logits = blueprint.pooler and blueprint.pooler.label_tokens
    logits = 8 * limits.num_slots * config.vocab_size if has_logits else 0
    return max(limits.token_buckets.sizes[-1] * max(per_token, attention), logits)


def estimate_compile_bytes(served: ServedModels, shapes: Shapes) -> int:
    """XLA times each matmul on operands of its own making, and one may be the whole stack that a layer is cut from."""
    stacks: list[Any] = list(served.weights)
    for member, programs in zip(served.models, served.programs(shapes), strict=True):
        stacks += map(weights_of, find_modules(member.model, Matrices))  # With their scales.
        stacks += jax.tree.leaves(programs.cache.recurrent)
    return max(map(sizing.bytes_per_device, stacks)) + _estimate_working_bytes(served.target.blueprint, shapes)


def refuse_unless_it_fits(blueprint: Blueprint, files: ModelFiles, machine: Machine) -> None:
    if (budget := Budget.of(blueprint, machine)).fits:
        return
    where = "of memory, and this machine has" if machine.is_host else "on each GPU, which may use"
    if machine.is_host and blueprint.args.data_parallel_size > 1:
        where = "of memory for each replica, whose share of this machine's is"
    raise StartupError(
        f"This model needs {budget.needed / GIB:.1f} GiB {where} {budget.usable / GIB:.1f} GiB: "
        f"{budget.weights / GIB:.1f} for weights, {budget.wanted_pool / GIB:.1f} for the KV cache and "
        f"{(budget.state + budget.working) / GIB:.1f} for state and working memory. {advise(blueprint, files, machine)}"
    )


def advise(blueprint: Blueprint, files: ModelFiles, machine: Machine) -> str:
    """Name the flags that would make a deployment fit: each alone, or failing that, together."""
    args = blueprint.args

    def fits(change: dict[str, Any]) -> bool:
        try:
            return Budget.of(Blueprint.read(replace(args, **change), files), machine).fits
        except StartupError:
            return False

    def flags(change: dict[str, Any]) -> str:
        return " ".join(f"--{name.replace('_', '-')} {value}".removesuffix(" True") for name, value in change.items())

    changes = list(_changes(blueprint, machine))
    working = [change for change in changes if fits(change)]
    together = {name: value for change in changes for name, value in change.items()}
    if not working and fits(together):
        for change in reversed(changes):
            fewer = {name: value for name, value in together.items() if name not in change}
            together = fewer if fits(fewer) else together
        working = [together]
    sizes = [] if machine.is_host else [2**n for n in range(1, 7) if 2**n > args.tensor_parallel_size]
    more = next((change for size in sizes if fits(change := {"tensor_parallel_size": size})), None)
    if not (options := [*filter(None, [more]), *working]):
        return "No flag would make it fit. Choose a smaller or a quantised checkpoint."
    return f"It would fit with {', or with '.join(map(flags, options))}."


def _changes(blueprint: Blueprint, machine: Machine) -> Iterator[dict[str, Any]]:
    """The least costly first."""
    args, budget = blueprint.args, Budget.of(blueprint, machine)
    spare = sizing.spare_bytes(budget.usable, budget.needed - budget.wanted_pool)
    if not machine.is_host and args.gpu_memory_utilization < 0.95:
        yield {"gpu_memory_utilization": 0.95}
    if blueprint.pooler:
        yield from _changes_for_whole_inputs(blueprint, budget)
        return
    if budget.shapes.limits.num_slots > 32:
        yield {"max_num_seqs": 32, "max_num_batched_tokens": min(budget.shapes.limits.token_buckets.sizes[-1], 1024)}
    if args.num_gpu_blocks_override or args.kv_cache_memory_bytes:
        name, unit = (
            ("num_gpu_blocks_override", budget.page_bytes)
            if args.num_gpu_blocks_override
            else ("kv_cache_memory_bytes", args.tensor_parallel_size if machine.is_host else 1)
        )
        yield {name: max(spare // unit, 1)}
    elif args.kv_cache_dtype == "auto":
        yield {"kv_cache_dtype": "fp8"}
    if not blueprint.quantisation.method:
        yield {"quantization": "int8"}
    if blueprint.config.tower:
        yield {"language_model_only": True}
    if args.max_model_len is None:
        yield {"max_model_len": "auto"}
    elif args.max_model_len > _SHORTEST_CONTEXT:
        yield {"max_model_len": max(budget.longest_context // _SHORTEST_CONTEXT, 1) * _SHORTEST_CONTEXT}


def _changes_for_whole_inputs(blueprint: Blueprint, budget: Budget) -> Iterator[dict[str, Any]]:
    """Working memory follows the largest step, which must hold the longest input."""
    limits = budget.shapes.limits
    if limits.token_buckets.sizes[-1] > _SHORTER_INPUTS:
        context = min(budget.shapes.max_model_len, _SHORTER_INPUTS)
        yield {"max_model_len": context, "max_num_batched_tokens": min(limits.step_tokens, _SHORTER_INPUTS)}
    if blueprint.dtype == jnp.float32:
        yield {"dtype": "bfloat16"}
    if not blueprint.quantisation.method:
        yield {"quantization": "int8"}
