"""Pick the kernels for this device, and trust a GPU kernel only once it has matched its XLA twin."""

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
from jaxserve.models.attention import SelfAttention
from jaxserve.models.decoder import Decoder
from jaxserve.models.linear import Matrices
from jaxserve.models.weights import find_modules
from jaxserve.pallas_kernels.attention import AttentionKernel, PallasAttention, XlaAttention
from jaxserve.pallas_kernels.attention_xla import GPU_BLOCKING
from jaxserve.pallas_kernels.examples import example_step
from jaxserve.pallas_kernels.matmul import MatmulKernel, PallasMatmul
from jaxserve.pallas_kernels.matmul_examples import random_matrix
from jaxserve.pallas_kernels.matmul_xla import XlaMatmul
from jaxserve.pallas_kernels.matrix import RowTiles
from jaxserve.runtime.hosts.distributed import of_every_host

logger = logging.getLogger(__name__)

# Each sequence's tokens in the step, and its context. Few long decodes and a mixed batch take different paths.
_CHECKED_STEPS = ([(1, 1500), (1, 1)], [(1, 17), (1, 300), (70, 70), (3, 40), (150, 421)])
_CHECKED_ROWS = (8, 256)


def twin_for(device: jax.Device) -> XlaAttention:
    return XlaAttention() if device.platform == "cpu" else XlaAttention(blocking=GPU_BLOCKING)


def pallas_for(device: jax.Device) -> PallasAttention | None:
    """None unless the device is an NVIDIA GPU."""
    if device.platform == "gpu" and "." in device.compute_capability:
        return PallasAttention(compute_capability=int(device.compute_capability.replace(".", "")))
    return None


