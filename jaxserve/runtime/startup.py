"""From options to a runner that is loaded, compiled and tried. A restart takes the same road."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from rich.console import Console
from rich.progress import Progress

from jaxserve.checkpoints.loading import load_weights
from jaxserve.checkpoints.random_weights import randomise_weights
from jaxserve.checkpoints.tensor_files import open_tensors
from jaxserve.config import EngineArgs
from jaxserve.messages import Add, Alive, CoreInfo, Ready, Sampling, SequenceState, Start, ToFront
from jaxserve.models.census import Census, weights_of
from jaxserve.models.decoder import Decoder
from jaxserve.models.sharding import make_mesh
from jaxserve.pallas_kernels.attention import AttentionKernel
from jaxserve.runtime import sizing
from jaxserve.runtime.adapter_slots import AdapterSlots, empty_the_slots
from jaxserve.runtime.blueprint import Blueprint
from jaxserve.runtime.budget import Machine, refuse_unless_it_fits
from jaxserve.runtime.core import Device, StepCost
from jaxserve.runtime.devices import host_memory, memory_limit, open_devices
from jaxserve.runtime.executables import CompileCounter, Executables
from jaxserve.runtime.kernel_choice import KernelChooser
from jaxserve.runtime.limits import Limits
from jaxserve.runtime.programs import Lowering, Programs, Shapes
from jaxserve.runtime.runner import Runner
from jaxserve.runtime.scheduler import Scheduler


def start(message: Start, send: Callable[[ToFront], None], kernel: AttentionKernel | None = None) -> Device:
    on_progress, args, files = partial(send, Alive()), EngineArgs(**message.args), message.files
    blueprint, devices = Blueprint.read(args, files), open_devices(args)
    mesh, on_cpu = make_mesh(devices), devices[0].platform == "cpu"
    memory = min(filter(None, map(memory_limit, devices)), default=None)
    if message.is_first:
        blueprint.log_what_is_not_used(files)
        whole = int(memory / args.gpu_memory_utilization) if memory else host_memory()
        refuse_unless_it_fits(blueprint, files, Machine(memory=whole, on_cpu=on_cpu))

    tensors = None if args.load_format == "dummy" else open_tensors(files, blueprint.family, on_progress)
    blueprint = blueprint if tensors is None else blueprint.knowing(tensors)
    model = blueprint.build(mesh, on_cpu=on_cpu)
    chooser = KernelChooser(args, model, devices[0], send, is_checked=not message.is_first)
    kernel = kernel or chooser.attention(blueprint.pool_dtype)
    if (matmul := chooser.matmul()) != model.layout.matmul:
        model = blueprint.build(mesh, on_cpu=on_cpu, matmul=matmul)

    with Progress(console=Console(stderr=True), disable=not message.is_first, redirect_stdout=False) as bars:

        def bar(title: str, total: int) -> Callable[[int], None]:
            task = bars.add_task(title, total=total)

            def advance(amount: int) -> None:
                bars.advance(task, amount)
                on_progress()

            return advance

        if tensors is None:
            randomise_weights(model)
        else:
            load_weights(model, tensors, bar("Loading weights", sizing.total_bytes(weights_of(model))))
        empty_the_slots(model)
        compiler = _Compiler(blueprint, model, kernel, Executables(devices), in_a_hurry=not message.is_first)
        programs = compiler.programs(shapes := _size_pool(compiler, memory))
        lowerings = programs.lowerings()
        executables = compiler.compile(lowerings, partial(bar("Compiling programs", len(lowerings)), 1))
        executables["new_state"] = programs.new_state().compile()

    adapters = AdapterSlots(model, executables["load_adapter"]) if args.enable_lora else None
    runner = Runner(executables, weights_of(model), weights_of(model.head), shapes, model.config.vocab_size, adapters)
    info = _describe(compiler, programs, devices)
    cost = StepCost(token=info.flops_per_token, row=info.flops_per_row, pair=info.flops_per_pair)
    ready = Ready(info=info, seconds_per_work=_try_a_step(runner, shapes.limits, cost), adaptable=model.adaptable())
    return Device(runner=runner, limits=shapes.limits, cost=cost, ready=ready, take_compiles=CompileCounter().take)


@dataclass(frozen=True)
class _Compiler:
    blueprint: Blueprint
    model: Decoder
    kernel: AttentionKernel
    executables: Executables
    in_a_hurry: bool

    def programs(self, shapes: Shapes) -> Programs:
        return Programs(self.model, self.kernel, shapes, self.blueprint.pool_dtype)

    def compile(self, lowerings: dict[str, Lowering], on_each: Callable[[], None] = lambda: None) -> dict[str, Any]:
        return self.executables.get(lowerings, on_each, in_a_hurry=self.in_a_hurry)


def _size_pool(compiler: _Compiler, memory: int | None) -> Shapes:
    args, model = compiler.blueprint.args, compiler.model
    shapes = sizing.initial_shapes(args, model, memory)
    programs, limits = compiler.programs(shapes), shapes.limits
    page_bytes = sizing.bytes_per_device(programs.cache.pool)
    if memory and not (args.num_gpu_blocks_override or args.kv_cache_memory_bytes):
        names = f"forward_{limits.token_buckets.sizes[-1]}", f"sample_full_{limits.row_buckets.sizes[-1]}"
        largest = compiler.compile({name: programs.lowerings()[name] for name in names})
        resident = sizing.bytes_per_device((weights_of(model), programs.state))
        default_bytes = sizing.spare_bytes(memory, resident + sizing.working_bytes(list(largest.values())))
    else:
        most_needed = limits.num_slots * limits.pages_for(shapes.max_model_len) * page_bytes
        default_bytes = min(sizing.CPU_POOL_BYTES // model.layout.mesh.size, most_needed)
    return sizing.with_pool(shapes, args, page_bytes=page_bytes, default_bytes=default_bytes)


def _describe(compiler: _Compiler, programs: Programs, devices: list[jax.Device]) -> CoreInfo:
    model, limits = compiler.model, programs.shapes.limits
    return CoreInfo(
        vocab_size=model.config.vocab_size,
        max_model_len=programs.shapes.max_model_len,
        max_num_seqs=limits.num_slots,
        max_num_batched_tokens=limits.token_buckets.sizes[-1],
        num_pages=limits.num_pages,
        page_size=limits.page_size,
        dtype=jnp.dtype(model.layout.dtype).name,
        device=f"{len(devices)} x {devices[0].device_kind}",
        attention_backend=compiler.kernel.name,
        matmul_backend=model.layout.matmul.name,
        weight_bytes=sizing.total_bytes(weights_of(model)),
        pool_bytes=sizing.total_bytes(programs.cache.pool),
        **asdict(Census.of(model)),
    )


def _try_a_step(runner: Runner, limits: Limits, cost: StepCost) -> float:
    """Prove that the device works, so that its failure is never laid on a request, and time it for the watchdog."""
    scheduler, prompt = Scheduler(limits), [0]
    scheduler.add(Add(prompt=prompt, sampling=Sampling(max_tokens=1), sequences=[SequenceState(id=0, noise_key=0)]))
    step, started = scheduler.plan(), time.monotonic()
    assert step is not None
    runner.dispatch(step.plan)()
    return (time.monotonic() - started) / cost.of(step.plan, limits.token_buckets.fit(1))
