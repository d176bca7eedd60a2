"""Runs and compiles Mosaic GPU kernels without a GPU. Every use of a private JAX name in the tests is here."""

import os
import tempfile
from collections import defaultdict, deque
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src import callback, dispatch
from jax._src.pallas.mosaic_gpu import primitives
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, jaxpr_interpret
from jax.experimental import topologies
from jax.experimental.mosaic.gpu import core as mosaic_core
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxserve.bench.gpu_check.lowering import lowering_as

SHARED_MEMORY_BYTES = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}
"""The most that one block may have, by compute capability."""


@cache
def install_interpreter_shims():
    """Teach Pallas's GPU interpreter mma, cp.async, late wgmma and register views. Returns a kernel's `interpret`.

    A race, or a copy that is never awaited, then raises from the computation. Call `reset_interpreter` after that.
    """
    interpreter = jaxpr_interpret.JaxprInterpreter
    interpret_copy, interpret_jaxpr = interpreter._interpret_copy_gmem_to_smem_p, interpreter.interpret
    finish_block, finish_thread = gpu_callbacks.cluster_finished, gpu_callbacks.kernel_thread_finished
    interpret_arithmetic, copies = interpreter._interpret_arithmetic_primitive, _LateCopies()
    products = _LateProducts()

    def on_host(function, self, token, *arguments):
        location = self.mesh_location, self.thread
        return callback.io_callback(function, gpu_callbacks.TOKEN_SHAPE_DTYPE, token, *location, *arguments), []

    def copy_or_wait(self, eqn, token, get_inputs):
        if "wait" in eqn.params:
            return on_host(eqn.params["wait"], self, token, eqn.params["n"])
        if eqn.params["has_barrier"]:
            return interpret_copy(self, eqn, token, get_inputs)
        source, target, *leaves = get_inputs()
        source_tree, target_tree = eqn.params["src_transforms_treedef"], eqn.params["dst_transforms_treedef"]
        source_view = source_tree.unflatten(leaves[: source_tree.num_leaves])
        target_view = target_tree.unflatten(leaves[source_tree.num_leaves :])
        return on_host(copies.start, self, token, source, source_view, target, target_view)

    def interpret(self, jaxpr, token, *arguments):
        # The interpreter has no hook for a new primitive with effects, so a wait travels disguised as a copy.
        waits = {primitives.wait_gmem_to_smem_p: copies.wait, primitives.wgmma_wait_p: products.wait}
        eqns = [
            eqn.replace(primitive=primitives.copy_gmem_to_smem_p, params=eqn.params | {"wait": waits[eqn.primitive]})
            if eqn.primitive in waits
            else eqn
            for eqn in jaxpr.eqns
        ]
        view = SimpleNamespace(constvars=jaxpr.constvars, invars=jaxpr.invars, outvars=jaxpr.outvars, eqns=eqns)
        return interpret_jaxpr(self, view, token, *arguments)

    def view_registers(self, eqn, token, get_inputs):
        assert eqn.params["mgpu_fn"].__name__ == "view_registers", "The interpreter cannot run other inline code."
        (old,), (old_layout,), (new,) = get_inputs(), eqn.params["flat_arg_types"], eqn.params["flat_ret_ty"]
        assert np.array_equal(_bytes_by_thread(old, old_layout), _bytes_by_thread(new, new.layout)), "Bytes would move."
        return token, [old.view(new.dtype)]

    def arithmetic(self, eqn, get_inputs):
        if eqn.primitive is primitives.mma_p:
            return jax.pure_callback(_tensor_core, eqn.outvars[0].aval, *get_inputs())
        return keep_subnormals(self, eqn, get_inputs)

    def keep_subnormals(self, eqn, get_inputs):
        """XLA's CPU code reads a subnormal as zero, and a GPU does not."""
        product = interpret_arithmetic(self, eqn, get_inputs)
        if eqn.primitive is not lax.mul_p or product.dtype != jnp.bfloat16:
            return product
        left, right = (jnp.asarray(value, jnp.bfloat16) for value in get_inputs())
        bits = left.view(jnp.int16)
        fraction = (jnp.where(bits < 0, -(bits & 127), bits) / 128).astype(jnp.float32)
        small = fraction * lax.optimization_barrier(right.astype(jnp.float32) * 2.0**-126)
        return jnp.where(bits & 0x7F80 == 0, small.astype(jnp.bfloat16), product)

    def check_block(*, token):
        if gpu_callbacks.get_races().races_found:
            raise AssertionError("The interpreter detected a race.")
        return finish_block(token=token)

    def check_thread(*, thread, **arguments):
        copies.assert_none_in_flight(thread)
        return finish_thread(thread=thread, **arguments)

    interpreter._interpret_copy_gmem_to_smem_p, interpreter.interpret = copy_or_wait, interpret
    interpreter._interpret_inline_mgpu_p, interpreter._interpret_arithmetic_primitive = view_registers, arithmetic
    gpu_callbacks.wgmma, gpu_callbacks.wgmma_accumulator_deref = products.start, products.read_accumulator
    gpu_callbacks._get = products.read_after_waiting
    gpu_callbacks.cluster_finished, gpu_callbacks.kernel_thread_finished = check_block, check_thread
    return plgpu.InterpretGPUParams(detect_races=True)


