"""What the benchmarking notebook runs: one sweep of load on several servers, and its report."""
