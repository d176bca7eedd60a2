"""Load a model for training, and save it for serving."""

import contextlib
import json
import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxserve.checkpoints.loading import load_weights
from jaxserve.checkpoints.orbax_files import read_small_files, write_checkpoint
from jaxserve.checkpoints.saving import tensors_of
from jaxserve.checkpoints.tensor_files import stored_tensors
from jaxserve.checkpoints.tensors import Tensor
from jaxserve.config import EngineArgs
from jaxserve.errors import StartupError
from jaxserve.files.model_files import ModelFiles
from jaxserve.models.backend import Backend, defaults_for
from jaxserve.models.decoder import Decoder
from jaxserve.models.layers.linear import Matrices
from jaxserve.models.sharding import make_mesh
from jaxserve.models.weights import find_modules
from jaxserve.pallas_kernels.matmul.xla import PlainMatmul
from jaxserve.runtime.startup.blueprint import Blueprint
from jaxserve.runtime.startup.devices import nvidia_driver, refuse_an_unchosen_cpu
from jaxserve.training.lora import merged
from jaxserve.training.origin import Origin, origin_of

_OPTIONS = (
    *("dtype", "tensor_parallel_size", "enable_expert_parallel", "quantization"),
    *("max_model_len", "hf_overrides", "revision", "download_dir"),
)


def load_model(model: str, **options: Any) -> Decoder:
    """The Flax NNX model, with its weights laid out as an engine with the same options lays them out.

    The options are those of `LLM` that shape a model: dtype, tensor_parallel_size, enable_expert_parallel,
    quantization, max_model_len, hf_overrides, revision and download_dir.
    """
    if unknown := sorted(options.keys() - _OPTIONS):
        raise StartupError(f"load_model has no use for {unknown[0]}. Its options are {', '.join(_OPTIONS)}.")
    args = EngineArgs(model, language_model_only=True, **options)  # A vision tower is saved again as it was.
    files = ModelFiles.find(args.model, revision=args.revision, download_dir=args.download_dir)
    blueprint, devices = Blueprint.read(args, files), _devices(args.tensor_parallel_size)
    blueprint.log_what_is_not_used(files)
    if not blueprint.config.is_causal:
        raise StartupError(f"{args.model} only embeds or classifies. It has no logits to train.")
    if blueprint.pooler:  # A language model in such a folder can still be trained as one.
        blueprint = Blueprint.read(replace(args, runner="generate"), files)
    tensors = blueprint.open_tensors()
    backend = Backend.of(defaults_for(devices[0]), matmul=PlainMatmul())  # XLA's operations have gradients.
    loaded = blueprint.knowing(tensors).build(make_mesh(devices), backend)
    if not loaded.config.has_head:
        raise StartupError(f"{args.model} is an embedding model. It has no head, and so no logits to train.")
    load_weights(loaded, tensors, lambda _: None)
    loaded.origin = Origin(
        name=files.repository or files.folder,
        config=files.read_config(args.hf_overrides),
        small_files=read_small_files(files),
        unused_tensors=_hold_unused(files, loaded),
    )
    return loaded


def save_checkpoint(model: Decoder, folder: str | os.PathLike[str]) -> None:
    """Write a folder that `jaxserve serve`, `LLM` and `load_model` take. An adapter is merged into what is written."""
    origin = origin_of(model)
    if any(matrices.scheme for matrices in find_modules(model, Matrices)):
        raise StartupError("A quantised model cannot be saved. Only an adapter can be trained on it: use save_adapter.")
    dtype = jnp.dtype(model.layout.dtype).name
    config = {key: value for key, value in origin.config.items() if key != "torch_dtype"} | {"dtype": dtype}
    small_files = origin.small_files | {"config.json": json.dumps(config, indent=2).encode()}
    write_checkpoint(
        Path(folder).expanduser(), [*merged(model, tensors_of(model)), *origin.unused_tensors], small_files
    )


def _hold_unused(files: ModelFiles, model: Decoder) -> list[Tensor]:
    """A mapped file takes no memory, and outlasts its name."""
    unused = stored_tensors(files, lambda name: not model.name_of(name, model.config))
    return [tensor._replace(fetch=tensor.fetch((...,)).__getitem__) for tensor in unused]


def _devices(count: int) -> list[jax.Device]:
    """Those that an engine would take. Unlike a core, it leaves the caller's share of GPU memory as it is."""
    if nvidia_driver() is None:  # An installed CUDA plugin would log a traceback about the missing driver.
        logging.getLogger("jax._src.xla_bridge").setLevel(logging.CRITICAL)
    if count > 1 and jax.config.jax_num_cpu_devices < count:
        with contextlib.suppress(RuntimeError):  # Once JAX has started, its devices are settled.
            jax.config.update("jax_num_cpu_devices", count)
    if len(devices := jax.local_devices()) < count:
        raise StartupError(f"tensor_parallel_size is {count}, and JAX sees {len(devices)} devices. Lower it.")
    refuse_an_unchosen_cpu(devices[0], how="set JAX_PLATFORMS=cpu")
    return devices[:count]
