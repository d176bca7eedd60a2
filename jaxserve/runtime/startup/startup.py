"""From options to a runner that is compiled, loaded and tried, in that order. A restart takes the same road."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxserve.config import EngineArgs
from jaxserve.config.machine import host_memory
from jaxserve.files.identity import ModelIdentity
from jaxserve.models.backend import Backend, defaults_for
from jaxserve.models.decoder import Decoder
from jaxserve.models.flops import Flops, weights_of
from jaxserve.models.sharding import make_mesh
from jaxserve.pallas_kernels.attention.kernel import AttentionKernel
from jaxserve.protocol.messages import Alive, CheckingKernel, CoreInfo, CudaGraphs, Ready, StandingBy, Start, ToFront
from jaxserve.runtime.core import Device, StepCost
from jaxserve.runtime.drafting.proposer import TargetRunner, proposer_for
from jaxserve.runtime.execution.adapter_slots import AdapterSlots
from jaxserve.runtime.execution.executables import CompileCounter, Executables
from jaxserve.runtime.execution.live_weights import LiveWeights
from jaxserve.runtime.execution.programs import Programs
from jaxserve.runtime.execution.runner import Runner
from jaxserve.runtime.execution.shapes import Shapes
from jaxserve.runtime.execution.tower import TowerRunner
from jaxserve.runtime.execution.whole_inputs import WholeInputRunner
from jaxserve.runtime.multihost.distributed import of_every_host
from jaxserve.runtime.startup import compiling, sizing, trial
from jaxserve.runtime.startup.blueprint import Blueprint
from jaxserve.runtime.startup.budget import Machine, estimate_compile_bytes, refuse_unless_it_fits
from jaxserve.runtime.startup.devices import (
    least_memory,
    open_devices,
    own_devices,
    prepare_gpus,
    refuse_unless_alike,
    unused_memory,
    wait_for_gpus,
)
from jaxserve.runtime.startup.kernel_choice import KernelChooser
from jaxserve.runtime.startup.opening import OpenedModel
from jaxserve.runtime.startup.served_models import LoadedModel, ServedModels
from jaxserve.runtime.startup.store_opening import open_copier
from jaxserve.runtime.weight_store.store import WeightStore
from jaxserve.telemetry.logs import is_json
from jaxserve.telemetry.progress import progress_bar

logger = logging.getLogger(__name__)

type _Send = Callable[[ToFront], None]


def start(
    message: Start, send: _Send, kernel: AttentionKernel | None = None, *, borrowed: list[jax.Device] | None = None
) -> Device:
    """`borrowed` are devices that a trainer uses too."""
    on_progress = partial(send, Alive())
    args = EngineArgs(**message.args)
    if args.swap_space is None and (borrowed or not message.stores):  # No later core could use a page store.
        args = replace(args, swap_space=0.0)
    store = WeightStore(message.stores if args.keep_weights and not borrowed else None, args)
    blueprint = store.blueprint() or _read_blueprint(args, message)
    proposer = proposer_for(args)
    graphs = compiling.choose_graphs(args)
    if not borrowed:
        num_gpus = prepare_gpus(args, compiling.graph_flags(graphs))
        if message.is_standby and not store.is_used_in_place:  # What follows takes memory that is still in use.
            send(StandingBy())
        wait_for_gpus(args, num_gpus, on_progress, is_first=message.is_first)
    devices = borrowed or open_devices(args)
    defaults = defaults_for(devices[0])
    is_gpu = not defaults.has_host_memory
    if is_gpu:  # NCCL needs every rank to record a collective, if one does.
        refuse_unless_alike(args, "graphs", f"a driver that allows the CUDA graphs {graphs!r}")
    memory = least_memory(args, devices)
    if memory and borrowed:
        memory = int(memory * args.gpu_memory_utilization)
    if message.is_first:
        blueprint.log_what_is_not_used(message.files)
        _log_graphs(graphs, is_gpu=is_gpu)
        host_share = host_memory() * args.nnodes // args.data_parallel_size
        whole = int(memory / args.gpu_memory_utilization) if memory else host_share
        refuse_unless_it_fits(blueprint, message.files, Machine(memory=whole, defaults=defaults))

    opened = _open_models(blueprint, devices, message, send, kernel, store)
    served = ServedModels(*(each.member for each in opened))
    if message.is_first:
        served.target.blueprint.quantisation.log_activations(served.target.model)
    programs, executables = _compile(served, devices, memory, graphs, message, on_progress)
    shapes = programs[0].shapes

    with _progress_bar("Loading weights", sum(each.bytes_to_read for each in opened), message, on_progress) as advance:
        store.load(opened, advance)
    identity = opened[0].identify()
    if message.identity in (None, identity):  # The front refuses any other.
        store.keep(opened, on_progress)

    of_every_host(args, "loaded", True)  # A collective would give up on a host that is still on its way.
    runners = list(map(_new_runner, served.models, programs, executables))
    model = served.target.model
    runner = proposer(runners[0], runners[1], shapes, model.config.vocab_size) if proposer else TargetRunner(runners[0])
    info = _describe(served, programs, devices, identity, graphs if is_gpu else "none")
    cost = StepCost(token=info.flops_per_token, row=info.flops_per_row, pair=info.flops_per_pair)
    if is_gpu and message.is_first:
        news = Alive() if graphs == "none" else CheckingKernel(option="enforce_eager", instead=True)
        trial.try_every_bucket(runner, shapes, before_each=partial(send, news))
        trial.try_the_tower(runner, shapes.limits, before_each=partial(send, news))
        on_progress()
    draft = blueprint.draft
    ready = Ready(
        info=info,
        seconds_per_work=trial.time_a_step(runner, shapes.limits, cost, runs=trial.GPU_RUNS if is_gpu else 1),
        adaptable=model.adaptable(),
        draft_files=draft.files if draft and not draft.is_mtp_head else None,
    )
    return Device(
        runner=runner,
        limits=shapes.limits,
        cost=cost,
        ready=ready,
        take_compiles=CompileCounter().take,
        copier=open_copier(message, runners, shapes.limits, info),
        weights=LiveWeights([each.model for each in served.models], runners),
    )


def _read_blueprint(args: EngineArgs, message: Start) -> Blueprint:
    blueprint = Blueprint.read(args, message.files, message.draft_files)
    if proposer := proposer_for(args):
        return replace(blueprint, draft=proposer.draft_blueprint(blueprint, message.draft_files))
    return blueprint


def _log_graphs(graphs: CudaGraphs, *, is_gpu: bool) -> None:
    if graphs == "none" and not is_gpu:
        logger.warning("enforce_eager has no effect on a CPU, which has no CUDA graphs.")
    if graphs == "default" and is_gpu:
        logger.info(
            "CUDA graphs are left to XLA. One for each step needs a driver with CUDA %d.%d or later, "
            "and no command_buffer flag in XLA_FLAGS.",
            *compiling.OLDEST_CUDA_FOR_ONE_GRAPH,
        )


def _open_models(
    blueprint: Blueprint,
    devices: list[jax.Device],
    message: Start,
    send: _Send,
    kernel: AttentionKernel | None,
    store: WeightStore,
) -> list[OpenedModel]:
    """The target, and any that drafts for it."""
    args = blueprint.args
    mesh = make_mesh(devices)

    def build(known: Blueprint, chooser_args: EngineArgs, is_checked: bool) -> Decoder:
        plain = known.build(mesh, Backend.of(defaults_for(devices[0])))
        chooser = KernelChooser(chooser_args, plain, own_devices(devices)[0], send, is_checked=is_checked)
        backend = chooser.backend(known.pool_dtype)
        return known.build(mesh, replace(backend, attention=kernel or backend.attention))

    open_model = partial(OpenedModel, on_progress=partial(send, Alive()), is_first=message.is_first)
    build_target = partial(build, chooser_args=args, is_checked=not message.is_first)
    opened = [open_model(blueprint, build_target, remembered=store.remembered(0))]
    if blueprint.draft:
        # Its shapes are not the target's, so its kernels are checked at every start, and may fall back on their own.
        wanted: dict[str, Any] = {
            option: "auto"
            for option in ("attention_backend", "matmul_backend")
            if getattr(args, option) in ("pallas", "native")
        }
        build_draft = partial(build, chooser_args=replace(args, **wanted), is_checked=False)
        opened.append(open_model(blueprint.draft, build_draft, remembered=store.remembered(1)))
    return opened


def _compile(
    served: ServedModels,
    devices: list[jax.Device],
    memory: int | None,
    graphs: CudaGraphs,
    message: Start,
    on_progress: Callable[[], None],
) -> tuple[list[Programs], list[dict[str, Any]]]:
    """Size the pool, and make each model's executables. `memory` is what each device may use, if they are GPUs."""
    defaults = defaults_for(devices[0])
    is_gpu = not defaults.has_host_memory
    shapes = served.initial_shapes(memory)
    at_once = defaults.parallel_compiles
    if memory:
        room = min(memory, unused_memory(devices))
        at_once = compiling.compiles_at_once(room, estimate_compile_bytes(served, shapes), at_once)
    compiler = Executables(devices, compiling.compiler_options(graphs) if is_gpu else {}, at_once=at_once)
    # A stored program that does not link is compiled again, for which a GPU has no room once the weights are in.
    compile_all = partial(compiler.get, in_a_hurry=not (message.is_first or is_gpu))
    programs = served.programs(_size_pool(served, shapes, compile_all, memory))
    lowerings = [each.lowerings() for each in programs]
    with _progress_bar("Compiling programs", sum(map(len, lowerings)), message, on_progress) as advance:
        executables = [compile_all(each, partial(advance, 1)) for each in lowerings]
    for own, each in zip(executables, programs, strict=True):
        own["new_state"] = each.new_state().compile()
    return programs, executables


