"""Pick the attention kernel for this device, and trust a GPU kernel only once it has matched its XLA twin."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.config import EngineArgs
from jaxserve.errors import StartupError
from jaxserve.messages import Alive, CheckingKernel, ToFront
from jaxserve.models.llama import Llama
from jaxserve.models.sharding import Layout
from jaxserve.pallas_kernels.attention import AttentionKernel, PallasAttention, XlaAttention
from jaxserve.pallas_kernels.attention_xla import GPU_BLOCKING
from jaxserve.pallas_kernels.examples import example_step

logger = logging.getLogger(__name__)

# Each sequence's tokens in the step, and its context. Few long decodes and a mixed batch take different paths.
_CHECKED_STEPS = ([(1, 1500), (1, 1)], [(1, 17), (1, 300), (70, 70), (3, 40), (150, 421)])


def twin_for(device: jax.Device) -> XlaAttention:
    return XlaAttention() if device.platform == "cpu" else XlaAttention(blocking=GPU_BLOCKING)


def pallas_for(device: jax.Device) -> PallasAttention | None:
    """None unless the device is an NVIDIA GPU."""
    if device.platform == "gpu" and "." in device.compute_capability:
        return PallasAttention(compute_capability=int(device.compute_capability.replace(".", "")))
    return None


def choose_kernel(
    args: EngineArgs, model: Llama, layout: Layout, send: Callable[[ToFront], None], *, is_checked: bool
) -> AttentionKernel:
    device = layout.mesh.devices.flat[0]
    twin = twin_for(device)
    if args.attention_backend == "xla" or (args.attention_backend == "auto" and device.platform != "gpu"):
        return twin
    problem: str | None = f"it needs an NVIDIA GPU, and this is a {device.device_kind}"
    if kernel := pallas_for(device):
        if is_checked:
            return kernel
        send(CheckingKernel())
        problem = find_problem(
            kernel,
            twin,
            kv_heads=model.attention.num_kv_heads // layout.mesh.size,
            group=model.attention.group,
            head_dim=kernel.pool_head_dim(model.config.head_dim),
            page_size=args.block_size,
            dtype=layout.dtype,
        )
        send(Alive())
        if problem is None:
            return kernel
    if args.attention_backend == "pallas":
        raise StartupError(f"The Pallas attention kernel cannot be used: {problem}. Set attention_backend to auto.")
    logger.warning("Serving with XLA attention, which is slower, because of the Pallas kernel: %s.", problem)
    return twin


def find_problem(kernel: AttentionKernel, twin: XlaAttention, *, window: int | None = None, **shape: Any) -> str | None:
    """Why `kernel` cannot stand in for `twin` at this shape, if there is a reason."""
    try:
        if reason := kernel.unsupported(dtype=shape["dtype"], head_dim=shape["head_dim"], page_size=shape["page_size"]):
            return reason.rstrip(".")
        for lengths in _CHECKED_STEPS:
            arguments = example_step(lengths, **shape)
            got, expected = (
                np.asarray(
                    jax.jit(partial(attend, scale=shape["head_dim"] ** -0.5, window=window))(*arguments).astype(
                        jnp.float32
                    )
                )
                for attend in (kernel, twin)
            )
            if not np.allclose(got, expected, rtol=0.03, atol=0.03):
                return f"it differs from its twin by up to {np.abs(got - expected).max():.3g}"
    except Exception as error:
        return f"it failed with {type(error).__name__}: {str(error)[:300]}"
    return None
