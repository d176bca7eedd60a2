"""One core over several hosts."""
