"""What the driver and a part's process tell each other, each as a line of JSON."""

from msgspec import Struct

from jaxserve.bench.gpu_check.cases import Context, Finding
from jaxserve.bench.gpu_check.parts import Part

TAIL_LETTERS = 4000
"""How much of an error a finding keeps. The log has all of it."""


class Task(Struct, frozen=True, kw_only=True):
    part: Part
    context: Context
    seconds: float
    """After this long, it begins no more cases."""


class Began(Struct, frozen=True, tag=True):
    name: str
    seconds: float


class Found(Struct, frozen=True, tag=True):
    name: str
    finding: Finding


class Ended(Struct, frozen=True, tag=True):
    has_more: bool


type Event = Began | Found | Ended
