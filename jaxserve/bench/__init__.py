"""Instruments: benchmarks, the chaos run and the GPU check."""
