"""Where each token of a completion starts in its text."""

import codecs
from collections.abc import Iterator

from jaxserve.text.tokenizer import Tokenizer


class TextOffsets:
    """One for each choice. A token that is not in the text, such as an added BOS, takes no room there."""

    def __init__(self, tokenizer: Tokenizer | None, *, skips_special_tokens: bool) -> None:
        self._tokenizer, self._skips_special_tokens = tokenizer, skips_special_tokens
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._letters = 0

    def of_prompt(self, token_ids: list[int], text: str) -> Iterator[int]:
        for token in token_ids:
            yield min(self._letters, len(text))
            piece = self._piece(token)
            if not text.startswith(piece, self._letters):
                # SentencePiece begins a text with a space of its own.
                piece = "" if self._is_special(token) else piece.removeprefix(" ")
            self._letters += len(piece)
        self._letters = len(text)

    def of_output(self, token_ids: list[int]) -> Iterator[int]:
        for token in token_ids:
            yield self._letters
            if not (self._skips_special_tokens and self._is_special(token)):
                self._letters += len(self._piece(token))

    def _piece(self, token: int) -> str:
        return self._decoder.decode(self._tokenizer.token_bytes(token)) if self._tokenizer else ""

    def _is_special(self, token: int) -> bool:
        return self._tokenizer is not None and token in self._tokenizer.special_ids
