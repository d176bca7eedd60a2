"""The CPU's kernels: C++ in src/, called through `jax.ffi`. See docs/internals/cpu-kernels.md."""
