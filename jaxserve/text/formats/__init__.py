"""The ways in which models write tool calls and reasoning: how to read each as it streams, and how to enforce it."""
