"""Check the promise on this machine: start a server, load it, inject real faults and compare every stream."""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

from jaxserve.cli.flags import add_flags, engine_args, positive, server_command
from jaxserve.config import EngineArgs
from jaxserve.errors import StartupError

USAGE = "jaxserve chaos MODEL [options]"


def configure(parser: argparse.ArgumentParser) -> None:
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--faults", type=positive, default=17, help="How many to inject. Default: 17, one of each kind.")
    mode.add_argument(
        "--soak", type=positive, metavar="REQUESTS", help="Inject none: send this many, and look for leaks."
    )
    mode.add_argument(
        "--costly", type=positive, metavar="CALLS", help="Inject none: send this many costly calls beside a stream."
    )
    parser.add_argument("--clients", type=positive, default=32, help="Requests in flight at once. Default: 32.")
    parser.add_argument(
        "--lora-modules", nargs="+", default=[], metavar="NAME=PATH", help="Adapters for some requests to use."
    )
    add_flags(parser, EngineArgs)


def run(parsed: argparse.Namespace) -> int:
    args = engine_args(parsed)
    if parsed.costly and parsed.lora_modules:
        raise StartupError("--costly uses no adapters. Leave --lora-modules out.")
    import asyncio

    from rich.console import Console

    from jaxserve.bench.chaos import costly
    from jaxserve.bench.chaos.faults import FaultFolder
    from jaxserve.bench.chaos.injection import run_chaos
    from jaxserve.bench.chaos.mixed_load import Variety
    from jaxserve.bench.chaos.model_links import ModelLinks
    from jaxserve.bench.chaos.soak import run_soak
    from jaxserve.bench.server_process import ServerProcess
    from jaxserve.telemetry.progress import progress_bar

    print("Starting a server. Its first start compiles, which takes a while.", file=sys.stderr)
    with tempfile.TemporaryDirectory() as scratch:
        folder = FaultFolder(scratch)
        links = ModelLinks(args, Path(scratch, "model"))
        vars(parsed).pop("revision", None)  # The links have it.
        _, flags = server_command(parsed)
        if parsed.lora_modules:
            flags += ["--lora-modules", *parsed.lora_modules]
        adapters = tuple(entry.partition("=")[0] for entry in parsed.lora_modules)
        variety = Variety(has_grammars=not args.skip_tokenizer_init, adapters=adapters)
        own = costly.SERVER_FLAGS if parsed.costly else [f"--max-queued-requests={4 * parsed.clients}"]
        flags = [*own, f"--incident-dir={scratch}/incidents", *flags]
        environment = None if parsed.soak or parsed.costly else folder.environment
        num_calls = parsed.soak or parsed.costly
        with (
            ServerProcess(str(links.folder), flags, environment, api_key=costly.INNOCENT_KEY) as server,
            progress_bar("Calls" if num_calls else "Faults", num_calls or parsed.faults) as advance,
        ):
            shared = {"clients": parsed.clients, "seed": args.seed or 0}
            result: Any
            try:
                if parsed.soak:
                    result = asyncio.run(run_soak(server, variety, requests=parsed.soak, on_request=advance, **shared))
                elif parsed.costly:
                    result = asyncio.run(costly.run_costly(server, calls=parsed.costly, on_call=advance, **shared))
                else:
                    run = run_chaos(server, folder, links, variety, faults=parsed.faults, on_fault=advance, **shared)
                    result = asyncio.run(run)
            except (OSError, RuntimeError) as error:
                print(f"{server.log[-4000:]}\nFAILED: the server stopped answering: {error!r}")
                return 1
    Console().print(*result.tables())
    print("\n".join(f"FAILED: {problem}" for problem in result.problems) or "The promise held.")
    return 1 if result.problems else 0