def reset_interpreter():
    """Discard what a kernel that raised has left behind, which would otherwise fail the next one too."""
    gpu_callbacks.reset_gpu_interpret_mode_state()
    dispatch.runtime_tokens.clear()


def _bytes_by_thread(array, layout):
    """For each of a block's 128 threads, the array's byte offsets in the order in which its registers hold them."""
    layout, size = layout.to_mgpu(), array.dtype.itemsize
    strides = layout.tiling.tile_strides((array.shape[1] * size, size))
    offsets = np.tensordot(strides, np.indices(layout.tiling.tile_shape(array.shape)), 1)
    threads = [axis for axis in (*layout.warp_dims, *layout.lane_dims) if axis != plgpu.Replicated(1)]
    offsets = np.moveaxis(offsets, (*threads, layout.vector_dim), (*range(len(threads)), -1))
    return (offsets[..., None] + np.arange(size)).reshape(128, -1)


def _tensor_core(sums, left, right):
    """Add a product one instruction at a time, each rounded once, so that no row or column depends on the others."""
    sums, depth = np.asarray(sums), 32 // left.dtype.itemsize
    with np.errstate(all="ignore"):
        left, right = np.asarray(left).astype(np.float64), np.asarray(right).astype(np.float64)
        for start in range(0, len(right), depth):
            sums = (sums + left[:, start : start + depth] @ right[start : start + depth]).astype(sums.dtype)
    return sums


class _LateProducts:
    """wgmma at its least forgiving: its operands must be committed when it starts, and it reads them when awaited."""

    def __init__(self):
        self.read = gpu_callbacks._get

    def start(self, *, token, mesh_location, thread, source_info=None, a_is_value=False, **operands):
        sums, left, right = (
            (np.array(operands[f"{name}_allocation_key_as_array"]), operands[f"{name}_transforms"])
            for name in ("acc", "a", "b")
        )
        committed = gpu_callbacks._get_shared_memory().get_clock(thread).async_smem_clock
        for operand in [right] if a_is_value else [left, right]:
            clock = SimpleNamespace(generic_clock=committed)
            self.read(token, mesh_location, thread, *operand, clock=clock, source_info=source_info)
        self._queue(thread).append((sums, left, right, a_is_value))
        return token

    def wait(self, token, location, thread, allowed):
        queue, memory = self._queue(thread), gpu_callbacks._get_shared_memory()
        while len(queue) > int(allowed):
            sums, left, right, left_is_value = queue.popleft()
            left = left[0] if left_is_value else self.read(token, location, thread, *left)[1]
            _, right = self.read(token, location, thread, *right)
            # Registers cannot race, and the detector would take those of successive blocks for the same ones.
            _, before = self.read(token, location, None, *sums)
            key = gpu_callbacks.HostAllocationKey.from_array(sums[0])
            place = memory.access(key, jax.tree.map(int, sums[1]))
            memory.store_buffer_content(key, place, _tensor_core(before, left, right), thread)
            memory.commit_smem(thread)  # These reads need no fence before TMA's writes.
        return token

    def read_accumulator(self, *, token, mesh_location, thread, acc_allocation_key_as_array, wait_n, source_info=None):
        if wait_n is not None:
            self.wait(token, mesh_location, thread, wait_n)
        return self.read(token, mesh_location, thread, acc_allocation_key_as_array, ())

    def read_after_waiting(self, token, location, thread, key, *arguments, **options):
        """Only the end of `run_state` reads an accumulator as it would any buffer, and that waits for every product."""
        if thread is not None and any(np.array_equal(key, sums[0]) for sums, *_ in self._queue(thread)):
            self.wait(token, location, thread, 0)
        return self.read(token, location, thread, key, *arguments, **options)

    def _queue(self, thread):
        """It is kept with the interpreter's memory, so that a failed kernel leaves nothing for the next."""
        return vars(gpu_callbacks._get_shared_memory()).setdefault("products", defaultdict(deque))[thread]


