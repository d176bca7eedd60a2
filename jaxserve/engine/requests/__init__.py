"""Each request's state, and how news of it reaches its caller."""
