"""What a part of the check is made of. A part is a function from a Context to its cases."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

type Finding = dict[str, Any]
"""Plain JSON. A `problem` fails the check, and `gb_per_s` with `tflop_per_s` is set against the roofline."""


@dataclass(frozen=True)
class Case:
    name: str
    """Unique in its part, and the same in every run: a case that has a finding is not run again."""
    run: Callable[[], Finding]
    seconds: float = 45
    """After this long, it is taken to hang."""


@dataclass(frozen=True, kw_only=True)
class Context:
    is_rehearsal: bool
    """On a CPU, at small sizes."""
    device: Finding = field(default_factory=dict)
    """Its `kind`, `compute_capability` and `memory_bytes`, and the peaks that were measured."""
    findings: dict[str, Finding] = field(default_factory=dict)
    """This part's so far, by case, with those of earlier runs. It grows as the cases are run."""


def joined(problems: list[str | None]) -> str | None:
    """As a finding's one `problem`."""
    return "; ".join(filter(None, problems)) or None
