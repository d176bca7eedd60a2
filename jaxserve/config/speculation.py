"""The keys of speculative_config."""

from typing import Any

from jaxserve.errors import StartupError, brief


def complete_speculation(given: dict[str, Any]) -> dict[str, Any]:
    """Check vLLM's keys, and fill in those that are left out."""
    given = {key: value for key, value in given.items() if value is not None}
    if (method := given.pop("method", given.get("model"))) != "ngram" or given.pop("model", method) != method:
        raise StartupError(
            f"speculative_config has the method {brief(method)}. Only ngram, with no model, is supported."
        )
    shortest, longest = given.get("prompt_lookup_min"), given.get("prompt_lookup_max")
    defaults = {"num_speculative_tokens": 7, "prompt_lookup_min": 3, "prompt_lookup_max": 5}
    for key, value in given.items():
        if key not in defaults:
            raise StartupError(f"speculative_config has the key {brief(key)}. It takes method, {', '.join(defaults)}.")
        if type(value) is not int or not 1 <= value <= 64:
            raise StartupError(f"{key} in speculative_config must be an integer from 1 to 64, and is {brief(value)}.")
    shortest, longest = shortest or min(longest or 3, 3), longest or max(shortest or 5, 5)
    if shortest > longest:
        raise StartupError(f"prompt_lookup_min is {shortest}, which is more than prompt_lookup_max, {longest}.")
    return {"method": method} | defaults | given | {"prompt_lookup_min": shortest, "prompt_lookup_max": longest}
