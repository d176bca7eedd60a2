"""The trials of `jaxserve chaos`: faults, a soak, and costly calls."""
