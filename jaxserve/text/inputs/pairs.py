"""Joins the tokens of two texts as the tokenizer would, so that a query is encoded once for all its documents."""

from dataclasses import dataclass

from jaxserve.text.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class PairFrame:
    """The special tokens around a pair, such as [CLS] first [SEP] second [SEP]."""

    before: list[int]
    between: list[int]
    after: list[int]
    first_type_between: int | None
    """How many of those between still have the first text's token type. None if the model is given no types."""

    @classmethod
    def of(cls, tokenizer: Tokenizer, *, add_special_tokens: bool) -> "PairFrame":
        encoding = tokenizer.backend.encode("a", "b", add_special_tokens=add_special_tokens)
        first = [place for place, text in enumerate(encoding.sequence_ids) if text == 0]
        second = [place for place, text in enumerate(encoding.sequence_ids) if text == 1]
        first_end = first[-1] + 1
        has_types = tokenizer.input_rules.has_token_types and 1 in encoding.type_ids
        return cls(
            before=encoding.ids[: first[0]],
            between=encoding.ids[first_end : second[0]],
            after=encoding.ids[second[-1] + 1 :],
            first_type_between=encoding.type_ids.index(1) - first_end if has_types else None,
        )

    def __len__(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)

    def join(self, first: list[int], second: list[int], limit: int, *, keeps_end: bool) -> tuple[list[int], int | None]:
        """At most `limit` tokens, and the place of the first whose type is 1."""
        num_first, num_second = _longest_first(len(first), len(second), limit - len(self))
        if keeps_end:
            first, second = first[len(first) - num_first :], second[len(second) - num_second :]
        token_ids = self.before + first[:num_first] + self.between + second[:num_second] + self.after
        if self.first_type_between is None:
            return token_ids, None
        return token_ids, len(self.before) + num_first + self.first_type_between


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """The lengths that transformers' strategy of this name keeps. The shorter text has a right to half the room."""
    shorter = min(first, second, room // 2)
    longer = min(max(first, second), room - shorter)
    return (longer, shorter) if first > second else (shorter, longer)
