"""Runs the parts of the check against a deadline, and keeps their findings. It imports no JAX."""
