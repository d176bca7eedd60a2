"""From a Lark grammar to an llguidance matcher. The front compiles one to check it, and the core to enforce it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

SPECIAL_MARK = b"\xff"
"""No text holds this byte. llguidance takes a token that starts with it for a special one."""

LIMITS = LLParserLimits(
    initial_lexer_fuel=1_000_000,
    max_grammar_size=500_000,
    max_lexer_states=250_000,
    step_lexer_fuel=200_000,
    step_max_items=50_000,
    max_items_in_row=2000,
    verbose_errors=False,
)

# The model chooses how to cut fixed text into tokens, so a matcher needs the tokens' bytes and no tokenizer.
_OPTIONS = '\n%llguidance {"no_forcing": true}\n'
_QUOTED_SOURCE = re.compile(r"\n +\d+ \| .*|\n<non-verbose/>.*", re.DOTALL)
_PLACE_IN_A_SCHEMA = re.compile(r"^at \d+\(\d+\): (?=failed to compile JSON schema)")
"""It counts lines of our own Lark, which the caller never saw."""


class GrammarError(ValueError):
    """A grammar does not compile, exceeds a limit, or has come to a dead end."""


@dataclass(frozen=True)
class _Spellings:
    """What llguidance asks of a tokenizer."""

    tokens: list[bytes]
    eos_token_id: int
    bos_token_id = None
    special_token_ids = ()
    is_tokenizer_wrapper = True

    def __call__(self, text: str) -> list[int]:
        return []


class GrammarCompiler:
    """Safe to use from many threads. Making one builds a trie of the tokens, and holds the GIL meanwhile."""

    def __init__(self, spellings: list[bytes], eos_ids: Iterable[int]) -> None:
        tokens, eos_ids = spellings[:], sorted(eos_ids)
        for token in eos_ids:  # It ends the output, so it cannot stand for text.
            tokens[token] = SPECIAL_MARK + tokens[token].removeprefix(SPECIAL_MARK)
        self._trie = LLTokenizer(_Spellings(tokens, eos_ids[0]), eos_token=eos_ids)  # type: ignore[arg-type]

    def compile(self, lark: str) -> LLMatcher:
        """A matcher at the start of the grammar, which allows at least one token there."""
        matcher = LLMatcher(self._trie, lark + _OPTIONS, log_level=0, limits=LIMITS)
        matcher.compute_bitmask()
        raise_if_failed(matcher)
        return matcher


def raise_if_failed(matcher: LLMatcher) -> None:
    if matcher.is_error():
        cause = " ".join(_QUOTED_SOURCE.sub("", matcher.get_error()).split())
        cause = _PLACE_IN_A_SCHEMA.sub("", cause)
        if cause == "NoExtensionBias":
            cause = "no token can continue it"
        raise GrammarError(cause if len(cause) <= 400 else f"{cause[:200]} ... {cause[-200:]}")
