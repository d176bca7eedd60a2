import asyncio

import pytest

from jaxserve.bench.chaos import mixed_load
from jaxserve.bench.chaos.mixed_load import MixedLoad
from jaxserve.bench.client import open_session


def lose(values):
    return values[1:] + values[-1:]


@pytest.mark.parametrize(
    ("damage", "has_equal_bits", "verdict"),
    [
        ("none", True, "identical"),
        ("last bits", True, "corrupt"),
        ("seed", True, "corrupt"),
        ("last bits", False, "identical"),
        ("tokens", False, "corrupt"),
        ("text", False, "corrupt"),
        ("seed", False, "near-tie"),
    ],
)
def test_the_judge_tells_a_damaged_stream_from_a_sound_one(server, monkeypatch, damage, has_equal_bits, verdict):
    answers = mixed_load._answers
    changes = {
        "tokens": lambda a: mixed_load._Answer(lose(a.tokens), a.text, lose(a.logprobs)),
        "text": lambda a: mixed_load._Answer(a.tokens, a.text + "x", a.logprobs),
        "last bits": lambda a: mixed_load._Answer(a.tokens, a.text, tuple(value - 1e-6 for value in a.logprobs)),
    }
    info = server.metrics().labels("jaxserve:core_info")
    assert info["has_equal_bits"] == "True"

    async def run():
        async with open_session() as session:
            load = MixedLoad(session, server.url, info | {"has_equal_bits": str(has_equal_bits)}, seed=0, longest=16)
            load._bodies = [load._bodies[1] | {"max_tokens": 12}] * len(load._bodies)
            await load.record_references()
            load._bodies = [body | {"seed": body["seed"] + (damage == "seed")} for body in load._bodies]
            monkeypatch.setattr(
                mixed_load, "_answers", lambda s: list(map(changes.get(damage, lambda a: a), answers(s)))
            )
            for _ in range(6):
                await load.one_request()
            await load.judge()
            return set(load.outcomes) - {"hung up"}

    assert asyncio.run(run()) == {verdict}
