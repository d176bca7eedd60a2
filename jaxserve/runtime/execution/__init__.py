"""Compiles programs, and runs plans on the devices."""
