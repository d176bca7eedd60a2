"""A short stamp of all that a result depends on beside its request, so that one file never mixes two kinds."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

import msgspec

from jaxserve.api.service import Service
from jaxserve.files import adapter_files
from jaxserve.files.identity import digest, weights_digest
from jaxserve.files.model_files import ModelFiles

_VERSION = "2"
_NOT_SETTINGS = "_name_or_path", "transformers_version"
_TOKENIZER_FILES = "tokenizer.json", "tokenizer.model", "tekken.json", "tiktoken.model", "vocab.json", "vocab.txt"


def stamp_of(service: Service) -> dict[str, str]:
    """A few digits for each setting, by content. They are stored in this order, so a new one needs a new version."""
    args, info, dialect = service.front.args, service.front.info, service.context.dialect
    pooling = service.front.admission.pooling
    defaults: dict[str, object] = {"sampling defaults": service.front.admission.sampling_defaults}
    if pooling.pooler or args.pooler_config:
        given = [args.pooler_config, args.chat_template, pooling.max_length, *defaults.values()]
        defaults = {"sampling and pooling": msgspec.to_builtins([pooling.pooler, pooling.settings, *given])}
    files = service.front.replicas.recipe.files
    assert files
    config = files.read_config(None)
    settings = {
        "weights": "random" if args.load_format == "dummy" else weights_digest(ModelFiles(files.folder)),
        "config.json": {key: value for key, value in config.items() if key not in _NOT_SETTINGS},
        "--hf-overrides": args.hf_overrides or {},
        "--dtype": info.dtype,
        "--quantization": args.quantization if args.quantization in ("int8", "fp8") else None,
        "--kv-cache-dtype": args.kv_cache_dtype != "auto",
        **defaults,
        "tokenizer": args.tokenizer or _content_of(files.folder, _TOKENIZER_FILES),
        "--logprobs-mode": args.logprobs_mode,
        "--mm-processor-kwargs": args.mm_processor_kwargs or {},
        "chat template": [dialect and dialect.source, service.context.args.default_chat_template_kwargs or {}],
        "parsers": dialect and dialect.parser_names,
    }
    return {
        name: hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:6]
        for name, value in settings.items()
    }


def adapter_stamps(service: Service) -> dict[str, str]:
    """By name. A result holds only that of its own adapter, so a later run may bring others."""
    names = adapter_files.CONFIG, adapter_files.WEIGHTS
    return {name: _content_of(adapter.folder, names) for name, adapter in service.context.adapters.items()}


def _content_of(folder: str, names: Iterable[str]) -> str:
    paths = (Path(folder, name) for name in names)
    return digest(path.read_bytes() for path in paths if path.exists())


def as_text(stamp: dict[str, str]) -> str:
    return ".".join([_VERSION, *stamp.values()])


def differences(stamp: dict[str, str], stored: str) -> list[str]:
    """The settings that were not the same when `stored` was written."""
    version, *digits = stored.split(".")
    if version != _VERSION or len(digits) != len(stamp):
        return ["version of jaxserve"]
    return [name for name, earlier in zip(stamp, digits, strict=True) if stamp[name] != earlier]
