"""What crosses a process or a host: messages, and the one framing. None of it imports JAX."""
