"""Reading weights from disk onto devices."""
