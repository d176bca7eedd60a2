"""The page at the server's root: a chat box and live figures."""
