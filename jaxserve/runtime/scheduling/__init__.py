"""Decides what each step computes. None of it imports JAX."""
