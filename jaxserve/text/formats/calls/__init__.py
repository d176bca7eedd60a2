"""Each family's way of writing tool calls."""
