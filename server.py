"""`python server.py MODEL` is `jaxserve serve MODEL`."""

import sys

from jaxserve.cli import main

if __name__ == "__main__":
    sys.exit(main(["serve", *sys.argv[1:]]))
