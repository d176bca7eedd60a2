"""The HTTP server: one folder for each wire format, over shared guards and plumbing."""
