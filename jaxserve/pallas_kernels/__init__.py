"""Kernels, each beside its XLA twin."""
