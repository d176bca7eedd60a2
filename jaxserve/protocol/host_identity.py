"""What must be the same on every host: the code, the model and the options."""

import importlib.metadata
import json
from collections.abc import Collection
from dataclasses import asdict

import jaxserve
from jaxserve.config import EngineArgs
from jaxserve.config.vllm import as_flag
from jaxserve.files.identity import CODE, digest, weights_digest
from jaxserve.files.model_files import ModelFiles
from jaxserve.protocol.stores import Stores
from jaxserve.protocol.weights_manifest import read_manifest

OWN_OPTIONS = ("model", "revision", "download_dir", "node_rank", "master_addr", "keep_weights")
"""Each host goes by its own values of these."""
_UNCOMPARED = (
    *OWN_OPTIONS,
    *("master_port", "tokenizer", "skip_tokenizer_init", "chat_template", "generation_config", "seed"),
    *("override_generation_config", "step_timeout", "standby_core", "incident_dir", "incident_prompts"),
    *("disable_log_stats", "profile_dir", "scheduling_policy"),
    *("allowed_media_domains", "allowed_local_media_path"),
)
"""Only host 0's front reads the rest of these."""
OF_THE_MODEL = "the digest of the model's config.json", "the digest of the model's weights"


def identify(args: EngineArgs, files: ModelFiles, stores: Stores | None = None) -> dict[str, str]:
    """By the names that a refusal uses. Weights that the host has kept count, whatever has become of their files."""
    options = {name: value for name, value in asdict(args).items() if name not in _UNCOMPARED}
    identity = {
        "the version of jaxserve": jaxserve.__version__,
        **{f"the version of {name}": importlib.metadata.version(name) for name in ("jax", "jaxlib", "flax")},
        "the digest of jaxserve's source": CODE,
        **{as_flag(name): json.dumps(value, sort_keys=True) for name, value in options.items()},
    }
    kept = read_manifest(stores)
    return identity | (kept.digests if kept else digests_of_files(args, files))


def digests_of_files(args: EngineArgs, files: ModelFiles) -> dict[str, str]:
    """This downloads the weights, if need be."""
    digests = {}
    models = {"model": files}
    if name := (drafting := args.speculative_config or {}).get("model"):
        models["draft model"] = ModelFiles.find(name, revision=drafting.get("revision"), download_dir=args.download_dir)
    for role, found in models.items():
        config = json.dumps(found.read_config(None), sort_keys=True).encode()
        digests[f"the digest of the {role}'s config.json"] = digest([config])
        digests[f"the digest of the {role}'s weights"] = "" if args.load_format == "dummy" else weights_digest(found)
    return digests


def differences(first: dict[str, str], other: dict[str, str], rank: int, *, apart_from: Collection[str] = ()) -> str:
    return "; ".join(
        f"{name} is {other.get(name)} on host {rank} and {first.get(name)} on host 0"
        for name in first | other
        if name not in apart_from and first.get(name) != other.get(name)
    )
