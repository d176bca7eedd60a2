"""Encodes only as much of a text as will be kept, since a whole document may come for a model that reads a page."""

from collections.abc import Iterator, Sequence
from itertools import batched

import tokenizers

from jaxserve.text.tokenizer import Tokenizer, well_formed

_LETTERS_PER_TOKEN = 6
"""A first guess, which is enough for most prose."""
_NEAR_THE_CUT = 128
"""Tokens that cutting the text may change. WordPiece makes up to 100 of half a word, and one of the whole."""
_LETTERS_AT_ONCE = 1 << 18


def encode_enough(tokenizer: Tokenizer, texts: Sequence[str], count: int, *, from_end: bool) -> Iterator[list[int]]:
    """For each text, tokens of which the first `count`, or the last, are its own. None is added to frame it."""
    size = _first_size(count)
    for group in batched(texts, max(_LETTERS_AT_ONCE // size, 1)):
        parts = [_end_of(text, size, from_end) for text in group]
        for text, encoding in zip(
            group, tokenizer.backend.encode_batch_fast(parts, add_special_tokens=False), strict=True
        ):
            is_enough = len(text) <= size or len(encoding) >= count + _NEAR_THE_CUT
            yield encoding.ids if is_enough else _encode_enough(tokenizer, text, count, from_end)[1].ids


def first_tokens_of(tokenizer: Tokenizer, text: str, count: int) -> str:
    """The start of the text that its first `count` tokens spell. 0 keeps it all."""
    if not count or len(text.encode(errors="replace")) < count:
        return text
    part, encoding = _encode_enough(tokenizer, text, count, False)
    if len(encoding) <= count:
        return text
    (_, end_of_last), (start_of_next, _) = encoding.offsets[count - 1 : count + 1]
    return part[: min(end_of_last, start_of_next)]  # The two may share a character.


def _encode_enough(tokenizer: Tokenizer, text: str, count: int, from_end: bool) -> tuple[str, tokenizers.Encoding]:
    size = _first_size(count)
    while True:
        part = _end_of(text, size, from_end)
        [encoding] = tokenizer.backend.encode_batch([part], add_special_tokens=False)
        if len(text) <= size or len(encoding) >= count + _NEAR_THE_CUT:
            return part, encoding
        size *= 4


def _first_size(count: int) -> int:
    return _LETTERS_PER_TOKEN * (count + _NEAR_THE_CUT)


def _end_of(text: str, size: int, from_end: bool) -> str:
    return well_formed(text[-size:] if from_end else text[:size])
