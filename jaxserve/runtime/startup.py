"""From options to a runner that is loaded, compiled and tried. A restart takes the same road."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from rich.console import Console
from rich.progress import Progress

from jaxserve.checkpoints.loading import load_weights, randomise_weights
from jaxserve.checkpoints.tensor_files import TensorFiles
from jaxserve.config import EngineArgs
from jaxserve.errors import StartupError
from jaxserve.messages import Add, Alive, CoreInfo, Ready, Sampling, SequenceState, Start, ToFront
from jaxserve.models import family_of
from jaxserve.models.config import ModelConfig
from jaxserve.models.llama import Llama
from jaxserve.models.sharding import Layout, make_mesh
from jaxserve.models.weights import weights_of
from jaxserve.pallas_kernels.attention import AttentionKernel
from jaxserve.runtime import sizing
from jaxserve.runtime.core import Device, StepCost
from jaxserve.runtime.devices import memory_limit, open_devices
from jaxserve.runtime.executables import CompileCounter, Executables
from jaxserve.runtime.kernel_choice import choose_kernel
from jaxserve.runtime.programs import Lowering, Programs, Shapes
from jaxserve.runtime.runner import Runner
from jaxserve.runtime.scheduler import Limits, Scheduler

_DTYPES = {
    "bfloat16": jnp.bfloat16,
    "float16": jnp.float16,
    "half": jnp.float16,
    "float32": jnp.float32,
    "float": jnp.float32,
}


def start(message: Start, send: Callable[[ToFront], None], kernel: AttentionKernel | None = None) -> Device:
    on_progress = partial(send, Alive())
    args, config_json = EngineArgs(**message.args), message.files.read_json("config.json", required=True)
    family, config = family_of(config_json), ModelConfig.from_json(config_json)
    devices = open_devices(args)
    shapes = sizing.initial_shapes(args, config, on_cpu=devices[0].platform == "cpu")
    stored_as = config_json.get("dtype") or config_json.get("torch_dtype")
    dtype = _DTYPES.get(args.dtype) or (jnp.float16 if stored_as == "float16" else jnp.bfloat16)
    layout = Layout(mesh=make_mesh(devices), dtype=dtype)
    model = family(config, layout)
    _check_that_weights_fit(model, devices)

    tensors = None if args.load_format == "dummy" else TensorFiles(message.files, on_progress)
    if tensors and config.tied_embeddings and tensors.differ(*family.TIED_TENSORS):
        model = family(replace(config, tied_embeddings=False), layout)  # As transformers does.
    kernel = kernel or choose_kernel(args, model, layout, send, is_checked=not message.is_first)

    with Progress(console=Console(stderr=True), disable=not message.is_first, redirect_stdout=False) as bars:

        def bar(title: str, total: int) -> Callable[[int], None]:
            task = bars.add_task(title, total=total)

            def advance(amount: int) -> None:
                bars.advance(task, amount)
                on_progress()

            return advance

        if tensors:
            load_weights(model, tensors, bar("Loading weights", sum(_nbytes(array) for array in _arrays(model))))
        else:
            randomise_weights(model)
        compiler = _Compiler(model, layout, kernel, Executables(devices), in_a_hurry=not message.is_first)
        shapes = _size_pool(compiler, shapes, args, devices)
        programs = compiler.programs(shapes)
        lowerings = programs.lowerings()
        executables = compiler.compile(shapes, lowerings, partial(bar("Compiling programs", len(lowerings)), 1))
        executables["new_state"] = programs.new_state().compile()

    runner = Runner(executables, _arrays(model), shapes, config.vocab_size)
    info = _describe(compiler, shapes, devices)
    cost = StepCost(token=info.flops_per_token, row=info.flops_per_row, pair=info.flops_per_pair)
    ready = Ready(info=info, seconds_per_work=_try_a_step(runner, shapes.limits, cost))
    return Device(runner=runner, limits=shapes.limits, cost=cost, ready=ready, take_compiles=CompileCounter().take)


@dataclass(frozen=True)
class _Compiler:
    model: Llama
    layout: Layout
    kernel: AttentionKernel
    executables: Executables
    in_a_hurry: bool

    def programs(self, shapes: Shapes) -> Programs:
        return Programs(self.model, self.layout, self.kernel, shapes)

    def compile(
        self, shapes: Shapes, lowerings: dict[str, Lowering], on_each: Callable[[], None] = lambda: None
    ) -> dict[str, Any]:
        limits = shapes.limits
        sizes = limits.num_pages, limits.page_size, limits.num_slots, limits.row_buckets.sizes[-1], shapes.table_width
        description = (
            type(self.model),
            self.model.config,
            self.layout.dtype,
            self.kernel,
            sizes,
            shapes.max_alternatives,
        )
        return self.executables.get(lowerings, repr(description), on_each, in_a_hurry=self.in_a_hurry)


def _arrays(model: Llama) -> list[jax.Array]:
    return jax.tree.leaves(nnx.state(model))


def _nbytes(array: jax.Array | jax.ShapeDtypeStruct) -> int:
    return math.prod(array.shape) * array.dtype.itemsize


def _check_that_weights_fit(model: Llama, devices: list[jax.Device]) -> None:
    needed, limit = sizing.bytes_per_device(_arrays(model)), memory_limit(devices[0])
    if limit is not None and needed > limit:
        raise StartupError(
            f"The weights take {needed / sizing.GIB:.1f} GiB a device, and {limit / sizing.GIB:.1f} GiB may be used. "
            "Raise tensor_parallel_size or gpu_memory_utilization."
        )


def _size_pool(compiler: _Compiler, shapes: Shapes, args: EngineArgs, devices: list[jax.Device]) -> Shapes:
    programs, limits = compiler.programs(shapes), shapes.limits
    page_bytes = sizing.bytes_per_device(programs.pool)
    memory = [limit for device in devices if (limit := memory_limit(device)) is not None]
    if memory and not (args.num_gpu_blocks_override or args.kv_cache_memory_bytes):
        names = f"forward_{limits.token_buckets.sizes[-1]}", f"sample_full_{limits.row_buckets.sizes[-1]}"
        largest = compiler.compile(shapes, {name: programs.lowerings()[name] for name in names})
        resident = sizing.bytes_per_device((_arrays(compiler.model), programs.state))
        default_bytes = sizing.spare_bytes(min(memory), resident, list(largest.values()))
    else:
        default_bytes = min(sizing.CPU_POOL_BYTES // len(devices), limits.num_slots * shapes.table_width * page_bytes)
    return sizing.with_pool(shapes, args, page_bytes=page_bytes, default_bytes=default_bytes)


def _describe(compiler: _Compiler, shapes: Shapes, devices: list[jax.Device]) -> CoreInfo:
    model, limits = compiler.model, shapes.limits
    in_layers = sum(math.prod(weight.source.shape) * (weight.layers or 0) for weight in weights_of(model))
    return CoreInfo(
        vocab_size=model.config.vocab_size,
        max_model_len=shapes.max_model_len,
        max_num_seqs=limits.num_slots,
        max_num_batched_tokens=limits.token_buckets.sizes[-1],
        num_pages=limits.num_pages,
        page_size=limits.page_size,
        dtype=jnp.dtype(compiler.layout.dtype).name,
        device=f"{len(devices)} x {devices[0].device_kind}",
        attention_backend=compiler.kernel.name,
        weight_bytes=sum(_nbytes(array) for array in _arrays(model)),
        pool_bytes=_nbytes(compiler.programs(shapes).pool),
        flops_per_token=2 * in_layers,
        flops_per_row=2 * model.config.vocab_size * model.config.hidden_size,
        flops_per_pair=4 * model.config.num_layers * model.config.num_heads * model.config.head_dim,
    )


def _try_a_step(runner: Runner, limits: Limits, cost: StepCost) -> float:
    """Prove that the device works, so that its failure is never laid on a request, and time it for the watchdog."""
    scheduler, prompt = Scheduler(limits), [0]
    scheduler.add(Add(prompt=prompt, sampling=Sampling(max_tokens=1), sequences=[SequenceState(id=0, noise_key=0)]))
    step, started = scheduler.plan(), time.monotonic()
    assert step is not None
    runner.dispatch(step.plan)()
    return (time.monotonic() - started) / cost.of(step.plan, limits.token_buckets.fit(1))
