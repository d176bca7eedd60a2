"""A model's files, in a folder or on the hub. The front fetches the small ones, and the core the weights."""

import contextlib
import json
import os
import re
from pathlib import Path
from typing import Any

import msgspec

from jaxserve.errors import StartupError
from jaxserve.files.hub import download_file, download_small_files

WHOLE_FILE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "quantize_config.json",
    "hf_quant_config.json",
    _INDEX,
    "tokenizer.json",
    "tokenizer.model",
    "tekken.json",
    "tiktoken.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "additional_chat_templates/tool_use.jinja",
    "vocab.json",
    "merges.txt",
    "vocab.txt",
    "sentencepiece.bpe.model",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "1_Pooling/config.json",
]


class ModelFiles(msgspec.Struct, frozen=True):
    """A folder, and the hub repository that completes it, if any. A hub folder is pinned to one commit."""

    folder: str
    repository: str | None = None
    download_dir: str | None = None

    @classmethod
    def find(
        cls, name: str, *, revision: str | None = None, download_dir: str | None = None, required: str = "config.json"
    ) -> "ModelFiles":
        """`required` is a file that such a repository is sure to have."""
        path = Path(os.path.expanduser(name))
        if name and os.path.isdir(path):
            if revision is not None:
                raise StartupError(f"revision applies to hub names, and {name!r} is a folder. Leave it out.")
            return cls(str(path.resolve()))
        if os.path.isfile(path) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
            raise StartupError(f"{name!r} is neither a folder nor a hub name such as 'owner/model'.")
        optional = [filename for filename in _SMALL_FILES if filename != required]
        return cls(download_small_files(name, required, optional, revision, download_dir), name, download_dir)

    def fetch(self, filename: str) -> Path:
        """The path of one file, which is downloaded first if need be."""
        if Path(filename).is_absolute() or ".." in Path(filename).parts:
            raise StartupError(f"The checkpoint names {filename!r}, which lies outside its folder.")
        path = Path(self.folder, filename)
        if path.exists():
            return path
        if self.repository is None:
            advice = " Weights must be in the safetensors format." if filename.endswith(".safetensors") else ""
            raise StartupError(f"{self.folder} has no {filename}.{advice}")
        return download_file(self.repository, filename, Path(self.folder).name, self.download_dir)

    def shard_index(self) -> dict[str, str] | None:
        """Each tensor's file. As in transformers, a whole model.safetensors wins over an index that was left behind."""
        index = self.read_json(_INDEX).get("weight_map")
        if index is not None and not (isinstance(index, dict) and all(isinstance(v, str) for v in index.values())):
            raise StartupError(f"The weight_map in {_INDEX} must map tensors' names to files' names.")
        if not index or (Path(self.folder, WHOLE_FILE).exists() and WHOLE_FILE not in index.values()):
            return None
        return index

    def settle_stale_index(self) -> None:
        """On the hub, only a download can show that there is a whole file."""
        index = self.shard_index()
        if self.repository and index and not any(Path(self.folder, name).exists() for name in set(index.values())):
            with contextlib.suppress(StartupError):
                self.fetch(WHOLE_FILE)

    def weight_files(self) -> list[str]:
        self.settle_stale_index()
        index = self.shard_index()
        return sorted(set(index.values())) if index else [WHOLE_FILE]

    def read_config(self, overrides: dict[str, Any] | None) -> dict[str, Any]:
        """config.json, patched. What neither the front nor the core could load is refused here."""
        config = self.read_json("config.json", required=True)
        if "quantization_config" not in config and (beside := self.read_json("quantize_config.json")):
            config["quantization_config"] = {"quant_method": "gptq"} | beside  # As early GPTQ folders have it.
        config = _patched(self._with_modelopt_settings(config), overrides or {})
        if config.get("model_type") == "chatglm":
            raise StartupError(
                "This is an old chatglm folder, which needs code of its own, and no checkpoint's code is ever run. "
                "Use its -hf version, such as zai-org/glm-4-9b-chat-hf for glm-4-9b-chat."
            )
        return config

    def _with_modelopt_settings(self, config: dict[str, Any]) -> dict[str, Any]:
        """ModelOpt writes hf_quant_config.json. Later releases repeat it in config.json, which wins, as in vLLM."""
        own = config.get("quantization_config") or {}
        if not isinstance(own, dict) or not str(own.get("quant_method") or "modelopt").lower().startswith("modelopt"):
            return config
        settings = _flattened(self.read_json("hf_quant_config.json")) | _flattened(own)
        if "quant_algo" not in settings and not Path(self.folder, "hf_quant_config.json").exists():
            return config
        return config | {"quantization_config": settings | {"quant_method": "modelopt"}}

    def read_json(self, filename: str, *, required: bool = False) -> dict[str, Any]:
        path = Path(self.folder, filename)
        if not path.exists():
            if required:
                raise StartupError(f"{self.repository or self.folder} has no {filename}, so it is not a model.")
            return {}
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise StartupError(f"{path} cannot be read as JSON: {error}") from error
        if not isinstance(content, dict):
            raise StartupError(f"{path} must hold a JSON object.")
        return content


def _flattened(settings: dict[str, Any]) -> dict[str, Any]:
    inner = settings.get("quantization")
    return inner if isinstance(inner, dict) else settings


def _patched(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """An override wins wherever and however the config spells the same setting."""
    config, rope = dict(config), config.get("rope_parameters")
    if overrides and isinstance(rope, dict) and "full_attention" not in rope:
        lifted = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        rest = {key: value for key, value in rope.items() if key not in lifted}
        config |= lifted | {"rope_parameters": None if "rope_scaling" in overrides else rest}
    if "rope_parameters" in overrides:
        config["rope_scaling"] = None
    patched = config | overrides
    for key in "quantization_config", "text_config":
        inner, changes = config.get(key), overrides.get(key, {})
        if isinstance(inner, dict) and isinstance(changes, dict):
            outer = {name: value for name, value in overrides.items() if name != key} if key == "text_config" else {}
            patched[key] = _patched(inner, outer | changes)
    return patched
