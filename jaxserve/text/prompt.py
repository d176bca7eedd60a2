"""A prompt's text, and how it becomes tokens."""

from dataclasses import dataclass

from jaxserve.text.control_tokens import ControlTokens, reveal
from jaxserve.text.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class TextPrompt:
    """Text with the details that a plain string leaves at their defaults."""

    source: str
    add_special_tokens: bool = True
    control_tokens: ControlTokens | None = None
    """Those that a chat's messages spell, and that are hidden in `source`."""

    @property
    def text(self) -> str:
        return reveal(self.source) if self.control_tokens else self.source

    @property
    def param(self) -> str:
        """The field to name in an error."""
        return "messages" if self.control_tokens else "prompt"

    def encode(self, tokenizer: Tokenizer) -> list[int]:
        return (self.control_tokens or tokenizer).encode(self.source, add_special_tokens=self.add_special_tokens)
