"""From options to a runner that is loaded, compiled and tried. A restart takes the same road."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxserve.checkpoints.loading import load_weights
from jaxserve.checkpoints.random_weights import randomise_weights
from jaxserve.checkpoints.tensor_files import open_tensors
from jaxserve.config import EngineArgs
from jaxserve.config.machine import host_memory
from jaxserve.errors import StartupError
from jaxserve.files.heartbeat import beating
from jaxserve.files.identity import ModelIdentity, digest, weights_digest
from jaxserve.models.backend import Backend, defaults_for
from jaxserve.models.flops import Flops, weights_of
from jaxserve.models.sharding import make_mesh
from jaxserve.pallas_kernels.attention.kernel import AttentionKernel
from jaxserve.protocol.messages import Add, Alive, CoreInfo, Ready, Sampling, SequenceState, Start, ToFront
from jaxserve.protocol.prompt_parts import Tokens
from jaxserve.runtime.core import Device, StepCost
from jaxserve.runtime.drafting.proposer import TargetRunner, proposer_for
from jaxserve.runtime.execution.adapter_slots import AdapterSlots, empty_the_slots
from jaxserve.runtime.execution.executables import CompileCounter, Executables
from jaxserve.runtime.execution.live_weights import LiveWeights
from jaxserve.runtime.execution.programs import Programs, Shapes
from jaxserve.runtime.execution.runner import Runner
from jaxserve.runtime.multihost.distributed import of_every_host
from jaxserve.runtime.scheduling.limits import Limits
from jaxserve.runtime.scheduling.scheduler import Scheduler
from jaxserve.runtime.startup import sizing
from jaxserve.runtime.startup.blueprint import Blueprint
from jaxserve.runtime.startup.budget import Machine, refuse_unless_it_fits
from jaxserve.runtime.startup.devices import least_memory, open_devices, own_devices
from jaxserve.runtime.startup.kernel_choice import KernelChooser
from jaxserve.runtime.startup.served_models import LoadedModel, ServedModels
from jaxserve.telemetry.logs import is_json
from jaxserve.telemetry.progress import progress_bar


def start(
    message: Start,
    send: Callable[[ToFront], None],
    kernel: AttentionKernel | None = None,
    *,
    borrowed: list[jax.Device] | None = None,
) -> Device:
    """`borrowed` are devices that a trainer uses too."""
    on_progress = partial(send, Alive())
    args = EngineArgs(**message.args)
    files = message.files
    blueprint = Blueprint.read(args, files, message.draft_files)
    proposer = proposer_for(args)
    if proposer:
        blueprint = replace(blueprint, draft=proposer.draft_blueprint(blueprint, message.draft_files))
    devices = borrowed or open_devices(args)
    mesh = make_mesh(devices)
    defaults = defaults_for(devices[0])
    memory = least_memory(args, devices)
    if memory and borrowed:
        memory = int(memory * args.gpu_memory_utilization)
    if message.is_first:
        blueprint.log_what_is_not_used(files)
        host_share = host_memory() * args.nnodes // args.data_parallel_size
        whole = int(memory / args.gpu_memory_utilization) if memory else host_share
        refuse_unless_it_fits(blueprint, files, Machine(memory=whole, defaults=defaults))

    def load(blueprint: Blueprint, chooser_args: EngineArgs, *, is_checked: bool, title: str) -> LoadedModel:
        tensors = None
        if args.load_format != "dummy":
            with beating(on_progress) if blueprint.files.repository else nullcontext():
                tensors = open_tensors(blueprint.files, blueprint.family)
        if blueprint.is_mtp_head and tensors == {}:
            raise StartupError("This checkpoint has no mtp tensors. Use ngram or draft_model in speculative_config.")
        blueprint = blueprint if tensors is None else blueprint.knowing(tensors)
        plain = blueprint.build(mesh, Backend.of(defaults))
        chooser = KernelChooser(chooser_args, plain, own_devices(devices)[0], send, is_checked=is_checked)
        backend = chooser.backend(blueprint.pool_dtype)
        model = blueprint.build(mesh, replace(backend, attention=kernel or backend.attention))
        if tensors is None:
            randomise_weights(model)
        else:
            with _progress_bar(title, sizing.total_bytes(weights_of(model)), message, on_progress) as advance:
                load_weights(model, tensors, advance)
        empty_the_slots(model)
        return LoadedModel(blueprint, model)

    models = [load(blueprint, args, is_checked=not message.is_first, title="Loading weights")]
    if draft := blueprint.draft:
        # Its shapes are not the target's, so its kernels are checked at every start, and may fall back on their own.
        wanted: dict[str, Any] = {
            option: "xla" if getattr(args, option) == "xla" else "auto"
            for option in ("attention_backend", "matmul_backend")
        }
        models.append(load(draft, replace(args, **wanted), is_checked=False, title="Loading the draft"))
    identity = _identify(models[0])
    served = ServedModels(*models)
    compile_all = partial(Executables(devices).get, in_a_hurry=not message.is_first)
    shapes = _size_pool(served, compile_all, memory)
    programs = served.programs(shapes)
    lowerings = [each.lowerings() for each in programs]
    with _progress_bar("Compiling programs", sum(map(len, lowerings)), message, on_progress) as advance:
        executables = [compile_all(each, partial(advance, 1)) for each in lowerings]

    of_every_host(args, "compiled", True)  # A collective would give up on a host that is still compiling.
    runners = list(map(_new_runner, models, programs, executables))
    model = served.target.model
    runner = proposer(runners[0], runners[1], shapes, model.config.vocab_size) if proposer else TargetRunner(runners[0])
    info = _describe(served, programs, devices, identity)
    cost = StepCost(token=info.flops_per_token, row=info.flops_per_row, pair=info.flops_per_pair)
    ready = Ready(
        info=info,
        seconds_per_work=_try_a_step(runner, shapes.limits, cost),
        adaptable=model.adaptable(),
        draft_files=draft.files if draft and not draft.is_mtp_head else None,
    )
    return Device(
        runner=runner,
        limits=shapes.limits,
        cost=cost,
        ready=ready,
        take_compiles=CompileCounter().take,
        weights=LiveWeights([each.model for each in models], runners),
    )


def _new_runner(member: LoadedModel, programs: Programs, executables: dict[str, Any]) -> Runner:
    model = member.model
    executables["new_state"] = programs.new_state().compile()
    adapters = AdapterSlots(model, executables["load_adapter"]) if model.layout.adapter_slots else None
    vocab_size = model.config.vocab_size
    return Runner(executables, weights_of(model), weights_of(model.head), programs.shapes, vocab_size, adapters)


@contextmanager
def _progress_bar(
    title: str, total: int, message: Start, on_progress: Callable[[], None]
) -> Iterator[Callable[[int], None]]:
    is_hidden = is_json() or not message.is_first
    with progress_bar(title, total, is_hidden=is_hidden) as advance_bar:

        def advance(amount: int) -> None:
            advance_bar(amount)
            on_progress()

        yield advance


def _size_pool(served: ServedModels, compile_all: Callable[..., dict[str, Any]], memory: int | None) -> Shapes:
    args = served.target.blueprint.args
    shapes = served.initial_shapes(memory)
    programs = served.programs(shapes)
    limits = shapes.limits
    page_bytes = sizing.bytes_per_device([each.cache.pool for each in programs])
    if memory and not (args.num_gpu_blocks_override or args.kv_cache_memory_bytes):
        names = f"forward_{limits.token_buckets.sizes[-1]}", f"sample_full_{limits.row_buckets.sizes[-1]}"
        largest = compile_all({name: programs[0].lowerings()[name] for name in names}, lambda: None)
        resident = sizing.bytes_per_device((served.weights, [each.state for each in programs]))
        default_bytes = sizing.spare_bytes(memory, resident + sizing.working_bytes(list(largest.values())))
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
    served: ServedModels, programs: list[Programs], devices: list[jax.Device], identity: ModelIdentity
) -> CoreInfo:
    model, shapes = served.target.model, programs[0].shapes
    limits = shapes.limits
    return CoreInfo(
        vocab_size=model.config.vocab_size,
        max_model_len=shapes.max_model_len,
        max_num_seqs=limits.num_slots,
        max_num_batched_tokens=limits.token_buckets.sizes[-1],
        num_pages=limits.num_pages,
        page_size=limits.page_size,
        dtype=jnp.dtype(model.layout.dtype).name,
        device=f"{len(devices)} x {devices[0].device_kind}",
        attention_backend=model.layout.backend.attention.name,
        matmul_backend=model.layout.backend.matmul.name,
        weight_bytes=sizing.total_bytes(served.weights),
        pool_bytes=sizing.total_bytes([each.cache.pool for each in programs]),
        hidden_size=model.config.hidden_size,
        has_head=model.config.has_head,
        has_equal_bits=model.layout.backend.has_equal_bits(is_recurrent=model.cache_layout.num_recurrent_layers > 0),
        short_context=model.config.rope.short_context if model.config.rope else None,
        identity=identity,
        **asdict(Flops.of(model)),
    )


def _identify(member: LoadedModel) -> ModelIdentity:
    """Once the weights are loaded, so that files which were replaced meanwhile are noticed."""
    files, layout = member.blueprint.files, member.model.layout
    weights = "random"
    if member.blueprint.args.load_format != "dummy":
        weights = Path(files.folder).name if files.repository else weights_digest(files)  # The hub's is a commit.
    return ModelIdentity(
        weights=weights,
        config=digest([repr((member.blueprint.family, member.model.config)).encode()]),
        dtype=jnp.dtype(layout.dtype).name,
        layout=digest([repr((layout.mesh.size, layout.expert_parallel, layout.backend)).encode()]),
    )


def _try_a_step(runner: TargetRunner, limits: Limits, cost: StepCost) -> float:
    """Prove that the device works, so that its failure is never laid on a request, and time it for the watchdog."""
    scheduler = Scheduler(limits)
    scheduler.add(Add([Tokens([0])], Sampling(max_tokens=1), [SequenceState(id=0, noise_key=0)]))
    step = scheduler.plan()
    assert step is not None
    started = time.monotonic()
    fetch = runner.forward(step.plan).sample(None)
    fetch()
    return (time.monotonic() - started) / cost.of(step.plan, limits.token_buckets.fit(1))
