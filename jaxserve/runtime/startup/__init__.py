"""From options to a runner that is loaded, compiled and checked."""
