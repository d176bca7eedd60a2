"""Small functions that vLLM's examples import."""

import gc
import uuid
from collections.abc import Sequence


def cleanup_dist_env_and_memory() -> None:
    """An engine gives up its devices when it is collected."""
    gc.collect()


def print_embeddings(embeds: Sequence[float], prefix: str = "Embeddings") -> None:
    shown = [*map(str, embeds[:4]), *["..."] * (len(embeds) > 4)]
    print(f"{prefix}: [{', '.join(shown)}] (size={len(embeds)})")


def random_uuid() -> str:
    return uuid.uuid4().hex
