"""A message's content: text, and pictures.

A picture goes through a conversation as a mark in its message's text, so whatever joins or moves messages takes it
along. Only at the end does the mark become what the chat template expects.
"""

import re
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from jaxserve.errors import InvalidRequestError, brief

_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")
_PICTURE_PARTS = ("image_url", "input_image", "image", "image_pil")
_MARK = f"{secrets.randbits(100):031d}"
_MARKED = re.compile(rf"{_MARK}(\d{{7}})")

type _Messages = list[dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class PicturePart:
    """A picture as its caller gave it, not yet looked at."""

    kind: str
    fields: Mapping[str, Any] = field(repr=False)
    param: str
    """The list that it is in, and with `index`, where."""
    index: int

    def refusal(self, problem: str) -> InvalidRequestError:
        message = f"The picture at {self.param}[{self.index}] cannot be used: {problem}"
        return InvalidRequestError(message, self.param, code="invalid_image")


@dataclass(frozen=True, kw_only=True)
class PictureTokens:
    """How a model's prompts spell a picture."""

    slot: str = ""
    """The token that a chat template writes for each. Empty if the model takes none."""
    written: str = ""
    """That token, with whatever the template puts round it."""
    reserved: tuple[str, ...] = ()
    """Those that no message may spell."""
    why_none: str = "this model reads only text"

    def require(self, part: PicturePart) -> None:
        if not self.slot:
            problem = f"{part.param} has a part of type {brief(part.kind)}, and {self.why_none}."
            raise InvalidRequestError(problem, part.param)


NO_PICTURES = PictureTokens()


def parts_of(content: Any, name: str, first_index: int = 0) -> list[str | PicturePart]:
    """At least one. Texts in a row are joined, a line each."""
    if isinstance(content, str):
        return [content]
    if not isinstance(content, list | tuple):
        raise InvalidRequestError.expected(name, "text or a list of parts", content)
    runs: list[list[str] | PicturePart] = []
    for index, given in enumerate(content, first_index):
        part = _read_part(given, name, index)
        if isinstance(part, PicturePart):
            runs.append(part)
        elif runs and isinstance(runs[-1], list):
            runs[-1].append(part)
        else:
            runs.append([part])
    return ["\n".join(run) if isinstance(run, list) else run for run in runs] or [""]


def _read_part(part: Any, name: str, index: int) -> str | PicturePart:
    if isinstance(part, str | PicturePart):
        return part
    text = None
    if isinstance(part, Mapping):
        # vLLM lets a picture leave its type out.
        kind = part.get("type") or next((key for key in _PICTURE_PARTS if key in part), "text")
        if kind in _PICTURE_PARTS:
            return PicturePart(kind=kind, fields=part, param=name, index=index)
        if kind not in _TEXT_PARTS:
            problem = f"{name} has a part of type {brief(kind)}, and only text and pictures can be read."
            raise InvalidRequestError(problem, name)
        text = part.get("refusal" if kind == "refusal" else "text")
    if not isinstance(text, str):
        raise InvalidRequestError.expected(name, "made of parts that each have a text", part)
    return text


class PictureMarks:
    """Those of one conversation."""

    def __init__(self, tokens: PictureTokens = NO_PICTURES) -> None:
        self._tokens = tokens
        self._parts: list[PicturePart] = []
        self.shown: tuple[PicturePart, ...] = ()
        """In the prompt's order, once it has been rendered."""

    def marked_text(self, content: Any, name: str) -> str:
        if isinstance(content, str):
            return content
        pieces = []
        for part in parts_of(content, name):
            if isinstance(part, PicturePart):
                self._tokens.require(part)
                pieces.append(f"{_MARK}{len(self._parts):07d}")
                self._parts.append(part)
            else:
                pieces.append(part)
        return "".join(pieces)

    def render(self, messages: _Messages, fill: Callable[[_Messages], str]) -> str:
        """The template writes the pictures if it can. Many can only for the user, and not in a tool's result."""
        if not self._parts:
            return fill(messages)
        numbers = [number for message in messages for number in _MARKED.findall(str(message.get("content")))]
        self.shown = tuple(self._parts[int(number)] for number in numbers)
        for roles in {message["role"] for message in messages}, {"user"}:
            with suppress(InvalidRequestError):
                prompt = fill([self._unmarked(message, as_parts=message["role"] in roles) for message in messages])
                if self._shows_all(prompt):
                    return prompt
        prompt = fill([self._unmarked(message, as_parts=False) for message in messages])
        if not self._shows_all(prompt):
            counts = f"{prompt.count(self._tokens.slot)} places for the {len(self._parts)} pictures"
            raise InvalidRequestError(f"The chat template leaves {counts} in these messages.", "messages")
        return prompt

    def _shows_all(self, prompt: str) -> bool:
        return prompt.count(self._tokens.slot) == len(self._parts) == len(self.shown)

    def _unmarked(self, message: dict[str, Any], *, as_parts: bool) -> dict[str, Any]:
        content = message.get("content")
        if not isinstance(content, str) or _MARK not in content:
            return message
        texts = _MARKED.split(content)[::2]
        if not as_parts:
            return message | {"content": self._tokens.written.join(texts)}
        parts = []
        for text in texts:
            if text:
                parts.append({"type": "text", "text": text})
            parts.append({"type": "image"})
        return message | {"content": parts[:-1]}
