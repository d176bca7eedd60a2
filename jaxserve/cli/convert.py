"""Write a model as an orbax checkpoint, which loads onto any devices. Its tensors are kept bit for bit."""

import argparse
from pathlib import Path

USAGE = "jaxserve convert MODEL DIR [--revision TEXT] [--download-dir TEXT]"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="A Hugging Face name or a folder.")
    parser.add_argument("folder", metavar="DIR", type=Path, help="A new or empty folder, or a checkpoint to replace.")
    parser.add_argument("--revision", metavar="TEXT", help="The branch, tag or commit to download.")
    parser.add_argument("--download-dir", metavar="TEXT", help="Where downloads go. Default: the Hugging Face cache.")


def run(parsed: argparse.Namespace) -> int:
    import logging

    import jax

    from jaxserve.checkpoints.accounting import account_for_every_tensor
    from jaxserve.checkpoints.orbax_files import read_small_files, write_checkpoint
    from jaxserve.checkpoints.tensor_files import stored_tensors
    from jaxserve.config import EngineArgs
    from jaxserve.files.model_files import ModelFiles
    from jaxserve.models.backend import CPU, Backend
    from jaxserve.models.sharding import make_mesh
    from jaxserve.runtime.startup.blueprint import Blueprint
    from jaxserve.telemetry.progress import progress_bar

    jax.config.update("jax_platforms", "cpu")  # Orbax starts JAX, which would claim the memory of any GPU.
    logging.getLogger("jax._src.xla_bridge").setLevel(logging.CRITICAL)
    files = ModelFiles.find(parsed.model, revision=parsed.revision, download_dir=parsed.download_dir)
    blueprint = Blueprint.read(EngineArgs(parsed.model), files)
    used = blueprint.open_tensors()
    account_for_every_tensor(blueprint.knowing(used).build(make_mesh(jax.devices()[:1]), Backend.of(CPU)), used)
    tensors = list(stored_tensors(files))
    size = sum(tensor.stored_bytes for tensor in tensors)
    with progress_bar("Writing weights", size) as advance:
        write_checkpoint(parsed.folder.expanduser(), tensors, read_small_files(files), advance)
    print(f"Wrote {len(tensors):,} tensors, {size / 2**30:.2f} GiB, to {parsed.folder}.")
    return 0
