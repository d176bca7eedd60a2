"""What a model runs on: a kernel for each operation, and a table of what suits each kind of device.

Layers call the kernels, and never ask which device they are on. runtime/startup/kernel_choice.py picks them.
"""

from dataclasses import dataclass
from typing import Any

import jax

from jaxserve.cpu_kernels.recurrence import NativeRecurrence
from jaxserve.cpu_kernels.rowwise import NativeRowwise
from jaxserve.cpu_kernels.sampler import NativeSampler
from jaxserve.pallas_kernels.attention.kernel import AttentionKernel, XlaAttention
from jaxserve.pallas_kernels.attention.xla import CPU_BLOCKING, GPU_BLOCKING, Blocking
from jaxserve.pallas_kernels.matmul.xla import XlaMatmul
from jaxserve.pallas_kernels.recurrence.xla import XlaRecurrence
from jaxserve.pallas_kernels.rowwise_xla import XlaRowwise
from jaxserve.pallas_kernels.whole_attention_xla import XlaWholeAttention


@dataclass(frozen=True, kw_only=True)
class DeviceDefaults:
    has_host_memory: bool
    """Its arrays lie in the host's memory, which all such devices share, and which is committed as it is written."""
    has_narrow_operands: bool
    """What goes into a matmul, and what travels between devices, has the weights' type, and not float32."""
    step_tokens: int
    most_sequences: int
    smallest_bucket: int
    halves_from: int
    """From this bucket on, there is another between each two powers of two."""
    tolerated_padding: int
    tokens_per_weight_read: int
    parallel_compiles: int
    tower_slices: tuple[int, ...]
    """How many of a picture's patches a tower takes at once."""
    tower_pair_cost: int
    """How many times slower than a matmul the tower's attention is taken to be."""
    attention_blocking: Blocking
    recurrence: XlaRecurrence


CPU = DeviceDefaults(
    has_host_memory=True,
    has_narrow_operands=False,
    step_tokens=512,
    most_sequences=64,
    smallest_bucket=1,
    halves_from=8,
    tolerated_padding=8,
    tokens_per_weight_read=6,
    parallel_compiles=8,
    tower_slices=(256,),
    tower_pair_cost=2,
    attention_blocking=CPU_BLOCKING,
    recurrence=XlaRecurrence(has_fixed_loops=False),
)
GPU = DeviceDefaults(
    has_host_memory=False,
    has_narrow_operands=True,
    step_tokens=4096,
    most_sequences=256,
    # It computes 8 rows in the time of 1, and a small batch in the time that it takes to read the weights.
    smallest_bucket=8,
    halves_from=128,
    tolerated_padding=64,
    tokens_per_weight_read=256,
    # Fewer if their operands would not fit: XLA times candidate kernels as it compiles.
    parallel_compiles=4,
    tower_slices=(1024, 4096),
    tower_pair_cost=8,
    # It pays for every turn of a loop with kernel launches, so it takes few and large ones.
    attention_blocking=GPU_BLOCKING,
    recurrence=XlaRecurrence(has_fixed_loops=True),
)


def defaults_for(device: jax.Device) -> DeviceDefaults:
    return CPU if device.platform == "cpu" else GPU


@dataclass(frozen=True, kw_only=True)
class Backend:
    defaults: DeviceDefaults
    attention: AttentionKernel
    whole_attention: XlaWholeAttention
    """For a model that keeps no cache."""
    matmul: XlaMatmul
    rowwise: XlaRowwise
    recurrence: XlaRecurrence | NativeRecurrence
    sampler: NativeSampler | None
    """Without one, XLA samples."""

    @property
    def compiler_options(self) -> dict[str, Any]:
        """XLA's own threads would only take turns with those of the CPU's kernels, so it is left with one."""
        if self.matmul.name != "native" or self.attention.name != "native":
            return {}
        return {
            "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
            "xla_cpu_enable_concurrency_optimized_scheduler": False,
        }

    def has_equal_bits(self, *, is_recurrent: bool) -> bool:
        """Whether a sequence's results are the same in any batch. XLA's order of summation follows the shapes."""
        return (
            self.attention.name == self.matmul.name == "native"
            and isinstance(self.rowwise, NativeRowwise)
            and isinstance(self.sampler, NativeSampler)
            and (isinstance(self.recurrence, NativeRecurrence) or not is_recurrent)
        )

    @classmethod
    def of(cls, defaults: DeviceDefaults, **kernels: Any) -> "Backend":
        """With the XLA fallback for every operation that `kernels` leaves out."""
        fallbacks: dict[str, Any] = {
            "attention": XlaAttention(blocking=defaults.attention_blocking),
            "whole_attention": XlaWholeAttention(),
            "matmul": XlaMatmul(),
            "rowwise": XlaRowwise(),
            "recurrence": defaults.recurrence,
            "sampler": None,
        }
        return cls(defaults=defaults, **fallbacks | kernels)
