"""What must be the same on every host: the code, the model and the options."""

import hashlib
import importlib.metadata
import json
from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path

import jaxserve
from jaxserve.config import EngineArgs
from jaxserve.config.vllm import as_flag
from jaxserve.errors import StartupError
from jaxserve.model_files import ModelFiles

OWN_OPTIONS = ("model", "revision", "download_dir", "node_rank", "master_addr")
"""Each host goes by its own values of these."""
_UNCOMPARED = (
    *OWN_OPTIONS,
    *("master_port", "tokenizer", "skip_tokenizer_init", "chat_template", "generation_config", "seed"),
    *("override_generation_config", "step_timeout", "standby_core", "incident_dir", "incident_prompts"),
    *("disable_log_stats", "profile_dir"),
)
"""Only host 0's front reads the rest of these."""
OF_THE_MODEL = "the digest of the model's config.json", "the digest of the model's weights"
_SAMPLES, _SAMPLE_BYTES = 64, 4096


def identify(args: EngineArgs, files: ModelFiles) -> dict[str, str]:
    """By the names that a refusal uses. This downloads the weights, if need be."""
    package = Path(jaxserve.__file__).parent
    options = {name: value for name, value in asdict(args).items() if name not in _UNCOMPARED}
    identity = {
        "the version of jaxserve": jaxserve.__version__,
        **{f"the version of {name}": importlib.metadata.version(name) for name in ("jax", "jaxlib", "flax")},
        "the digest of jaxserve's source": _digest([path.read_bytes() for path in sorted(package.rglob("*.py"))]),
        **{as_flag(name): json.dumps(value, sort_keys=True) for name, value in options.items()},
    }
    models = {"model": files}
    if name := (drafting := args.speculative_config or {}).get("model"):
        models["draft model"] = ModelFiles.find(name, revision=drafting.get("revision"), download_dir=args.download_dir)
    for role, found in models.items():
        config = json.dumps(found.read_config(None), sort_keys=True).encode()
        weights = [] if args.load_format == "dummy" else _sample_weights(found)
        identity[f"the digest of the {role}'s config.json"] = _digest([config])
        identity[f"the digest of the {role}'s weights"] = _digest(weights)
    return identity


def differences(first: dict[str, str], other: dict[str, str], rank: int, *, apart_from: Collection[str] = ()) -> str:
    return "; ".join(
        f"{name} is {other.get(name)} on host {rank} and {first.get(name)} on host 0"
        for name in first | other
        if name not in apart_from and first.get(name) != other.get(name)
    )


def _sample_weights(files: ModelFiles) -> list[bytes]:
    """Enough to tell one fine-tune from another, at a cost that every restart can bear."""
    index = files.read_json("model.safetensors.index.json").get("weight_map")
    names = sorted(set(map(str, index.values()))) if isinstance(index, dict) and index else ["model.safetensors"]
    paths = [files.fetch(name) for name in names if files.repository or Path(files.folder, name).exists()]
    if not paths:  # An orbax checkpoint is a tree of files.
        paths = sorted(path for path in Path(files.folder).glob("[!.]*/**/*") if path.is_file())
    samples = []
    for path in paths:
        try:
            with path.open("rb") as file:
                size = path.stat().st_size
                for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                    file.seek(offset)
                    samples.append(file.read(_SAMPLE_BYTES))
        except OSError as error:
            raise StartupError(f"{path} cannot be read: {error.strerror}.") from error
    return samples


def _digest(parts: list[bytes]) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:12]
