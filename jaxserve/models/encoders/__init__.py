"""Models that make one vector of a whole input: encoders, and decoders whose head is replaced by one that pools."""

from dataclasses import replace
from typing import Any

from jaxserve.errors import StartupError
from jaxserve.files.pooler import CLASSIFIER_SUFFIX, is_causal
from jaxserve.models import read_config
from jaxserve.models.config import Fields, ModelConfig
from jaxserve.models.config_keys import refuse_unread_settings
from jaxserve.models.decoder import Decoder
from jaxserve.models.encoders.bert import Bert, DistilBert, Roberta
from jaxserve.models.encoders.encoder import Encoder
from jaxserve.models.encoders.modernbert import ModernBert
from jaxserve.models.encoders.mpnet import MpNet

ENCODERS: tuple[type[Encoder], ...] = Bert, DistilBert, Roberta, MpNet, ModernBert

_READ_BY_THE_POOLER = "is_causal", "use_bidirectional_attention", "classifier_from_token", "method"


def read_pooling_config(config: dict[str, Any]) -> tuple[type[Decoder], ModelConfig]:
    """As `read_config`, for a checkpoint that has a `Pooler`."""
    rest = {key: value for key, value in config.items() if key not in _READ_BY_THE_POOLER}
    for encoder in ENCODERS:
        if config.get("model_type") in encoder.MODEL_TYPES:
            fields = Fields(encoder.DEFAULTS | rest)
            sizes = encoder.read_config(fields)
            refuse_unread_settings(fields)
            return encoder, sizes
    fields = Fields(config)
    names = [name.replace(CLASSIFIER_SUFFIX, "Model") for name in fields.get("architectures", list[str], [])]
    names = [name.replace("Gemma3Text", "Gemma3") for name in names]
    try:
        family, sizes = read_config(rest | {"architectures": names})
    except StartupError as error:
        if not str(error).startswith("The architecture"):
            raise
        known = ", ".join(name for encoder in ENCODERS for name in encoder.MODEL_TYPES)
        raise StartupError(f"{error} Encoders are known by their model_type: {known}.") from error
    if sizes.window and not is_causal(config):
        # Gemma's window spans both sides of a token. For other families, transformers takes it for one side.
        reach = sizes.window // 2 if fields.flag("use_bidirectional_attention") else sizes.window
        sizes = replace(sizes, window=reach + 1)
    return family, replace(sizes, has_head=False, is_causal=is_causal(config))


def needs_a_cache(config: ModelConfig) -> bool:
    """Whether its layers have any mixer but plain attention, or read what other layers have cached."""
    return config.mixer_config is not None or any(kind.borrows_cache for kind in config.layers)
