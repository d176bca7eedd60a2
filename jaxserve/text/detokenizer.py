"""Turns a sequence's tokens into text as they come, without ever taking any text back."""

from jaxserve.text.tokenizer import Tokenizer

_CONTEXT = 4
_LONGEST_WAIT = 32


class Detokenizer:
    """A token's text depends on its neighbours, so each is decoded after the tokens whose text went out last.

    The tokenizers library's DecodeStream works the same way, but it cannot be flushed, raises when a decoder
    rewrites earlier text, and takes quadratic time over bytes that never form a character.
    """

    __slots__ = (
        "_decode",
        "_fixed_text",
        "_is_mid_character",
        "_known",
        "_num_known",
        "_skip_special_tokens",
        "_window",
    )

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], *, skip_special_tokens: bool) -> None:
        self._decode, self._skip_special_tokens = tokenizer.backend.decode, skip_special_tokens
        self._fixed_text, self._is_mid_character = tokenizer.fixed_text, False
        # The prompt's end decides whether the first token keeps its leading space.
        tails = (prompt[-size:] for size in range(_CONTEXT, 0, -1))
        self._start_from(next((tail for tail in tails if "\ufffd" not in self._decode(tail)), []))

    def add(self, token: int) -> str:
        """The text that this token completes, which is none in the middle of a character."""
        if not self._is_mid_character and (text := self._fixed_text(token, self._skip_special_tokens)) is not None:
            return text
        self._window.append(token)
        text = self._decode(self._window, self._skip_special_tokens)
        self._is_mid_character = text.endswith("\ufffd")
        if self._is_mid_character:
            return "" if len(self._window) - self._num_known < _LONGEST_WAIT else self._give_up_waiting(text)
        new = self._after_known(text)
        # A token without text, such as a skipped special one, is no context for the next.
        self._start_from(self._window[self._num_known :] if new else self._window[: self._num_known])
        return new

    def flush(self) -> str:
        """Whatever is still held back. An unfinished character comes out as U+FFFD."""
        return self._after_known(self._decode(self._window, self._skip_special_tokens))

    def _start_from(self, context: list[int]) -> None:
        self._window, self._num_known = context, len(context)
        self._known = self._decode(context, self._skip_special_tokens)

    def _after_known(self, text: str) -> str:
        if text.startswith(self._known):
            return text[len(self._known) :]
        # A byte-fallback decoder spoils a whole run of bytes for one bad one, including those already sent.
        return self._decode(self._window[self._num_known :], self._skip_special_tokens)

    def _give_up_waiting(self, text: str) -> str:
        """Let out a long run of broken bytes, but for its end, which may yet become a character."""
        settled = self._after_known(text)[:-1]
        self._start_from(self._window[-_CONTEXT:])
        self._known = self._known[:-1]
        return settled
