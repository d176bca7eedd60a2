"""Gives a core the host's page store, and sizes that if it is the first."""

import logging
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import jax
import msgspec

from jaxserve.config import EngineArgs
from jaxserve.config.machine import available_memory
from jaxserve.protocol.messages import CoreInfo, Start
from jaxserve.protocol.stores import Stores
from jaxserve.runtime.cache.page_store import PageStore
from jaxserve.runtime.execution.copier import Copier, entry_sizes
from jaxserve.runtime.execution.runner import Runner
from jaxserve.runtime.scheduling.limits import Limits
from jaxserve.runtime.startup.sizing import GIB

logger = logging.getLogger(__name__)

_LEAST_WANTED = GIB


def open_copier(message: Start, runners: Sequence[Runner], limits: Limits, info: CoreInfo) -> Copier | None:
    """Call it once the weights are in, so that their memory does not count as free."""
    if not limits.has_store:
        return None
    args = EngineArgs(**message.args)
    sizes = entry_sizes(runners)
    devices: set[jax.Device] = runners[0].cache.pool[0].sharding.addressable_devices
    pools = sizes.page * limits.num_pages * args.data_parallel_size
    budget = budget_for(args, pools=pools, are_pools_on_host=next(iter(devices)).platform == "cpu")
    namespace = msgspec.msgpack.encode([info.identity, message.generation])
    with _file_for(message.stores) as descriptor:
        is_new = not os.fstat(descriptor).st_size
        store = PageStore(descriptor, sizes, budget=budget, namespace=namespace, num_devices=len(devices))
    if is_new:
        tokens = store.pages.shelf.capacity * limits.page_size // len(limits.windows)
        logger.info("The page store may take %.1f GiB of host memory, for %s tokens.", budget / GIB, f"{tokens:,}")
    return Copier(store, runners, limits)


def budget_for(args: EngineArgs, *, pools: int, are_pools_on_host: bool) -> int:
    """This host's bytes. `pools` are those of all its replicas, which on a CPU have yet to be committed."""
    if args.swap_space is not None:
        return int(args.swap_space * GIB) * args.data_parallel_size // args.nnodes
    available = available_memory()
    spare = max(available - pools, available // 4) if are_pools_on_host else available
    return min(max(2 * pools, _LEAST_WANTED), spare // 2)


@contextmanager
def _file_for(stores: Stores | None) -> Iterator[int]:
    """The host's, or else one that ends with this core."""
    if stores:
        yield stores.pages
    else:
        with tempfile.TemporaryFile() as private:
            yield private.fileno()
