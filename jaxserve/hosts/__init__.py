"""What the hosts of one model say to each other, and the channel that carries it. None of it imports JAX."""
