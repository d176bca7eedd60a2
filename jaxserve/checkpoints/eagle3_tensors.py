"""What only an EAGLE-3 head's tensors say: which tokens it knows, and what it takes from its target."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from jaxserve.checkpoints.tensor_files import Tensor, differ, stored_tensors
from jaxserve.errors import StartupError
from jaxserve.files.model_files import ModelFiles
from jaxserve.models.families.eagle3 import Eagle3
from jaxserve.models.families.eagle3_config import Eagle3Config


def complete_eagle3_config(
    config: Eagle3Config, files: ModelFiles, tensors: Mapping[str, Tensor], target_embedding: Tensor | None
) -> Eagle3Config:
    """What the head lacks and cannot share stays its own, so that loading names it."""
    is_as_wide = config.hidden_size == config.taps.hidden_size
    is_reduced = config.draft_vocab_size < config.vocab_size
    embedding = tensors.get(f"{Eagle3.EMBEDDING}.weight")
    is_a_copy = embedding is not None and target_embedding is not None and not differ(embedding, target_embedding)
    has_head = any(name.startswith("lm_head.") for name in tensors)
    return replace(
        config,
        shares_embedding=is_as_wide and (embedding is None or is_a_copy),
        shares_head=is_as_wide and not is_reduced and not has_head,
        target_ids=_read_target_ids(config, files) if is_reduced else None,
    )


def _read_target_ids(config: Eagle3Config, files: ModelFiles) -> bytes:
    """d2t holds what to add to each of the head's ids. t2d, if it is there, follows from it."""
    size = config.draft_vocab_size
    offsets = next(stored_tensors(files, lambda name: name.removeprefix("model.") == "d2t"), None)
    if offsets is None or offsets.shape != (size,) or offsets.type not in ("I32", "I64"):
        raise StartupError(
            f"This EAGLE-3 head knows {size:,} of {config.vocab_size:,} tokens, and lacks a tensor d2t of "
            f"{size:,} integers to say which."
        )
    ids = np.arange(size) + offsets.read()
    if ids.min() < 0 or ids.max() >= config.vocab_size or len(np.unique(ids)) < size:
        raise StartupError(f"This EAGLE-3 head's d2t must give {size:,} different ids below {config.vocab_size:,}.")
    return ids.astype(np.int32).tobytes()
