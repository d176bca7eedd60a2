"""The checks on what steers a request beside its sampling knobs: bad words, and beam search."""

from typing import Any

from jaxserve.engine.requests.beam_search import CANDIDATES_PER_BEAM
from jaxserve.errors import InvalidRequestError, brief
from jaxserve.sampling_params import SamplingParams, number
from jaxserve.text.tokenizer import Tokenizer

MAX_BAD_WORD_TOKENS = 64 * 1024
_IDLE_IN_A_BEAM_SEARCH: dict[str, tuple[Any, ...]] = {
    "temperature": (0, 1),
    "top_p": (1,),
    "top_k": (0, -1),
    "min_p": (0,),
    "stop": ([],),
    "logprob_token_ids": (None, []),
}


def spell_bad_words(words: list[str], tokenizer: Tokenizer, vocab_size: int) -> list[list[int]]:
    """Each word's tokens at the start of a text, and after a space."""
    spellings: dict[tuple[int, ...], None] = {}
    for word in words:
        bare = word.lstrip() or word
        tokens = tokenizer.encode(bare, add_special_tokens=False)
        if not tokens:
            raise InvalidRequestError(f"bad_words has {brief(word)}, which comes to no tokens.", "bad_words")
        spellings[tuple(tokens)] = spellings[tuple(tokenizer.encode(f" {bare}", add_special_tokens=False))] = None
    if (count := sum(map(len, spellings))) > MAX_BAD_WORD_TOKENS:
        problem = f"bad_words come to {count:,} tokens, and the limit is {MAX_BAD_WORD_TOKENS:,}. List fewer."
        raise InvalidRequestError(problem, "bad_words")
    return [list(tokens) for tokens in spellings if tokens and max(tokens) < vocab_size]


def check_beam_search(params: SamplingParams, length_penalty: Any, max_logprobs: int) -> float:
    """Returns the length penalty."""
    for name, idle in _IDLE_IN_A_BEAM_SEARCH.items():
        if getattr(params, name) not in idle:
            raise InvalidRequestError(f"{name} has no meaning in a beam search. Leave it out.", name)
    if params.max_tokens == 0:
        raise InvalidRequestError.expected("max_tokens", "at least 1 in a beam search", 0)
    if params.n * CANDIDATES_PER_BEAM > max_logprobs:
        raise InvalidRequestError(
            f"A search with {params.n} beams needs {params.n * CANDIDATES_PER_BEAM} logprobs for each token, and "
            f"max_logprobs is {max_logprobs}. Use fewer beams, or start the engine with a higher one.",
            "n",
        )
    return number("length_penalty", length_penalty, -20, 20)
