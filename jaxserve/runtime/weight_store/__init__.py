"""Weights that outlive a core, in memory that its front holds."""
