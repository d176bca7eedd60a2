"""llguidance's regular expressions cannot look around. The usual look-aheads can be said with several that do not."""

import re

_PIECE = re.compile(r"\\.|\[\^?(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.", re.DOTALL)
_ONE_LETTER = r"(?:\\[dDsSwWnrt\W]|\[\^?(?:\\.|[^\]\\])*\]|[^\\\[\]()|*+?{}^$.])"
_IRREGULAR = re.compile(r"\(\?<?[=!]|\\[1-9bBk]")
_LONGEST_REFUSED_START = 32
_LONGEST_PATTERN = 4096
"""Reading one can take quadratic time. A longer one goes to llguidance as it is."""


def without_look_aheads(pattern: str) -> list[str] | None:
    """Patterns that together allow no text that this one refuses. None if there are none that we can find."""
    if len(pattern) > _LONGEST_PATTERN:
        return [pattern]
    pieces = _PIECE.findall(pattern)
    conditions = []
    while pieces[:2] in (["^", "(?="], ["^", "(?!"]):
        if (end := _closing_bracket(pieces)) is None:
            return None
        body = "".join(pieces[2:end]).removeprefix("^")
        condition = f"^(?:{body})" if pieces[1] == "(?=" else _not_starting_with(body)
        if condition is None:
            return None
        conditions.append(condition)
        del pieces[1 : end + 1]
    patterns = ["".join(pieces), *conditions]
    is_regular = not any(_IRREGULAR.fullmatch(piece) for each in patterns for piece in _PIECE.findall(each))
    return patterns if is_regular else None


def _closing_bracket(pieces: list[str]) -> int | None:
    depth = 0
    for place, piece in enumerate(pieces):
        depth += piece.startswith("(") - (piece == ")")
        if piece == ")" and not depth:
            return place
    return None


def _not_starting_with(body: str) -> str | None:
    """A pattern for all the text at whose start `body` does not match."""
    if match := re.fullmatch(rf"({_ONE_LETTER})\*\$", body):  # Nothing but this letter.
        return _other_than(match[1])
    if match := re.fullmatch(rf"\.\*({_ONE_LETTER})", body):  # This letter anywhere.
        return f"^{_other_than(match[1])}*$"
    if match := re.fullmatch(rf"\.\*({_ONE_LETTER})\1", body):  # This letter twice in a row.
        return f"^(?:{match[1]}?{_other_than(match[1])})*{match[1]}?$"
    if match := re.fullmatch(rf"({_ONE_LETTER}{{0,{_LONGEST_REFUSED_START}}})(\$?)", body):  # These letters.
        rest = r"[\s\S]+" if match[2] else r"[^\s\S]"
        for letter in reversed(re.findall(_ONE_LETTER, match[1])):
            rest = rf"(?:{_other_than(letter)}[\s\S]*|{letter}{rest})?"
        return f"^{rest}$"
    return None


def _other_than(letter: str) -> str:
    if letter.startswith("[^"):
        return f"[{letter[2:]}"
    return f"[^{letter[1:]}" if letter.startswith("[") else f"[^{letter}]"
