"""What start-up needs of jax.distributed.

Two of JAX's private names are used, here alone: its store of keys and values, and its maker of CPU clients.
"""

import json
import os
import socket
from typing import Any

import jax
from jax._src import distributed, xla_bridge
from jax._src.lib import _jax
from jax.extend.backend import register_backend_factory

from jaxserve.config import EngineArgs

_FOREVER_MS = 7 * 24 * 3600 * 1000  # A host that is lost or stuck ends the wait by ending the group.


def connect_hosts(args: EngineArgs) -> None:
    """By now the hosts have met, and `master_port` is the one that host 0 has picked for this."""
    address = f"[{args.master_addr}]" if ":" in args.master_addr else args.master_addr
    os.environ["no_grpc_proxy"] = args.master_addr  # noqa: SIM112
    jax.config.update("jax_check_proxy_envs", False)
    # Hosts that share out the tuning must all compile, and one may have found the program in its cache.
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_shard_autotuning=false".strip()
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    jax.distributed.initialize(
        f"{address}:{args.master_port}",
        args.nnodes,
        args.node_rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=f"{address}:{args.master_port}",
    )

    def cpu_client() -> Any:
        # Left alone, gloo listens wherever the host's name leads, which on many systems is a loopback address.
        store: Any = distributed.global_state.client
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(store, hostname=_own_address(args)))

    register_backend_factory("cpu", cpu_client, priority=0, fail_quietly=False)


def of_every_host[T](args: EngineArgs, subject: str, value: T) -> list[T]:
    """Each host's value, by rank. Unlike a collective, this bears with a slow host."""
    if args.nnodes == 1:
        return [value]
    store: Any = distributed.global_state.client
    turn = len(store.key_value_dir_get(f"jaxserve/{subject}/{args.node_rank}/"))  # A subject may come up again.
    keys = [f"jaxserve/{subject}/{rank}/{turn}" for rank in range(args.nnodes)]
    store.key_value_set(keys[args.node_rank], json.dumps(value))
    return [json.loads(store.blocking_key_value_get(key, _FOREVER_MS)) for key in keys]


def _own_address(args: EngineArgs) -> str:
    """The one from which host 0 is reached. Connecting a datagram socket sends nothing."""
    family = socket.AF_INET6 if ":" in args.master_addr else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((args.master_addr, args.master_port))
        return probe.getsockname()[0]
