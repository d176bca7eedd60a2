"""The keys of speculative_config."""

from typing import Any

from jaxserve.errors import StartupError, brief

_METHODS_BY_OTHER_NAMES = {"[ngram]": "ngram", "qwen3_next_mtp": "mtp", "qwen3_5_mtp": "mtp"}
_COUNTS = {
    "ngram": {"num_speculative_tokens": 7, "prompt_lookup_min": 3, "prompt_lookup_max": 5},
    "draft_model": {"num_speculative_tokens": 4},
    "mtp": {"num_speculative_tokens": 2},
}
_NAMES = {"draft_model": ("model", "revision", "quantization")}


def complete_speculation(given: dict[str, Any]) -> dict[str, Any]:
    """Check vLLM's keys, and fill in those that are left out."""
    given = {key: value for key, value in given.items() if value is not None}
    if given.get("model") in ("ngram", "[ngram]"):
        given.setdefault("method", given.pop("model"))
    method = given.pop("method", "draft_model" if "model" in given else None)
    if (method := _METHODS_BY_OTHER_NAMES.get(str(method), str(method))) not in _COUNTS:
        raise StartupError(f"speculative_config has the method {brief(method)}. Supported: {', '.join(_COUNTS)}.")
    counts, names = _COUNTS[method], _NAMES.get(method, ())
    for key, value in given.items():
        if key not in (*counts, *names):
            allowed = ", ".join([*counts, *names])
            raise StartupError(f"speculative_config has the key {brief(key)}. The method {method} takes {allowed}.")
        if key in names and not isinstance(value, str):
            raise StartupError(f"{key} in speculative_config must be text, and is {brief(value)}.")
        if key in counts and (type(value) is not int or not 1 <= value <= 64):
            raise StartupError(f"{key} in speculative_config must be an integer from 1 to 64, and is {brief(value)}.")
    if method == "draft_model" and "model" not in given:
        raise StartupError("speculative_config has the method draft_model, and no model. Name one.")
    return {"method": method} | counts | given | (_lookup_lengths(given) if method == "ngram" else {})


def _lookup_lengths(given: dict[str, Any]) -> dict[str, int]:
    shortest, longest = given.get("prompt_lookup_min"), given.get("prompt_lookup_max")
    shortest, longest = shortest or min(longest or 3, 3), longest or max(shortest or 5, 5)
    if shortest > longest:
        raise StartupError(f"prompt_lookup_min is {shortest}, which is more than prompt_lookup_max, {longest}.")
    return {"prompt_lookup_min": shortest, "prompt_lookup_max": longest}
