"""Say whether a model fits some GPUs, from its config alone. It needs no GPU, and downloads no weights."""

import argparse
import re

from jaxserve.cli.flags import add_flags, engine_args
from jaxserve.config import EngineArgs, ServerArgs
from jaxserve.pallas_kernels.gpus import ARCHITECTURES

USAGE = "jaxserve plan MODEL --gpu NAME [options of jaxserve serve]"

GPU_MIB = {card: mib for architecture in ARCHITECTURES.values() for card, mib in architecture.cards.items()}


def gpu_memory(text: str) -> int:
    name = re.sub(r"[\s_-]", "", text).upper()
    known = {known.replace("-", ""): size for known, size in GPU_MIB.items()} | {"A100": GPU_MIB["A100-80GB"]}
    if name in known:
        return known[name] << 20
    if size := re.fullmatch(r"([1-9]\d{0,3}(?:\.\d+)?)GI?B?", name):
        return int(float(size[1]) * 2**30)
    raise argparse.ArgumentTypeError(f"must be a size, such as 48GiB, or one of {', '.join(sorted(GPU_MIB))}")


def configure(parser: argparse.ArgumentParser) -> None:
    about = f"A size, such as 48GiB, or one of {', '.join(sorted(GPU_MIB))}. A100 means 80 GB."
    parser.add_argument("--gpu", required=True, type=gpu_memory, metavar="NAME", help=about)
    add_flags(parser, EngineArgs)
    add_flags(parser, ServerArgs, hidden=True)  # So that a whole serve line can be pasted.


def run(parsed: argparse.Namespace) -> int:
    args = engine_args(parsed)
    from jaxserve.files.model_files import ModelFiles
    from jaxserve.runtime.startup.blueprint import Blueprint
    from jaxserve.runtime.startup.budget import Budget, Machine, advise
    from jaxserve.runtime.startup.compiling import compiles_at_once

    files = ModelFiles.find(args.model, revision=args.revision, download_dir=args.download_dir)
    blueprint, machine = Blueprint.read(args, files), Machine(memory=parsed.gpu)
    blueprint.log_what_is_not_used(files)
    budget = Budget.of(blueprint, machine)
    limits, context = budget.shapes.limits, budget.shapes.max_model_len
    stored = blueprint.quantisation.method or blueprint.dtype.dtype.name
    gpus = f"{args.tensor_parallel_size} x {parsed.gpu / 2**30:.1f} GiB"
    at_once = compiles_at_once(budget.usable, budget.compiling, machine.defaults.parallel_compiles)
    rows = {
        f"Usable, at a utilization of {args.gpu_memory_utilization:g}": budget.usable,
        f"Weights, in {stored}": budget.weights,
        f"State for {limits.num_slots} sequences": budget.state,
        "Working memory, estimated": budget.working,
        "KV cache": limits.num_pages * budget.page_bytes,
        f"  one context of {context:,} tokens takes": limits.pages_for(context) * budget.page_bytes,
        f"Compiling, {at_once} at a time, before all that": at_once * budget.compiling,
    }
    print(f"{blueprint.family.ARCHITECTURES[0]} on {gpus}. Each GPU:\n")
    for title, size in rows.items():
        print(f"  {title:<44}{size / 2**30:8.2f} GiB")
    if not budget.fits:
        print(
            f"\nIt does not fit, by {(budget.needed - budget.usable) / 2**30:.2f} GiB.",
            advise(blueprint, files, machine),
        )
        return 1
    if budget.longest_context < context:
        print(f"\nIt fits, with a context of up to {budget.longest_context:,} tokens.")
    else:
        print(f"\nIt fits. The KV cache holds {limits.num_pages / limits.pages_for(context):.1f} whole contexts.")
    return 0
