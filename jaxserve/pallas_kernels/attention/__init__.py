"""Paged attention: the GPU's kernel, and its XLA fallback."""
