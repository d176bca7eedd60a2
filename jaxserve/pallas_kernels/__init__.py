"""Kernels, each beside its XLA fallback."""
