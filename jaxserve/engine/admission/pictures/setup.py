"""Finds out whether an engine takes pictures. Pillow and the HTTP client are imported only if it does."""

import logging
from typing import TYPE_CHECKING, Any

import msgspec

from jaxserve.config import EngineArgs
from jaxserve.engine.admission.pictures.families import FAMILIES, saved_settings
from jaxserve.errors import StartupError
from jaxserve.files.model_files import ModelFiles
from jaxserve.protocol.messages import CoreInfo
from jaxserve.text.content import NO_PICTURES, PictureTokens
from jaxserve.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jaxserve.engine.admission.pictures.processor import PictureProcessor

logger = logging.getLogger(__name__)


def set_up_pictures(
    args: EngineArgs, files: ModelFiles, config: dict[str, Any], info: CoreInfo, tokenizer: Tokenizer | None
) -> tuple[PictureTokens, "PictureProcessor | None"]:
    kind = FAMILIES.get(str(config.get("model_type")))
    if kind and not args.picture_limit:
        return PictureTokens(why_none="this model reads only text, since its limit of pictures is set to 0"), None
    if not (kind and info.max_picture_tokens):
        for name in "mm_processor_kwargs", "allowed_media_domains", "allowed_local_media_path":
            if getattr(args, name):
                logger.warning("%s has no effect, since this model reads only text.", name)
        return NO_PICTURES, None
    if tokenizer is None:
        return PictureTokens(why_none="pictures need a tokenizer, and skip_tokenizer_init is set"), None
    for token in kind.PLACEHOLDER, kind.SLOT, *kind.ROW_ENDS:
        token_id = tokenizer.backend.token_to_id(token)
        if token_id is None or token_id >= info.vocab_size:
            return PictureTokens(why_none=f"this model reads only text, since it has no token {token}"), None
    try:
        family = kind.of(config, saved_settings(files))
    except (ValueError, msgspec.ValidationError) as error:
        advice = "To serve text alone, pass language_model_only."
        raise StartupError(f"The settings of the model's image processor cannot be used: {error}. {advice}") from error

    from jaxserve.engine.admission.pictures.processor import PictureProcessor, with_engines_settings

    family = with_engines_settings(family, args.mm_processor_kwargs)
    tokens = PictureTokens(slot=kind.SLOT, written=kind.WRITTEN, reserved=(kind.PLACEHOLDER, *kind.MARKERS))
    return tokens, PictureProcessor(args, family, info, tokenizer)
