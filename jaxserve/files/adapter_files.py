"""A LoRA adapter as PEFT saves it. The front checks it, and the core reads it."""

import hashlib
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from jaxserve import vllm_keywords
from jaxserve.errors import StartupError, brief
from jaxserve.files.model_files import ModelFiles

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_TENSOR = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<side>[AB])(?:\.default)?\.weight")
_WRAPPERS = re.compile(r"^(?:(?:model|language_model|text_model|transformer|backbone)\.)*")
_REFUSED = ("use_dora", "lora_bias", "layer_replication", "alora_invocation_tokens", "use_qalora", "target_parameters")
_LARGEST = 6e4  # float16 has to hold every value.


@vllm_keywords.also_takes(vllm_keywords.ADAPTER)
@dataclass(frozen=True)
class LoRARequest:
    """Asks for an adapter. The names are vLLM's, but an adapter is known by its files and not by its name or id."""

    lora_name: str
    lora_int_id: int
    lora_path: str
    """A folder or a hub name."""


class Update(NamedTuple):
    """A module's output gains `up @ down @ input`."""

    down: np.ndarray
    up: np.ndarray


class _Settings(msgspec.Struct):
    lora_alpha: float = 8
    use_rslora: bool = False
    alpha_pattern: dict[str, float] = {}


def short_name(module: str) -> str:
    """A module's name without the wrappers that differ from one way of loading a model to the next."""
    return _WRAPPERS.sub("", module)


def stamp(folder: str) -> bytes:
    """Changes when the adapter's files do."""
    try:
        states = [Path(folder, name).stat() for name in (CONFIG, WEIGHTS)]
    except OSError as error:
        raise StartupError(f"An adapter needs {CONFIG} and {WEIGHTS}: {error}.") from error
    return hashlib.sha256(repr([folder, *((state.st_size, state.st_ctime_ns) for state in states)]).encode()).digest()


def is_unchanged(folder: str, since: bytes) -> bool:
    try:
        return stamp(folder) == since
    except StartupError:
        return False


def read_updates(folder: str) -> dict[str, Update]:
    """By the modules' short names, in float32, with the scale taken into `up`."""
    settings, sides = _read_settings(ModelFiles(folder).read_json(CONFIG, required=True)), _read_sides(folder)
    updates = {}
    for module, pair in sides.items():
        if len(pair) != 2 or pair["A"].ndim != 2 or pair["A"].shape[:1] != pair["B"].shape[1:] or not pair["A"].size:
            raise StartupError(f"The adapter's lora_A and lora_B for {brief(module)} are not a matching pair.")
        rank, alphas = len(pair["A"]), settings.alpha_pattern
        try:
            alpha = next(
                (alphas[key] for key in alphas if re.fullmatch(rf"(.*\.)?({key})", module)), settings.lora_alpha
            )
        except re.error as error:
            raise StartupError(f"A key of alpha_pattern in {CONFIG} is faulty: {error}.") from error
        update = Update(pair["A"], pair["B"] * np.float32(alpha / (math.sqrt(rank) if settings.use_rslora else rank)))
        if not all((np.abs(side) < _LARGEST).all() for side in update):
            raise StartupError(f"The adapter's weights for {brief(module)} are NaN or far too large.")
        updates[short_name(module)] = update
    if not updates:
        raise StartupError(f"{WEIGHTS} holds no LoRA weights.")
    return updates


def _read_settings(config: dict[str, Any]) -> _Settings:
    if (kind := config.get("peft_type", "LORA")) != "LORA":
        raise StartupError(f"This adapter is of the type {brief(kind)}, and only LORA is supported.")
    if used := next(filter(config.get, _REFUSED), None):
        raise StartupError(f"This adapter sets {used}, which is not supported. Merge it into the model.")
    try:
        return msgspec.convert({key: value for key, value in config.items() if value is not None}, _Settings)
    except msgspec.ValidationError as error:
        raise StartupError(f"{CONFIG} cannot be used: {error}.") from error


def _read_sides(folder: str) -> dict[str, dict[str, np.ndarray]]:
    import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
    from safetensors import SafetensorError, safe_open

    sides: dict[str, dict[str, np.ndarray]] = {}
    try:
        with safe_open(Path(folder, WEIGHTS), framework="numpy") as file:
            for name in file.keys():  # noqa: SIM118
                if not (found := _TENSOR.fullmatch(name)):
                    raise StartupError(f"The adapter has {brief(name)}, and only lora_A and lora_B are supported.")
                sides.setdefault(found["module"], {})[found["side"]] = file.get_tensor(name).astype(np.float32)
    except (SafetensorError, OSError, TypeError, AttributeError) as error:
        raise StartupError(f"{Path(folder, WEIGHTS)} is truncated or damaged ({error}).") from error
    return sides
