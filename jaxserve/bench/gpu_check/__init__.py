"""Checks and times the kernels and the engine on a real GPU."""
