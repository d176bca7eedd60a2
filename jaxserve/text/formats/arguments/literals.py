"""Reads notations that differ from JSON only in their quotes and punctuation.

Gemma 4    {town:<|"|>Oslo<|"|>,days:[1,2]}
Python     (town="Oslo", loud=True)
"""

import re

from jaxserve.text.formats.message import as_json
from jaxserve.text.formats.scanner import Reading, Scanner, Sink

GEMMA_QUOTE = '<|"|>'
_LETTER = r"[^,:=*(){}\[\]<\x22\s]"
BARE_KEY = re.compile(rf"{_LETTER}+( {_LETTER}+)*")
"""A key that needs no quotes."""
ANY_BARE_KEY = f"/{_LETTER}+/"
_WORD = re.compile(rf"(?:{_LETTER}| )*")
_AS_JSON = {"{": "{", "(": "{", "[": "[", "}": "}", ")": "}", "]": "]", ",": ", ", ":": ": ", "=": ": "}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def read_literal(text: Scanner, sink: Sink) -> Reading[bool]:
    """From an opening bracket on, pass it on as JSON, and say whether it closed. A tag ends it early."""
    depth = 0
    while True:
        yield from text.spaces()
        if mark := (yield from text.take(*_AS_JSON)):
            sink(_AS_JSON[mark])
            depth += (mark in "{([") - (mark in "})]")
            if not depth:
                return True
        elif (yield from text.take(GEMMA_QUOTE)):
            sink('"')
            if not (yield from text.through([GEMMA_QUOTE], lambda piece: sink(as_json(piece)[1:-1]))):
                return False
            sink('"')
        elif (yield from text.peek('"')):
            if not (yield from text.json_text(sink)):
                return False
        elif word := (yield from text.run_of(_WORD)).rstrip():
            is_key = yield from text.peek(":", "=")
            sink(as_json(word) if is_key else _PYTHON_WORDS.get(word, word))
        else:
            return False
