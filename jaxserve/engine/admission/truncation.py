"""Cuts a prompt that is too long, where its caller asked for that."""

from collections.abc import Iterable


def longest_prompt(context: int, max_tokens: int | None) -> int:
    """The tokens that leave room for an answer. A huge max_tokens is usual, and must not crowd the prompt out."""
    return context - (context // 4 if max_tokens is None else min(max_tokens, context // 2))


def truncated(
    token_ids: list[int],
    length: int,
    frame: tuple[list[int], list[int]],
    *,
    keeps_end: bool,
    pictures: Iterable[tuple[int, int]] = (),
) -> list[int]:
    """`frame` holds the special tokens that begin and end a text. Those that the prompt has stay.

    `pictures` has the start and end of each, in order. One that the cut would fall in goes whole.
    """
    before = frame[0] if token_ids[: len(frame[0])] == frame[0] else []
    after = frame[1] if token_ids[len(token_ids) - len(frame[1]) :] == frame[1] else []
    if len(before) + len(after) >= length:
        before, after = [], []
    if keeps_end:
        cut = len(token_ids) - length + len(before)
        for start, end in pictures:
            cut = end if start < cut < end else cut
        return before + token_ids[cut:]
    return token_ids[: length - len(after)] + after
