"""Keeps a message's text from becoming the tokens that mark turns, calls and reasoning.

a message           <|im_start|>         it is hidden from the template, and encoded as ordinary text
the template's own  <|im_start|>         it is encoded as the one token
"""

import json
import re
import secrets
from collections.abc import Container, Iterable, Mapping
from functools import cached_property
from typing import Any

import tokenizers

from jaxserve.text.tokenizer import Tokenizer, well_formed

# Digits come through any template's filters unchanged, and nobody can guess these.
_HIDDEN = f"{secrets.randbits(100):031d}"
_GENUINE = f"<{secrets.randbits(100):031d}"
_IN_BARS = re.compile("<[|\uff5c].+[|\uff5c]>")
"""Such a token is special even if the tokenizer does not say so, as DeepSeek's does not of those that mark turns."""
_HIDDEN_LETTER = re.compile(rf"{_HIDDEN}(\d{{7}})")


class Spellings:
    """Finds and hides the spellings of some tokens."""

    def __init__(self, spellings: Iterable[str]) -> None:
        self.pattern = re.compile(_any_of(sorted(set(spellings))) or "(?!)")

    def hide(self, value: Any) -> Any:
        """In text, or anywhere within lists and mappings. A match's first letter gives way to its number."""
        if isinstance(value, str):
            return self._hide_in_text(value)
        if isinstance(value, Mapping):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.hide(item) for item in value]
        return value

    def _hide_in_text(self, text: str) -> str:
        pieces, done = [], 0
        while match := self.pattern.search(text, done):
            start = match.start()
            pieces += [text[done:start], f"{_HIDDEN}{ord(text[start]):07d}"]
            done = start + 1
        return "".join(pieces) + text[done:]


def reveal(text: str) -> str:
    return _HIDDEN_LETTER.sub(lambda match: chr(int(match[1])), text)


class ControlTokens:
    """The special tokens, and those other tags that a chat's format gives a meaning."""

    def __init__(
        self, tokenizer: Tokenizer, template: str, markers: Iterable[str], reserved: Container[str] = ()
    ) -> None:
        """`reserved` tokens are special, whatever the tokenizer says."""
        self._tokenizer = tokenizer
        added = tokenizer.backend.get_added_tokens_decoder()
        in_use = template + " ".join(markers)
        self._spellings = {
            token_id: token.content
            for token_id, token in added.items()
            if token.special
            or token.content in reserved
            or (re.fullmatch(r"<.+>|\[.+\]", token.content) and token.content in in_use)
        }
        self.special = frozenset(
            spelling
            for token_id, spelling in self._spellings.items()
            if added[token_id].special or spelling in reserved or _IN_BARS.fullmatch(spelling)
        )
        self.all = Spellings(self._spellings.values())

    def encode(self, rendered: str, *, add_special_tokens: bool) -> list[int]:
        """Whatever was hidden is encoded as text."""
        if _HIDDEN not in rendered:
            return self._tokenizer.encode(rendered, add_special_tokens=add_special_tokens)
        backend, true_ids = self._literal_tokenizer
        marked = reveal(self.all.pattern.sub(lambda match: _GENUINE + match[0], rendered))
        token_ids = []
        for token in backend.encode_batch_fast([well_formed(marked)], add_special_tokens=False)[0].ids:
            if token in true_ids:
                token_ids.append(true_ids[token])
            elif spelling := self._spellings.get(token):  # Some vocabularies can also reach one by merging its letters.
                token_ids += [piece.id for letter in spelling for piece in backend.model.tokenize(letter)]
            else:
                token_ids.append(token)
        return self._tokenizer.framed(token_ids) if add_special_tokens else token_ids

    @cached_property
    def _literal_tokenizer(self) -> tuple[tokenizers.Tokenizer, dict[int | None, int]]:
        """A copy that knows control tokens only after _GENUINE, and the true id of each token that was added to it."""
        description = json.loads(self._tokenizer.backend.to_str())
        added = description["added_tokens"]
        for token in added:
            if token["id"] in self._spellings:
                token["content"] = _GENUINE + token["content"]
        backend = tokenizers.Tokenizer.from_str(json.dumps(description))
        return backend, {backend.token_to_id(token["content"]): token["id"] for token in added}


def _any_of(words: list[str]) -> str:
    """A pattern for the longest of these words. It branches letter by letter, since there may be thousands."""
    tails: dict[str, list[str]] = {}
    for word in filter(None, words):
        tails.setdefault(word[0], []).append(word[1:])
    if not tails:
        return ""
    branches = "|".join(re.escape(letter) + _any_of(rest) for letter, rest in tails.items())
    return f"(?:{branches})?" if "" in words else f"(?:{branches})"
