"""The methods of speculative_config, and their keys."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from jaxserve.errors import StartupError, brief


@dataclass(frozen=True, kw_only=True)
class Method:
    """A way to draft. Its two halves are given as "module:class", since only the core may import them."""

    drafts: int
    """The default of num_speculative_tokens."""
    drafter: str = "jaxserve.runtime.drafting.drafts:Drafter"
    """The host's half, which says how many drafts a sequence gets."""
    proposer: str | None = None
    """The device's half, which says what they are. Without it, the drafter's own guesses stand."""
    counts: dict[str, int] = field(default_factory=dict)
    """Its other keys that take an integer, and their defaults."""
    names: tuple[str, ...] = ()
    """Its keys that take text."""
    derive: Callable[[dict[str, Any]], dict[str, Any]] = dict
    """From the keys that were given, those whose defaults depend on them."""


def _lookup_lengths(given: dict[str, Any]) -> dict[str, int]:
    shortest = given.get("prompt_lookup_min", min(given.get("prompt_lookup_max", 3), 3))
    longest = given.get("prompt_lookup_max", max(shortest, 5))
    if shortest > longest:
        raise StartupError(f"prompt_lookup_min is {shortest}, which is more than prompt_lookup_max, {longest}.")
    return {"prompt_lookup_min": shortest, "prompt_lookup_max": longest}


_OF_LOOKUP = {"prompt_lookup_min": 3, "prompt_lookup_max": 5}
_OF_A_MODEL = "model", "revision", "quantization"
METHODS = {
    "ngram": Method(
        drafts=7, drafter="jaxserve.runtime.drafting.drafts:Lookup", counts=_OF_LOOKUP, derive=_lookup_lengths
    ),
    "draft_model": Method(drafts=4, proposer="jaxserve.runtime.drafting.draft_model:DraftModel", names=_OF_A_MODEL),
    "mtp": Method(drafts=2, proposer="jaxserve.runtime.drafting.mtp_head:MtpHead"),
    "eagle3": Method(drafts=3, proposer="jaxserve.runtime.drafting.mtp_head:MtpHead", names=_OF_A_MODEL),
}
_OTHER_NAMES = {"[ngram]": "ngram"} | dict.fromkeys(
    ("qwen3_next_mtp", "qwen3_5_mtp", "deepseek_mtp", "glm4_moe_mtp"), "mtp"
)


def complete_speculation(given: dict[str, Any]) -> dict[str, Any]:
    """Check vLLM's keys, and fill in those that are left out."""
    given = {key: value for key, value in given.items() if value is not None}
    if given.get("model") in ("ngram", "[ngram]"):
        given.setdefault("method", given.pop("model"))
    name = str(given.pop("method", "draft_model" if "model" in given else None))
    name = _OTHER_NAMES.get(name, name)
    if name not in METHODS:
        raise StartupError(f"speculative_config has the method {brief(name)}. Supported: {', '.join(METHODS)}.")
    method = METHODS[name]
    counts = {"num_speculative_tokens": method.drafts} | method.counts
    for key, value in given.items():
        if key not in (*counts, *method.names):
            allowed = ", ".join([*counts, *method.names])
            raise StartupError(f"speculative_config has the key {brief(key)}. The method {name} takes {allowed}.")
        if key in method.names and not isinstance(value, str):
            raise StartupError(f"{key} in speculative_config must be text, and is {brief(value)}.")
        if key in counts and (type(value) is not int or not 1 <= value <= 64):
            raise StartupError(f"{key} in speculative_config must be an integer from 1 to 64, and is {brief(value)}.")
    if "model" in method.names and "model" not in given:
        raise StartupError(f"speculative_config has the method {name}, and no model. Name one.")
    return {"method": name} | counts | given | method.derive(given)
