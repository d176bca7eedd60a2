"""One model over several hosts: host 0's core schedules, and every host's runner gets the same calls."""
