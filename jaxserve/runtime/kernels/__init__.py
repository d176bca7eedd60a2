"""Picks a kernel for each operation, and trusts one only once it has matched its XLA fallback."""
