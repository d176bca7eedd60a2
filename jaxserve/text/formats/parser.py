"""One choice's text in, and its reasoning, content and calls out, as they come."""

from collections.abc import Callable

from jaxserve.text.detokenizer import Detokenizer
from jaxserve.text.formats.message import Delta, Message
from jaxserve.text.formats.scanner import Reading, Scanner
from jaxserve.text.stops import StopMatcher, StopStrings
from jaxserve.text.tokenizer import Tokenizer


class Parser:
    __slots__ = ("_message", "_reading", "_text")

    def __init__(self, read: Callable[[Scanner, Message], Reading[None]]) -> None:
        self._text, self._message = Scanner(), Message()
        self._reading = read(self._text, self._message)

    def add(self, piece: str, *, is_last: bool) -> Delta:
        """What this piece settles. The last one settles everything."""
        self._text.text += piece
        self._text.is_closed = is_last
        next(self._reading, None)
        return self._message.take()

    @property
    def has_whole_calls(self) -> bool:
        return self._message.num_calls > 0 and not self._message.has_broken_call


class AnswerStopMatcher(StopMatcher):
    """Lets reasoning pass, and finds stop strings in the answer alone."""

    __slots__ = ("_num_passed", "_skipping", "_text")

    def __init__(self, stops: StopStrings, skip: Callable[[Scanner], Reading[None]], *, include_stop: bool) -> None:
        super().__init__(stops, include_stop=include_stop)
        self._text, self._num_passed = Scanner(), 0
        self._skipping: Reading[None] | None = skip(self._text)

    def add(self, piece: str, *, may_stop: bool = True) -> str:
        if self._skipping is None:
            return super().add(piece, may_stop=may_stop)
        text = self._text
        text.text += piece
        is_in_answer = next(self._skipping, True)
        reasoning = text.text[self._num_passed : text.position]
        if is_in_answer:
            self._skipping = None
            return reasoning + super().add(text.text[text.position :], may_stop=may_stop)
        if not self._num_passed and reasoning.isspace():  # It may yet turn out to begin the answer.
            return ""
        self._num_passed = text.position
        return reasoning

    def flush(self) -> str:
        return self._text.text[self._num_passed :] if self._skipping else super().flush()


class MarkerDetokenizer(Detokenizer):
    """Skips special tokens by id and not by spelling, so text that merely looks like one stays."""

    __slots__ = ("_kept", "_special")

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], special: frozenset[int], kept: frozenset[int]) -> None:
        super().__init__(tokenizer, prompt, skip_special_tokens=False)
        self._special, self._kept = special, kept

    def add(self, token: int) -> str:
        return "" if token in self._special and token not in self._kept else super().add(token)
