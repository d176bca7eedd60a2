"""From a socket to a checked call: the upload, its price, and the processes that read it."""