class _LateCopies:
    """cp.async at its least forgiving: the target turns to rubbish at once, and the data lands only when awaited."""

    def __init__(self):
        self.in_flight = defaultdict(deque)

    def start(self, token, location, thread, source, source_view, target, target_view):
        _, data = gpu_callbacks._get(token, location, thread, source, source_view)
        rubbish = ~data if np.issubdtype(data.dtype, np.integer) else np.full_like(data, np.nan)
        gpu_callbacks._swap(token, location, thread, target, target_view, rubbish, None)
        self.in_flight[int(thread.device_id)].append((target, target_view, data))
        return token

    def wait(self, token, location, thread, allowed):
        queue = self.in_flight[int(thread.device_id)]
        while len(queue) > int(allowed):
            gpu_callbacks._swap(token, location, thread, *queue.popleft(), None)
        return token

    def assert_none_in_flight(self, thread):
        assert not self.in_flight.pop(int(thread.device_id), None), "A block ended with copies in flight."


def absent_gpus(sm, count=1):
    """Devices of compute capability `sm` to compile for, under `compiling_for(sm)`. Nothing can run on them."""
    shared = SHARED_MEMORY_BYTES[sm]
    extension = "ACCELERATED_FEATURES" if sm >= 90 else "NONE"  # As XLA describes a real card: sm_120a, not sm_120.
    device = {
        "cuda_compute_capability": f"{{ major: {sm // 10} minor: {sm % 10} feature_extension: {extension} }}",
        # Without these, jax 0.11.2 assumes a CUDA too old to put loops into a graph.
        "compile_time_toolkit_version": '"12.9.0"',
        "driver_version": '"12.9.0"',
        "runtime_version": '"12.9.0"',
        "core_count": 108,
        "fpus_per_core": 128,
        "clock_rate_ghz": 1.5,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 1536,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "registers_per_block_limit": 2**16,
        "registers_per_core_limit": 2**16,
        "shared_memory_per_block": 48 * 1024,
        "shared_memory_per_block_optin": shared,
        "shared_memory_per_core": shared + 1024,
        "l2_cache_size": 6 * 2**20,
        "memory_bandwidth": 10**12,
        "device_memory_size": 80 * 2**30,
    }
    fields = " ".join(f"{name}: {value}" for name, value in device.items())
    target = f'platform_name: "CUDA" device_description_str: "sm_{sm}" gpu_device_info {{ {fields} }}'
    return topologies.get_topology_desc("absent", "cuda", target_config=target, topology=f"1x1x{count}").devices


@contextmanager
def compiling_for(sm):
    """Lower Mosaic GPU kernels for compute capability `sm`, and refuse one that needs too much shared memory."""
    with lowering_as(sm), mosaic_core.artificial_shared_memory_limit(SHARED_MEMORY_BYTES[sm]):
        yield


def compile_with_log(lowered):
    """Also return the PTX and ptxas's report, if MOSAIC_GPU_DUMP_PTX and MOSAIC_GPU_DUMP_PTXAS ask for them."""
    with tempfile.NamedTemporaryFile() as capture:  # Mosaic prints from C++, so only the file descriptor sees it.
        stdout = os.dup(1)
        os.dup2(capture.fileno(), 1)
        try:
            compiled = lowered.compile()
        finally:
            os.dup2(stdout, 1)
            os.close(stdout)
        return compiled, Path(capture.name).read_text()
