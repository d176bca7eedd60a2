"""The tiles that `gpu_check` found fastest, kept as one JSON file for each kernel and architecture. It imports no JAX.

A kernel reads its entries over its defaults, so an architecture without a file is merely untuned.
"""

import json
from functools import cache
from pathlib import Path

VERSION = 1
PACKAGE = Path(__file__).parents[1]

type Entries = dict[str, dict[str, int]]
"""Each entry has a name of the kernel's choosing, and holds the fields of one tile."""


@cache
def tuned_tiles(kernel: str, compute_capability: int) -> Entries:
    path = PACKAGE / _path(kernel, compute_capability)
    if not path.exists():
        return {}
    stored = json.loads(path.read_text())
    if stored.get("version") != VERSION:
        raise ValueError(f"{path} has version {stored.get('version')}, not {VERSION}. Delete it, or tune again.")
    return stored["tiles"]


def tuned_file(kernel: str, entries: Entries, *, compute_capability: int, card: str) -> dict[str, str]:
    """The file that `tuned_tiles` reads: its path within the package, and its text. Without entries there is none."""
    if not entries:
        return {}
    stored = {"version": VERSION, "measured_on": card, "tiles": dict(sorted(entries.items()))}
    return {_path(kernel, compute_capability): json.dumps(stored, indent=2) + "\n"}


def _path(kernel: str, compute_capability: int) -> str:
    return f"pallas_kernels/tuned/{kernel}-sm{compute_capability}.json"
