"""Pages, snapshots and the prefix cache."""
