"""From a constraint on the output to a compiled grammar."""
