"""Pydantic models of every shape that callers send, drawn from a seed."""

import enum
import random
from datetime import date, datetime, time
from ipaddress import IPv4Address
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, create_model


class Colour(enum.Enum):
    RED = "red"
    TEAL = "téal 🦜"
    QUOTED = 'a"b\\'


class Level(enum.IntEnum):
    LOW = -1
    HIGH = 10


class Tree(BaseModel):
    v: bool
    kids: list["Tree"] = Field(max_length=1)


class Link(BaseModel):
    next: "Link | None"


class Cat(BaseModel):
    is_a: Literal["cat"]
    lives: Level


class Dog(BaseModel):
    is_a: Literal["dog"]


_LEAVES = [
    *(bool, int, str, None, Colour, Level, Tree, Link, date, time, datetime, IPv4Address, Literal["a", "ab", 7]),
    Annotated[int, Field(ge=-20, lt=300)],
    Annotated[int, Field(gt=0, le=99, multiple_of=7)],
    Annotated[float, Field(ge=0.5, le=2.25)],
    Annotated[str, Field(min_length=2, max_length=5)],
    Annotated[str, Field(pattern=r"^[A-Z]{2}-\d$")],
    Annotated[Cat | Dog, Field(discriminator="is_a")],
]


def varied_models(count):
    rng, models = random.Random(0), {}
    while len(models) < count:
        model = _model(rng, depth=2)
        models[str(model.model_json_schema())] = model
    return list(models.values())


def _model(rng, depth):
    names = rng.sample(["a", "b", "fox", "é"], rng.randint(1, 2))
    fields = {name: (_annotation(rng, depth), rng.choice([..., ..., ..., None])) for name in names}
    return create_model(f"Model{depth}", __config__=ConfigDict(extra=rng.choice(["forbid", "ignore"])), **fields)


def _annotation(rng, depth):
    match rng.randrange(12) if depth else None:
        case 0:
            return _model(rng, depth - 1)
        case 1:
            return Annotated[list[_annotation(rng, depth - 1)], Field(min_length=rng.randrange(2), max_length=2)]
        case 2:
            return tuple[_annotation(rng, depth - 1), bool]
        case 3:
            return dict[str, _annotation(rng, depth - 1)]
        case 4:
            return list[_annotation(rng, depth - 1)] | Colour | None
    return rng.choice(_LEAVES)
