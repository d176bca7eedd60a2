"""A prompt's text, and how it becomes tokens."""

from dataclasses import dataclass, replace

from jaxserve.text.content import PicturePart
from jaxserve.text.control_tokens import ControlTokens, reveal
from jaxserve.text.tokenizer import Tokenizer

_ALWAYS_ENCODED = 256 * 1024
"""Characters."""
_FAR_END = 256
"""Characters that an abridged text keeps of its other end, where a BOS or an EOS may be spelt."""
_NEAR_THE_CUT = 4 * _FAR_END + 1024
"""Tokens of an abridged text that are not to be trusted: those of its far end, and those that the cut may change."""


@dataclass(frozen=True, kw_only=True)
class TextPrompt:
    """Text with the details that a plain string leaves at their defaults."""

    source: str
    add_special_tokens: bool = True
    control_tokens: ControlTokens | None = None
    """Those that a chat's messages spell, and that are hidden in `source`."""
    pictures: tuple[PicturePart, ...] = ()
    """Those of a chat. `source` has a token for each, which admission expands."""

    @property
    def text(self) -> str:
        return reveal(self.source) if self.control_tokens else self.source

    @property
    def param(self) -> str:
        """The field to name in an error."""
        return "messages" if self.control_tokens else "prompt"

    def encode(self, tokenizer: Tokenizer) -> list[int]:
        return (self.control_tokens or tokenizer).encode(self.source, add_special_tokens=self.add_special_tokens)

    def encode_enough(self, tokenizer: Tokenizer, count: int, *, from_end: bool = False) -> tuple[list[int], bool]:
        """Tokens of which the first `count`, or the last, are the prompt's, and whether they are the whole prompt.

        Encoding takes hundreds of bytes a token, so a text with far more than `count` is abridged first.
        """
        size = max(_ALWAYS_ENCODED, 3 * count)
        while 3 * size < 2 * len(self.source):
            head, tail = (_FAR_END, size) if from_end else (size, _FAR_END)
            token_ids = replace(self, source=self.source[:head] + self.source[-tail:]).encode(tokenizer)
            if len(token_ids) >= count + _NEAR_THE_CUT:
                return token_ids, False
            size *= 2
        return self.encode(tokenizer), True
