"""How a choice's tokens become its text."""

from collections.abc import Callable
from dataclasses import dataclass

from jaxserve.text.detokenizer import Detokenizer
from jaxserve.text.formats.parser import AnswerStopMatcher, MarkerDetokenizer
from jaxserve.text.formats.scanner import Reading, Scanner
from jaxserve.text.stops import StopMatcher, StopStrings
from jaxserve.text.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class OutputRules:
    """The defaults are those of plain text. A chat's dialect has its own."""

    marker_ids: frozenset[int] = frozenset()
    """Special tokens that a parser needs to see, and that are never skipped."""
    skip_reasoning: Callable[[Scanner], Reading[None]] | None = None
    """Reads past the text in which stop strings do not count."""

    def detokenizer(self, tokenizer: Tokenizer, prompt: list[int], *, skip_special_tokens: bool) -> Detokenizer:
        if skip_special_tokens and self.marker_ids:
            return MarkerDetokenizer(tokenizer, prompt, tokenizer.special_ids, self.marker_ids)
        return Detokenizer(tokenizer, prompt, skip_special_tokens=skip_special_tokens)

    def stop_matcher(self, stops: StopStrings, *, include_stop: bool) -> StopMatcher:
        if self.skip_reasoning:
            return AnswerStopMatcher(stops, self.skip_reasoning, include_stop=include_stop)
        return StopMatcher(stops, include_stop=include_stop)


PLAIN_TEXT = OutputRules()
