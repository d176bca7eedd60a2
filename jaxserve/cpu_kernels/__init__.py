"""The CPU's kernels: C++ in src/, called through `jax.ffi`. See docs/cpu-kernels.md."""
