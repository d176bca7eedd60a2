import subprocess
import sys

import pytest

from jaxserve.protocol.stores import Stores, locked

HOLDER = """
import sys
from jaxserve.protocol.stores import locked
with locked(int(sys.argv[1])):
    print(flush=True)
    sys.stdin.read()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs memfd")
def test_lock_excludes_an_heir_of_the_descriptor_and_dies_with_its_holder():
    stores = Stores.create()
    command = [sys.executable, "-c", HOLDER, str(stores.pages)]
    with subprocess.Popen(command, pass_fds=[stores.pages], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        with locked(stores.weights, wait=False), pytest.raises(BlockingIOError), locked(stores.pages, wait=False):
            pass
        holder.kill()
    with locked(stores.pages, wait=False):
        stores.close()
