"""Say whether a model fits some GPUs, from its config alone. It needs no GPU, and downloads no weights."""

import argparse
import re
from typing import TYPE_CHECKING, NamedTuple

from jaxserve.cli.flags import add_flags, engine_args
from jaxserve.config import EngineArgs, ServerArgs
from jaxserve.pallas_kernels.gpus import ARCHITECTURES

if TYPE_CHECKING:
    from jaxserve.runtime.startup.budget import Budget

USAGE = "jaxserve plan MODEL --gpu NAME [options of jaxserve serve]"

_USUAL_PCIE_GENERATION = 4
_BUS_SHARE = 0.75
"""Of a bus's nominal speed, what a large copy is assumed to get."""


class Card(NamedTuple):
    memory: int
    pcie_generation: int = _USUAL_PCIE_GENERATION

    @property
    def bytes_per_second(self) -> float:
        """From the host. 16 lanes of PCIe 4 carry 32 GB/s, and each generation doubles that."""
        return _BUS_SHARE * 32e9 * 2 ** (self.pcie_generation - 4)


CARDS = {
    name: Card(mib << 20, architecture.pcie_generation)
    for architecture in ARCHITECTURES.values()
    for name, mib in architecture.cards.items()
}


def read_card(text: str) -> Card:
    name = re.sub(r"[\s_-]", "", text).upper()
    known = {known.replace("-", ""): card for known, card in CARDS.items()} | {"A100": CARDS["A100-80GB"]}
    if name in known:
        return known[name]
    if size := re.fullmatch(r"([1-9]\d{0,3}(?:\.\d+)?)GI?B?", name):
        return Card(int(float(size[1]) * 2**30))
    raise argparse.ArgumentTypeError(f"must be a size, such as 48GiB, or one of {', '.join(sorted(CARDS))}")


def configure(parser: argparse.ArgumentParser) -> None:
    about = f"A size, such as 48GiB, or one of {', '.join(sorted(CARDS))}. A100 means 80 GB."
    parser.add_argument("--gpu", required=True, type=read_card, metavar="NAME", help=about)
    add_flags(parser, EngineArgs)
    add_flags(parser, ServerArgs, hidden=True)  # So that a whole serve line can be pasted.


def run(parsed: argparse.Namespace) -> int:
    args = engine_args(parsed)
    from jaxserve.files.model_files import ModelFiles
    from jaxserve.runtime.startup.blueprint import Blueprint
    from jaxserve.runtime.startup.budget import Budget, Machine, advise
    from jaxserve.runtime.startup.compiling import compiles_at_once

    files = ModelFiles.find(args.model, revision=args.revision, download_dir=args.download_dir)
    blueprint, machine = Blueprint.read(args, files), Machine(memory=parsed.gpu.memory)
    blueprint.log_what_is_not_used(files)
    budget = Budget.of(blueprint, machine)
    limits, context = budget.shapes.limits, budget.shapes.max_model_len
    stored = blueprint.quantisation.method or blueprint.dtype.dtype.name
    gpus = f"{args.tensor_parallel_size} x {machine.memory / 2**30:.1f} GiB"
    at_once = compiles_at_once(budget.usable, budget.compiling, machine.defaults.parallel_compiles)
    rows = {
        f"Usable, at a utilization of {args.gpu_memory_utilization:g}": budget.usable,
        f"Weights, in {stored}": budget.weights,
        **({"  of which the vision tower's": budget.tower_weights} if limits.tower else {}),
        f"State for {limits.num_slots} sequences": budget.state - budget.tower_memory,
        **(
            {f"Pictures, of up to {limits.tower.most_tokens:,} tokens each": budget.tower_memory}
            if limits.tower
            else {}
        ),
        "Working memory, estimated": budget.working,
    }
    if not blueprint.pooler:
        rows["KV cache"] = limits.num_pages * budget.page_bytes
        rows[f"  one context of {context:,} tokens takes"] = limits.pages_for(context) * budget.page_bytes
    rows[f"Compiling, {at_once} at a time, before all that"] = at_once * budget.compiling
    print(f"{blueprint.family.ARCHITECTURES[0]} on {gpus}. Each GPU:\n")
    for title, size in rows.items():
        print(f"  {title:<44}{size / 2**30:8.2f} GiB")
    if not budget.fits:
        print(
            f"\nIt does not fit, by {(budget.needed - budget.usable) / 2**30:.2f} GiB.",
            advise(blueprint, files, machine),
        )
        return 1
    _print_recovery(budget, parsed.gpu, args)
    if blueprint.pooler:
        print(f"\nIt fits, with inputs of up to {context:,} tokens. It keeps no cache.")
    elif budget.longest_context < context:
        print(f"\nIt fits, with a context of up to {budget.longest_context:,} tokens.")
    else:
        print(f"\nIt fits. The KV cache holds {limits.num_pages / limits.pages_for(context):.1f} whole contexts.")
    return 0


def _print_recovery(budget: "Budget", card: Card, args: EngineArgs) -> None:
    limits, context = budget.shapes.limits, budget.longest_context
    gpus_a_host = args.tensor_parallel_size // args.nnodes
    copies = {
        f"Weights, from {budget.weights * gpus_a_host / 2**30:.1f} GiB of the host's memory": budget.weights,
    }
    if budget.page_bytes:
        copies[f"Each live context of {context:,} tokens"] = limits.pages_for(context) * budget.page_bytes
        copies["A whole KV cache of live contexts"] = limits.num_pages * budget.page_bytes
    speed = card.bytes_per_second
    print(f"\nRecovery, an estimate for {speed / 1e9:.0f} GB/s to each GPU (PCIe {card.pcie_generation}):\n")
    for title, size in copies.items():
        print(f"  {title:<46}{size / speed:6.2f} s")
    print("\n  Opening the GPUs and loading the programs come on top, and GPUs that share a link take longer.")
    if not args.keep_weights:
        print("  With --no-keep-weights, the weights take as long as their files take to read.")
