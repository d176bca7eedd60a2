"""Where two replies to one prompt part, and whether rounding explains it."""

from itertools import zip_longest
from typing import Literal

from msgspec import Struct

from jaxserve.bench.compare.replies import Reply, Token

type Outcome = Literal["same", "near-tie", "differs", "prompt differs", "failed", "both refuse"]

_CONTEXT_TOKENS = 6


class Parting(Struct, frozen=True, kw_only=True):
    after: str
    """The last of the text that they share."""
    tokens: tuple[str, str]
    margins: tuple[float | None, float | None]
    """By how much each server prefers its own token's logprob to the other's. None if it does not list the other."""


class Finding(Struct, frozen=True, kw_only=True):
    outcome: Outcome
    gaps: list[float] = []
    """Between the two logprobs of each token that the replies share, up to where they part."""
    parting: Parting | None = None
    note: str = ""


def compare(first: Reply, second: Reply, tolerance: float) -> Finding:
    if first.error or second.error:
        note = " ".join(f"{name}: {reply.error}" for name, reply in (("A", first), ("B", second)) if reply.error)
        return Finding(outcome="both refuse" if first.status == second.status == 400 else "failed", note=note)
    if note := _prompts_differ(first, second):
        return Finding(outcome="prompt differs", note=note)
    shared, rests = _shared(first, second)
    gaps = [abs(ours.logprob - theirs.logprob) for ours, theirs in shared]
    is_close = max(gaps, default=0) <= tolerance
    if not all(rests):
        if any(rests):
            note = f"{'B' if rests[0] else 'A'} stops, and the other goes on. Their stop tokens may differ."
            return Finding(outcome="differs", gaps=gaps, note=note)
        return Finding(outcome="same" if is_close else "differs", gaps=gaps)
    ours, theirs = rests[0][0], rests[1][0]
    parting = Parting(
        after="".join(token.text for token, _ in shared[-_CONTEXT_TOKENS:]),
        tokens=(ours.text, theirs.text),
        margins=(_margin(ours, theirs), _margin(theirs, ours)),
    )
    is_tie = _is_tie(ours, theirs, tolerance) and _is_tie(theirs, ours, tolerance)
    return Finding(outcome="near-tie" if is_close and is_tie else "differs", gaps=gaps, parting=parting)


def _prompts_differ(first: Reply, second: Reply) -> str:
    if first.prompt_ids and second.prompt_ids:
        for place, (ours, theirs) in enumerate(zip_longest(first.prompt_ids, second.prompt_ids)):
            if ours != theirs:
                lengths = f"A reads {len(first.prompt_ids)} tokens and B {len(second.prompt_ids)}"
                return f"{lengths}. At token {place + 1}, A has id {ours} and B {theirs}."
    elif first.prompt_tokens and second.prompt_tokens and first.prompt_tokens != second.prompt_tokens:
        return f"A reads {first.prompt_tokens} tokens and B {second.prompt_tokens}."
    return ""


def _is_same(ours: Token, theirs: Token) -> bool:
    if ours.id is not None and theirs.id is not None:
        return ours.id == theirs.id
    return ours.text == theirs.text or not (ours.has_own_text or theirs.has_own_text)


def _shared(first: Reply, second: Reply) -> tuple[list[tuple[Token, Token]], tuple[list[Token], list[Token]]]:
    """The pairs of tokens that agree, and what is left of each reply."""
    ours, theirs, pairs = first.tokens[::-1], second.tokens[::-1], []
    we_omit, they_omit = first.unlisted, second.unlisted
    while True:
        if ours and theirs and _is_same(ours[-1], theirs[-1]):
            pairs.append((ours.pop(), theirs.pop()))
        elif ours and they_omit and not (theirs and ours[-1].has_own_text):
            ours.pop()
            they_omit -= 1
        elif theirs and we_omit and not (ours and theirs[-1].has_own_text):
            theirs.pop()
            we_omit -= 1
        else:
            return pairs, (ours[::-1], theirs[::-1])


def _margin(own: Token, other: Token) -> float | None:
    is_listed = other.has_own_text and other.text in own.alternatives
    return own.logprob - own.alternatives[other.text] if is_listed else None


def _is_tie(own: Token, other: Token, tolerance: float) -> bool:
    """Whether, by the first server's logprobs, the other's token could have won."""
    margin = _margin(own, other)
    if margin is None:
        ranked = sorted(own.alternatives.values(), reverse=True)
        # A token that cannot be looked up by its text may be the runner-up. Any other is behind all that are listed.
        is_findable = other.has_own_text and not other.text.startswith("<")
        margin = own.logprob - ranked[-1 if is_findable else 1] if len(ranked) > 1 else 0
    return margin <= tolerance and abs(own.logprob - other.logprob) <= tolerance
