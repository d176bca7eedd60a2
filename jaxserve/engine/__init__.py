"""The front: the truth about every request, and the supervisor of a core that holds only caches."""
