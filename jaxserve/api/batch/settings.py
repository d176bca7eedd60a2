"""A short stamp of all that a result depends on beside its request, so that one file never mixes two kinds."""

import hashlib
import json

import msgspec

from jaxserve.api.service import Service

_VERSION = "1"


def stamp_of(service: Service) -> dict[str, str]:
    """A few digits for each setting. The stored form has them in this order, so a new one needs a new version."""
    args, info, dialect = service.front.args, service.front.info, service.context.dialect
    pooling = service.front.admission.pooling
    defaults: dict[str, object] = {"sampling defaults": service.front.admission.sampling_defaults}
    if pooling.pooler or args.pooler_config:  # In the same place, so that the stamps of other jobs stay as they are.
        given = [args.pooler_config, args.chat_template, pooling.max_length, *defaults.values()]
        defaults = {"sampling and pooling": msgspec.to_builtins([pooling.pooler, pooling.settings, *given])}
    settings = {
        "weights": info.identity.weights,
        "--hf-overrides": args.hf_overrides or {},
        "--dtype": info.dtype,
        "--quantization": args.quantization if args.quantization in ("int8", "fp8") else None,
        "--kv-cache-dtype": args.kv_cache_dtype != "auto",
        **defaults,
        "--tokenizer": args.tokenizer,
        "chat template": [dialect and dialect.source, service.context.args.default_chat_template_kwargs or {}],
        "parsers": dialect and dialect.parser_names,
    }
    return {
        name: hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:6]
        for name, value in settings.items()
    }


def as_text(stamp: dict[str, str]) -> str:
    return ".".join([_VERSION, *stamp.values()])


def differences(stamp: dict[str, str], stored: str) -> list[str]:
    """The settings that were not the same when `stored` was written."""
    version, *digits = stored.split(".")
    if version != _VERSION or len(digits) != len(stamp):
        return ["version of jaxserve"]
    return [name for name, earlier in zip(stamp, digits, strict=True) if stamp[name] != earlier]
