"""A prompt as the engine has it: a row of typed parts, each of which fills some positions.

A part says which token the model sees at each of its positions, and what tells that position from any other. Pages,
routing and blame go by the second alone. So a picture is one more class here: its tokens are placeholders, and its keys
come from its pixels.
"""

from itertools import chain

from msgspec import Struct


class Tokens(Struct, frozen=True, tag=True):
    token_ids: list[int]

    @property
    def keys(self) -> list[int]:
        """Any other kind of part must use negative numbers, of up to 63 bits."""
        return self.token_ids


type Part = Tokens


def token_ids_of(parts: list[Part]) -> list[int]:
    return _joined([part.token_ids for part in parts])


def keys_of(parts: list[Part]) -> list[int]:
    return _joined([part.keys for part in parts])


def _joined(lists: list[list[int]]) -> list[int]:
    """Most prompts have one part, whose list is shared and not copied."""
    return lists[0] if len(lists) == 1 else list(chain.from_iterable(lists))