class KernelChooser:
    def __init__(
        self, args: EngineArgs, model: Decoder, device: jax.Device, send: Callable[[ToFront], None], *, is_checked: bool
    ) -> None:
        self._args, self._model, self._device, self._send, self._is_checked = args, model, device, send, is_checked

    def attention(self, pool_dtype: Any) -> AttentionKernel:
        model, twin, kernel = self._model, twin_for(self._device), pallas_for(self._device)
        heads, kv_heads = model.heads_per_device
        variants = {
            (model.config.window_of(layer.mixer), layer.sinks is not None)
            for layer in find_modules(model, SelfAttention)
        }

        def check(kernel: PallasAttention) -> str | None:
            head_dim, page_size = kernel.pool_head_dim(model.config.head_dim), self._args.block_size
            shape = {"kv_heads": kv_heads, "group": heads // kv_heads, "head_dim": head_dim, "page_size": page_size}
            shape |= {"dtype": model.layout.dtype, "pool_dtype": pool_dtype}
            cap = model.config.score_cap
            problems = (find_problem(kernel, twin, window=w, softcap=cap, sinks=s, **shape) for w, s in variants)
            return next(filter(None, problems), None)

        return self._choose("attention", kernel, twin, check)

    def matmul(self) -> MatmulKernel:
        twin, attention = XlaMatmul(on_cpu=self._device.platform == "cpu"), pallas_for(self._device)
        kernel = PallasMatmul(compute_capability=attention.compute_capability) if attention else None
        stacks = [stack for stack in find_modules(self._model, Matrices) if stack.scheme or stack.source.scope.experts]
        if not stacks and self._args.matmul_backend == "auto":
            return twin  # Plain, dense products are XLA's in any case.
        return self._choose("matmul", kernel, twin, lambda kernel: find_matmul_problem(kernel, twin, stacks))

    def _choose[K, T](self, job: str, kernel: K | None, twin: T, check: Callable[[K], str | None]) -> K | T:
        option = f"{job}_backend"
        wanted = getattr(self._args, option)
        if wanted == "xla" or (wanted == "auto" and self._device.platform != "gpu"):
            return twin
        problem: str | None = f"it needs an NVIDIA GPU, and this is a {self._device.device_kind}"
        if kernel:
            if self._is_checked:
                return kernel
            self._send(CheckingKernel(option=option))
            problem = check(kernel)
            self._send(Alive())
            problem = next(filter(None, of_every_host(self._args, option, problem)), None)
            if problem is None:
                return kernel
        if wanted == "pallas":
            raise StartupError(f"The Pallas {job} kernel cannot be used: {problem}. Set {option} to auto.")
        logger.warning("Serving with XLA %s, which is slower, because of the Pallas kernel: %s.", job, problem)
        return twin


def find_problem(
    kernel: AttentionKernel,
    twin: XlaAttention,
    *,
    window: int | None = None,
    softcap: float | None = None,
    sinks: bool = False,
    **shape: Any,
) -> str | None:
    """Why `kernel` cannot stand in for `twin` at this shape, if there is a reason."""
    options = {"scale": shape["head_dim"] ** -0.5, "window": window, "softcap": softcap}
    options["sinks"] = np.linspace(0, 6, shape["kv_heads"] * shape["group"], dtype=np.float32) if sinks else None

    def check() -> str | None:
        if reason := kernel.unsupported(**{key: shape[key] for key in shape.keys() - {"kv_heads", "group"}}):
            return reason
        steps = (example_step(lengths, **shape) for lengths in _CHECKED_STEPS)
        return next(
            filter(None, (_compare(partial(kernel, **options), partial(twin, **options), *s) for s in steps)), None
        )

    return _guarded(check)


def find_matmul_problem(kernel: MatmulKernel, twin: XlaMatmul, stacks: list[Matrices]) -> str | None:
    """The same, for one device's share of each of these stacks."""

    def check() -> str | None:
        for is_grouped, dtype, form in dict.fromkeys(map(_form_of, stacks)):
            if isinstance(kernel, PallasMatmul) and (reason := kernel.unsupported(dtype=dtype)):
                return reason
            matrix = random_matrix(stack=2, **dict(form))
            for rows in _CHECKED_ROWS:
                shape = (2, kernel.tile_height(rows), matrix.num_inputs) if is_grouped else (rows, matrix.num_inputs)
                inputs = np.random.default_rng(0).standard_normal(shape, np.float32).astype(dtype)
                at = RowTiles(matrices=jnp.array([1, 0]), num_used=jnp.int32(2)) if is_grouped else jnp.int32(1)
                got, expected = (partial(k.grouped if is_grouped else k, result_dtype=dtype) for k in (kernel, twin))
                if problem := _compare(got, expected, inputs, matrix, at):
                    return problem
        return None

    return _guarded(check)


def _form_of(stack: Matrices) -> tuple[bool, Any, tuple[tuple[str, Any], ...]]:
    scope, inputs = stack.source.scope, stack.columns.held.shape[1]
    form: dict[str, Any] = {"code": None, "dtype": scope.layout.dtype}
    if stack.scheme and stack.scales is not None:
        scales = stack.scales.get_value()
        group_size = stack.columns.held.size // scales.shape[-2]
        form = {
            "code": stack.scheme.code,
            "dtype": scales.dtype,
            "group_size": group_size,
            "zeros": stack.scheme.has_zeros,
        }
    form |= {"outputs": stack.source.num_rows // scope.layout.shares(stack.axes[0]), "inputs": inputs}
    return bool(scope.experts), scope.layout.dtype, tuple(form.items())


def _compare(kernel: Callable[..., Any], twin: Callable[..., Any], *arguments: Any) -> str | None:
    got, expected = (np.asarray(jax.jit(function)(*arguments)).astype(np.float32) for function in (kernel, twin))
    if np.allclose(got, expected, rtol=0.03, atol=0.03):
        return None
    return f"it differs from its twin by up to {np.abs(got - expected).max():.3g}"


def _guarded(check: Callable[[], str | None]) -> str | None:
    try:
        return (check() or "").rstrip(".") or None
    except Exception as error:
        return f"it failed with {type(error).__name__}: {str(error)[:300]}"
