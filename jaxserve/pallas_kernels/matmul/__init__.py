"""Products with plain or packed matrices: the GPU's kernel, and its XLA fallback."""
