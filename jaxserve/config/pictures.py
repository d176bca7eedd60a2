"""Reads the options for pictures."""

from typing import Any

from jaxserve.errors import StartupError, brief, did_you_mean

MOST_PICTURES = 999
"""In one prompt, unless limit_mm_per_prompt says otherwise."""
_NEVER_READ = "video", "audio"


def read_picture_limit(limits: dict[str, Any] | None) -> int:
    """`limits` is limit_mm_per_prompt. As in vLLM, each kind of input has a count, or an object with one."""
    counts = {}
    for kind, limit in (limits or {}).items():
        if kind not in ("image", *_NEVER_READ):
            advice = did_you_mean(kind, ["image", *_NEVER_READ]) or ' Write it as {"image": 4}.'
            raise StartupError(f"limit_mm_per_prompt has the unknown key {brief(kind)}.{advice}")
        count = limit.get("count", MOST_PICTURES) if isinstance(limit, dict) else limit
        if type(count) is not int or count < 0:
            raise StartupError(f"limit_mm_per_prompt.{kind} must be a count of at least 0, and is {brief(limit)}.")
        counts[kind] = count
    return counts.get("image", MOST_PICTURES)


def idle_limits(limits: dict[str, Any] | None) -> list[str]:
    """A notice for each part of limit_mm_per_prompt that has no effect."""
    notices = []
    for kind, limit in (limits or {}).items():
        if kind in _NEVER_READ and limit not in (0, {"count": 0}):
            notices.append(f"limit_mm_per_prompt.{kind} has no effect. Only text and pictures are read.")
        elif isinstance(limit, dict) and limit.keys() - {"count"}:
            notices.append(f"Of limit_mm_per_prompt.{kind}, only count has an effect. See mm_processor_kwargs.")
    return notices
