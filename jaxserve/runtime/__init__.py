"""The core: the process that owns the devices and holds nothing but caches."""
