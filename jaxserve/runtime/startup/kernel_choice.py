"""Chooses a backend for a model on a device. Each operation falls back by itself, and the log says why."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import jaxlib

from jaxserve.config import EngineArgs
from jaxserve.cpu_kernels.attention import NativeAttention
from jaxserve.cpu_kernels.library import open_library
from jaxserve.cpu_kernels.matmul import NativeMatmul
from jaxserve.cpu_kernels.recurrence import NativeRecurrence
from jaxserve.cpu_kernels.rowwise import NativeRowwise
from jaxserve.cpu_kernels.sampler import NativeSampler
from jaxserve.cpu_kernels.targets import Target, processor_features, runnable_targets
from jaxserve.cpu_kernels.whole_attention import NativeWholeAttention
from jaxserve.errors import StartupError
from jaxserve.files.disk_cache import DiskCache
from jaxserve.models.backend import Backend
from jaxserve.models.decoder import Decoder
from jaxserve.models.encoders.head import PoolingHead
from jaxserve.models.layers.attention import SelfAttention
from jaxserve.models.layers.latent_attention import LatentAttention, LatentSpec
from jaxserve.models.layers.linear import Matrices
from jaxserve.models.weights import find_modules
from jaxserve.pallas_kernels.attention.kernel import PallasAttention
from jaxserve.pallas_kernels.matmul.kernel import PallasMatmul
from jaxserve.protocol.messages import Alive, CheckingKernel, ToFront
from jaxserve.runtime.execution.executables import describe_environment
from jaxserve.runtime.multihost.distributed import of_every_host
from jaxserve.runtime.startup import cpu_checks, cuda_driver, gpu_checks
from jaxserve.runtime.startup.comparison import guarded

logger = logging.getLogger(__name__)

_OPTIONS = {"attention": "attention_backend", "whole_attention": "attention_backend", "matmul": "matmul_backend"}

type _Check = partial[str | None]


class KernelChooser:
    """`model` is built on the fallbacks. If `is_checked`, an earlier core has checked the GPU's kernels."""

    def __init__(
        self, args: EngineArgs, model: Decoder, device: jax.Device, send: Callable[[ToFront], None], *, is_checked: bool
    ) -> None:
        self._args, self._model, self._device, self._send, self._is_checked = args, model, device, send, is_checked
        self._passes = DiskCache("kernel-checks")

    def backend(self, pool_dtype: Any) -> Backend:
        is_cpu = self._device.platform == "cpu"
        for operation, option in _OPTIONS.items():
            wanted = getattr(self._args, option)
            if wanted in (("pallas", "pallas-mma") if is_cpu else ("native",)):
                needed = "an NVIDIA GPU" if is_cpu else "a CPU"
                self._fall_back(operation, wanted, f"it needs {needed}, and this is a {self._device.device_kind}")
        if not is_cpu and self._args.cpu_kernels != "auto":
            raise StartupError(f"cpu_kernels is set, and the device is a {self._device.device_kind}. Leave it out.")
        kernels = self._for_a_cpu(pool_dtype) if is_cpu else self._for_a_gpu(pool_dtype)
        if self._args.dense_matmul == "pallas" and not isinstance(kernels.get("matmul"), PallasMatmul):
            logger.warning("dense_matmul has no effect, since the Pallas matmul kernel is not in use.")
        return replace(self._model.layout.backend, **{name: kernel for name, kernel in kernels.items() if kernel})

    def _for_a_gpu(self, pool_dtype: Any) -> dict[str, Any]:
        model = self._model
        attention = gpu_checks.pallas_for(self._device)
        attention_cases = partial(self._attention_cases, pool_dtype=pool_dtype)
        kernels: dict[str, Any] = {}
        if model.config.is_causal:
            kernels["attention"] = self._pallas("attention", attention, gpu_checks.find_problem, attention_cases)
        elif self._args.attention_backend in ("pallas", "pallas-mma"):
            self._fall_back("attention", self._args.attention_backend, "this model's tokens attend to later ones too")
        matmul = attention and gpu_checks.pallas_matmul(attention.compute_capability, self._args.dense_matmul)
        matmul_cases = partial(gpu_checks.matmul_cases, stacks=find_modules(model, Matrices))
        if self._args.matmul_backend != "auto" or (matmul and matmul_cases(matmul)):
            kernels["matmul"] = self._pallas("matmul", matmul, gpu_checks.find_matmul_problem, matmul_cases)
        return kernels

    def _attention_cases(self, kernel: PallasAttention, pool_dtype: Any) -> list[dict[str, Any]]:
        layout = self._model.layout
        kinds: list[tuple[Any, bool]] = [
            *((layer.cache_spec, layer.sinks is not None) for layer in find_modules(self._model, SelfAttention)),
            *((layer.cache_spec, False) for layer in find_modules(self._model, LatentAttention)),
        ]
        cases = []
        for spec, has_sinks in dict.fromkeys(kinds):
            query_heads, kv_heads = spec.place_heads(layout)
            case = {
                "window": spec.window,
                "softcap": self._model.config.score_cap,
                "sinks": has_sinks,
                "kv_heads": kv_heads.shape[1],
                "group": query_heads.shape[1] // kv_heads.shape[1],
                "head_dim": kernel.pool_head_dim(spec.head_dim),
                "page_size": self._args.block_size,
                "dtype": layout.dtype,
                "pool_dtype": pool_dtype,
            }
            if spec.is_two_way:
                case["is_two_way"] = True
            if isinstance(spec, LatentSpec):
                case |= {"planes": 1, "value_dim": spec.latent_dim}
            else:
                case["planes"] = 2 * self._model.cache_layout.layers_per_entry(spec)
            cases.append(case)
        return cases

    def _pallas(
        self, operation: str, kernel: Any, check: Callable[..., str | None], cases_of: Callable[[Any], list[Any]]
    ) -> Any:
        """The kernel if it passes, or else its plainer form, which keeps to `mma`, if that does."""
        option = _OPTIONS[operation]
        wanted = getattr(self._args, option)
        if wanted == "xla":
            return None
        if kernel is None:
            problem = f"it needs an NVIDIA GPU, and this is a {self._device.device_kind}"
            return self._fall_back(operation, "pallas", problem)
        if wanted == "pallas-mma":
            kernel = kernel.plainer() or kernel
        if self._is_checked:
            return kernel
        fallback = getattr(self._model.layout.backend, operation)
        machine = describe_environment([self._device]), cuda_driver.cuda_version()
        while True:
            plainer = kernel.plainer()
            news = CheckingKernel(option=option, instead=plainer.name if plainer else "xla")
            checks = (partial(check, kernel, fallback, **case) for case in cases_of(kernel))
            found = self._agreed(option, self._first_problem(checks, news, machine))
            if found is None:
                return kernel
            if plainer is None:
                return self._fall_back(operation, "pallas", found)
            logger.warning("The Pallas %s kernel is tried again as %s, since %s.", operation, plainer.name, found)
            kernel = plainer

    def _for_a_cpu(self, pool_dtype: Any) -> dict[str, Any]:
        dtype = jnp.dtype(self._model.layout.dtype)
        forms = {cpu_checks.small_form(stack.form) for stack in find_modules(self._model, Matrices)}
        matmul = partial(NativeMatmul, is_precise=dtype == jnp.float32)
        # How to make each kernel, how to check it, and the arguments of each check.
        operations: dict[str, tuple[Any, Any, list[tuple[Any, ...]]]] = {
            "matmul": (matmul, cpu_checks.check_matmul, [(form,) for form in forms]),
            "attention": (NativeAttention, cpu_checks.check_attention, [(jnp.dtype(pool_dtype),)]),
            "rowwise": (NativeRowwise, cpu_checks.check_rowwise, [(dtype,)]),
            "sampler": (NativeSampler, cpu_checks.check_sampler, [()]),
        }
        if find_modules(self._model, LatentAttention):
            types = jnp.dtype(pool_dtype), dtype
            operations["attention"] = NativeAttention, cpu_checks.check_latent_attention, [types]
        if self._model.tower and self._model.tower.config.two_way:
            operations["attention"] = NativeAttention, cpu_checks.check_two_way_attention, [(jnp.dtype(pool_dtype),)]
        if self._model.cache_layout.num_recurrent_layers:
            operations["recurrence"] = NativeRecurrence, cpu_checks.check_recurrence, [()]
        if find_modules(self._model, PoolingHead) or self._model.tower:
            whole = partial(NativeWholeAttention, may_round=self._model.tower is not None and dtype == jnp.bfloat16)
            operations["whole_attention"] = whole, cpu_checks.check_whole_attention, [()]
        targets = self._targets()
        return {operation: self._native(operation, targets, *how) for operation, how in operations.items()}

    def _targets(self) -> list[Target]:
        """The instruction sets to try, in order. Hosts must all take the same, since they must all round alike."""
        wanted, own = self._args.cpu_kernels, runnable_targets()
        of_each = of_every_host(self._args, "instruction sets", [target.name for target in own])
        common = [target for target in own if all(target.name in names for names in of_each)]
        if wanted not in ("auto", "xla", *(target.name for target in common)):
            names = ", ".join(["auto", *(target.name for target in common)])
            raise StartupError(f"cpu_kernels is {wanted}, which this processor lacks. Use {names} or xla.")
        return [target for target in common if wanted in ("auto", target.name)]

    def _native(
        self, operation: str, targets: list[Target], make: Any, check: Any, cases: list[tuple[Any, ...]]
    ) -> Any:
        """The kernel of the first instruction set that passes."""
        wanted = getattr(self._args, _OPTIONS[operation]) if operation in _OPTIONS else "auto"
        if wanted == "xla" or (wanted == "auto" and self._args.cpu_kernels == "xla"):
            return None
        problem: str | None = "cpu_kernels is xla" if self._args.cpu_kernels == "xla" else "it needs AVX2 or NEON"
        machine = processor_features(), jaxlib.__version__
        for target in targets:
            try:
                kernel = make(library=open_library(target))
                checks = (partial(check, kernel, *case) for case in cases)
                problem = self._first_problem(checks, CheckingKernel(option="cpu_kernels"), machine)
            except OSError as error:
                problem = str(error)
            problem = self._agreed(operation, problem)
            if problem is None:
                return kernel
            if target is not targets[-1]:
                logger.warning("The %s kernel for %s is not used: %s.", operation, target.name, problem)
        return self._fall_back(operation, "native", problem)

    def _first_problem(self, checks: Iterable[_Check], news: CheckingKernel, machine: Any) -> str | None:
        """A pass is remembered, since checking would take most of a warm start."""
        for check in checks:
            key = repr((check.func.__name__, check.args, check.keywords, machine))
            if self._passes.get(key):
                continue
            self._send(news)  # If the check takes the core down, the front changes the option for the next one.
            with jax.default_device(self._device):
                problem = guarded(check)
                if problem:  # A CUDA fault spoils the process for good. If so, this raises, and the core ends.
                    jnp.zeros(2).sum().block_until_ready()
            self._send(Alive())
            if problem:
                return problem
            self._passes.put(key, b"passed")
        return None

    def _agreed(self, subject: str, problem: str | None) -> str | None:
        return next(filter(None, of_every_host(self._args, subject, problem)), None)

    def _fall_back(self, operation: str, kind: str, problem: str | None) -> None:
        """Raises if the options insist on this kernel."""
        name = f"{kind.replace('pallas', 'Pallas')} {operation} kernel"
        option = _OPTIONS.get(operation)
        if option and getattr(self._args, option) == kind:
            raise StartupError(f"The {name} cannot be used: {problem}. Set {option} to auto.")
        if kind == "native" and self._args.cpu_kernels != "auto":
            raise StartupError(f"The {name} cannot be used: {problem}. Set cpu_kernels to auto.")
        loss = "is slower, and whose bits depend on the batch" if kind == "native" else "is slower"
        logger.warning("In place of the %s, XLA serves, which %s: %s.", name, loss, problem)
