"""What every route shares of HTTP: the socket, its limits, keys, origins and writing."""
