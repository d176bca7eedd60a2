"""Measure the figures of docs/reference/performance.md, and print them as its table.

Flags that are not listed here follow the names, and go to `jaxserve serve` for the figures that start a server.
"""

import argparse
import asyncio
import inspect
import sys
import time
from pathlib import Path
from typing import Any

import jaxserve
from jaxserve.bench.figures import embedding, features, large_inputs, outliving, pictures, resilience, speed
from jaxserve.bench.figures.harness import Rows, Setup

PAGE = Path(jaxserve.__file__).parents[1] / "docs/reference/performance.md"
HEADER = "| Name | Measure | Result |\n|---|---|---|\n"

FIGURES = {
    name: function
    for module in (speed, outliving, resilience, features, large_inputs, embedding, pictures)
    for name, function in inspect.getmembers(module, inspect.isfunction)
    if function.__module__ == module.__name__ and not name.startswith("_")
}
QUICK = ["speed", "roofline", "long_context", "long_prompts", "start_up", "recovery", "drafts", "swap", "structured"]


def as_markdown(name: str, rows: Rows) -> str:
    return "".join(f"| `{name}` | {measure} | {result} |\n" for measure, result in rows.items())


def with_rows(page: str, name: str, rows: Rows) -> str:
    """The page, with these rows in place of the figure's old ones, or at the table's end if it had none."""
    before, _, rest = page.partition(HEADER)
    table, _, after = rest.partition("\n\n")
    figures: dict[str, str] = {}
    for line in table.splitlines():
        owner = line.split("`")[1]
        figures[owner] = f"{figures.get(owner, '')}{line}\n"
    figures[name] = as_markdown(name, rows)
    return f"{before}{HEADER}{''.join(figures.values())}\n{after}"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m jaxserve.bench.figures", description=__doc__, allow_abbrev=False)
    others = ", ".join(name for name in FIGURES if name not in QUICK)
    add = parser.add_argument
    add("names", nargs="*", choices=FIGURES, metavar="NAME", help=f"Default: {', '.join(QUICK)}. Others: {others}.")
    add("--write", action="store_true", help="Replace the measured figures' rows in the page.")
    add("--model", default=Setup.model, help="Default: %(default)s.")
    add("--rounds", type=int, choices=range(1, 10), default=Setup.rounds, help="Default: %(default)s.")
    peer: dict[str, Any] = {"action": "append", "default": [], "metavar": "NAME=COMMAND"}
    add("--peer", **peer, help='For speed. Its last line is {"single": X, "batch": X, "prefill": X}, in tokens/s.')
    add("--int8-peer", **peer, help="The same, for speed_int8.")
    add("--int4-folder", metavar="DIR", help="For quantised. jaxserve.bench.figures.write_int4 writes one.")
    return parser


def main(arguments: list[str] | None = None) -> None:
    parser = _parser()
    parsed, flags = parser.parse_known_args(arguments)
    if parsed.write and (flags or parsed.model != Setup.model or parsed.rounds != Setup.rounds):
        parser.error("The page is for the default model, flags and rounds. Leave out --write, or those.")
    if parsed.write and not PAGE.exists():
        parser.error(f"--write needs a checkout, and {PAGE} does not exist.")
    setup = Setup(
        model=parsed.model,
        flags=flags,
        rounds=parsed.rounds,
        peers=dict(peer.split("=", 1) for peer in parsed.peer),
        int8_peers=dict(peer.split("=", 1) for peer in parsed.int8_peer),
        int4_folder=parsed.int4_folder,
    )
    print(HEADER, end="", flush=True)
    for name in parsed.names or QUICK:
        started = time.monotonic()
        figure = FIGURES[name]
        rows = asyncio.run(figure(setup)) if inspect.iscoroutinefunction(figure) else figure(setup)
        print(as_markdown(name, rows), end="", flush=True)
        print(f"{name} took {time.monotonic() - started:.0f} s.", file=sys.stderr)
        if parsed.write:
            PAGE.write_text(with_rows(PAGE.read_text(), name, rows))


if __name__ == "__main__":
    main()
