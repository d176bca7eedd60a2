"""Train a LoRA adapter, and save it as PEFT would."""

import json
import math
import os
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx
from safetensors.numpy import save

from jaxserve.checkpoints.folders import replacing
from jaxserve.checkpoints.tensors import Tensor
from jaxserve.errors import StartupError, brief
from jaxserve.files.adapter_files import CONFIG, WEIGHTS, Update
from jaxserve.models.decoder import Decoder
from jaxserve.models.layers.linear import Linear
from jaxserve.models.layers.low_rank import TrainedLowRank
from jaxserve.models.weights import Source, find_modules
from jaxserve.training.origin import origin_of


def add_lora(
    model: Decoder,
    *,
    rank: int = 8,
    alpha: float | None = None,
    target_modules: Collection[str] | None = None,
    seed: int = 0,
) -> None:
    """Give the model an adapter that as yet changes nothing. Its weights are the model's `nnx.LoRAParam`s.

    `alpha` defaults to the rank. `target_modules`, such as ["q_proj", "v_proj"], defaults to all the layers' linear
    modules but experts, routers and gates.
    """
    origin_of(model)
    alpha = rank if alpha is None else alpha
    if type(rank) is not int or rank < 1 or not isinstance(alpha, int | float) or not 0 < alpha < math.inf:
        raise StartupError(f"rank must be a positive integer and alpha positive. They are {brief((rank, alpha))}.")
    if find_modules(model, TrainedLowRank):
        raise StartupError("This model has an adapter already.")
    sources = {
        linear: Source(scope, [part for run in linear.runs for part in run.source.parts])
        for linear in find_modules(model.blocks, Linear)
        if not (scope := linear.runs[0].source.scope).experts and not linear.keep_unquantised
    }
    known = {part.name for source in sources.values() for part in source.parts}
    targets = known if target_modules is None else set(target_modules)
    if not targets or targets - known:
        raise StartupError(
            f"target_modules must list some of {', '.join(sorted(known))}. It is {brief(target_modules)}."
        )
    rngs = nnx.Rngs(seed)
    for linear, source in sources.items():
        if any(part.name in targets for part in source.parts):
            columns = linear.runs[0].columns.given
            linear.low_rank = TrainedLowRank(source, columns, modules=targets, rank=rank, scale=alpha / rank, rngs=rngs)


def save_adapter(model: Decoder, folder: str | os.PathLike[str]) -> None:
    """Write a folder that both `LoRARequest` and `peft` take."""
    origin, layers = origin_of(model), find_modules(model, TrainedLowRank)
    if not layers:
        raise StartupError("This model has no adapter. Call add_lora before training it.")
    pairs = {name: pair for layer in layers for name, pair in layer.pairs().items()}
    named = {_name_in_transformers(name, origin.config): pair for name, pair in pairs.items()}
    first, rank = next((name, len(pair.down)) for name, pair in pairs.items())
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": origin.name,
        "r": rank,
        "lora_alpha": layers[0].scale * rank,
        "target_modules": sorted(named),
        "fan_in_fan_out": _is_transposed(model, first),
    }
    tensors = {
        f"base_model.model.{name}.lora_{side}.weight": np.ascontiguousarray(matrix)
        for name, pair in named.items()
        for side, matrix in zip("AB", pair, strict=True)
    }
    with replacing(Path(folder).expanduser(), [CONFIG, WEIGHTS]) as new:
        (new / CONFIG).write_text(json.dumps(config, indent=2))
        (new / WEIGHTS).write_bytes(save(tensors, {"format": "pt"}))


def merged(model: Decoder, tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """The model's tensors, with its adapter added to them if it has one."""

    def fetch(tensor: Tensor, update: Update, where: tuple[Any, ...]) -> np.ndarray:
        weight, change = tensor.fetch((...,)), update.up @ update.down
        change = change.T if _is_transposed(model, tensor.name.removesuffix(".weight")) else change
        return (weight + change).astype(weight.dtype)[where]

    updates = {
        f"{name}.weight": pair._replace(up=pair.up * layer.scale)
        for layer in find_modules(model, TrainedLowRank)
        for name, pair in layer.pairs().items()
    }
    for tensor in tensors:
        update = updates.get(tensor.name)
        yield tensor._replace(fetch=partial(fetch, tensor, update)) if update else tensor


def _is_transposed(model: Decoder, module: str) -> bool:
    return model.views(f"{module}.weight", (1, 1))[f"{module}.weight"].transposed


def _name_in_transformers(module: str, config: dict[str, Any]) -> str:
    """In the class that config.json names."""
    if "text_config" in config:
        return module.replace("model.", "model.language_model.", 1)
    return module if module.startswith("model.") else f"transformer.{module}"