def _new_runner(member: LoadedModel, programs: Programs, executables: dict[str, Any]) -> Runner:
    model = member.model
    adapters = AdapterSlots(model, executables["load_adapter"]) if model.layout.adapter_slots else None
    vocab_size = model.config.vocab_size
    runner: Callable[..., Runner] = WholeInputRunner if member.blueprint.pooler else Runner
    if model.tower:
        runner = partial(TowerRunner, config=model.tower.config, weights=weights_of(model.tower))
    return runner(executables, weights_of(model), weights_of(model.head), programs.shapes, vocab_size, adapters)


@contextmanager
def _progress_bar(
    title: str, total: int, message: Start, on_progress: Callable[[], None]
) -> Iterator[Callable[[int], None]]:
    is_hidden = is_json() or not (message.is_first and total)
    with progress_bar(title, total, is_hidden=is_hidden) as advance_bar:

        def advance(amount: int) -> None:
            advance_bar(amount)
            on_progress()

        yield advance


def _size_pool(
    served: ServedModels, shapes: Shapes, compile_all: Callable[..., dict[str, Any]], memory: int | None
) -> Shapes:
    if served.target.blueprint.pooler:
        return shapes
    args = served.target.blueprint.args
    programs = served.programs(shapes)
    limits = shapes.limits
    page_bytes = sizing.bytes_per_device([each.cache.pool for each in programs])
    if memory and not (args.num_gpu_blocks_override or args.kv_cache_memory_bytes):
        names = [f"forward_{limits.token_buckets.sizes[-1]}", f"sample_full_{limits.row_buckets.sizes[-1]}"]
        if limits.tower:  # Its second stage is a layer, if it has any.
            names.append(f"tower_{limits.tower.stages[1].program}_{limits.tower.slices.sizes[-1]}")
        largest = compile_all({name: programs[0].lowerings()[name] for name in names}, lambda: None)
        resident = sizing.bytes_per_device((served.weights, [each.state for each in programs]))
        working = sizing.working_bytes(list(largest.values())) + sizing.transit_bytes(limits)
        default_bytes = sizing.spare_bytes(memory, resident + working)
    else:
        devices = served.target.model.layout.mesh.size
        one_context = limits.pages_for(shapes.max_model_len) * page_bytes
        default_bytes = min(sizing.CPU_POOL_BYTES // devices, limits.num_slots * one_context)
        host_share = host_memory() * args.nnodes // args.data_parallel_size
        spare = host_share // devices - sizing.bytes_per_device(served.weights)
        default_bytes = max(default_bytes, min(one_context, spare))  # Memory is committed only as pages are written.
    default_bytes = min(of_every_host(args, "pool", default_bytes))
    return sizing.with_pool(shapes, args, page_bytes=page_bytes, default_bytes=default_bytes)


def _describe(
    served: ServedModels,
    programs: list[Programs],
    devices: list[jax.Device],
    identity: ModelIdentity,
    graphs: CudaGraphs,
) -> CoreInfo:
    model, shapes = served.target.model, programs[0].shapes
    limits = shapes.limits
    return CoreInfo(
        vocab_size=model.config.vocab_size,
        max_model_len=shapes.max_model_len,
        max_num_seqs=limits.num_slots,
        max_num_batched_tokens=limits.step_tokens,
        num_pages=limits.num_pages,
        page_size=limits.page_size,
        dtype=jnp.dtype(model.layout.dtype).name,
        device=f"{len(devices)} x {devices[0].device_kind}",
        attention_backend=model.layout.backend.attention.name,
        matmul_backend=model.layout.backend.matmul.name,
        cuda_graphs=graphs,
        weight_bytes=sizing.total_bytes(served.weights),
        pool_bytes=sizing.total_bytes([each.cache.pool for each in programs]),
        hidden_size=model.head.size if served.target.blueprint.pooler else model.config.hidden_size,
        has_head=model.config.has_head,
        has_equal_bits=model.layout.backend.has_equal_bits(is_recurrent=model.cache_layout.num_recurrent_layers > 0),
        short_context=model.config.rope.short_context if model.config.rope else None,
        max_picture_tokens=min(limits.tower.most_tokens, shapes.max_model_len) if limits.tower else 0,
        identity=identity,
        **asdict(Flops.of(model)),
    )
