"""A prompt whose pictures have been measured. Only those that are left once it has been cut to fit are decoded."""

import hashlib
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec import structs

from jaxserve.engine.admission.pictures.cache import PlacedPicture
from jaxserve.engine.admission.pictures.families import Plan
from jaxserve.engine.admission.pictures.limits import MOST_RESIZED_BYTES, PictureError
from jaxserve.errors import InvalidRequestError
from jaxserve.protocol.prompt_parts import Part, Picture, Tokens
from jaxserve.text.content import PicturePart
from jaxserve.text.prompt import TextPrompt
from jaxserve.text.tokenizer import Tokenizer

type _Span = tuple[int, int]


@dataclass(frozen=True, kw_only=True)
class Supplies:
    """What the process that reads a prompt's pictures is given."""

    fetched: Mapping[str, bytes]
    """By URL."""
    cached: Container[bytes]
    run: Callable[..., Any] = lambda function, *arguments: function(*arguments)
    """Calls a function of `decoding`. The default is for a process that can afford to die."""


@dataclass(frozen=True, kw_only=True)
class MeasuredPicture:
    part: PicturePart
    file: bytes | None
    plan: Plan
    decode: Callable[[], list[np.ndarray]]
    """Gives each tile's pixels."""


@dataclass(frozen=True, kw_only=True)
class PicturePrompt:
    """It can stand in for a TextPrompt."""

    text: str
    param: str
    short: TextPrompt | list[int]
    """With one placeholder for each tile."""
    measured: list[MeasuredPicture]
    placeholder: str
    placeholder_id: int
    row_end_ids: list[int]
    margin: int
    """The tokens that the template writes on each side of a picture."""
    scale: list[float]
    shift: list[float]
    cached: Container[bytes]
    """The keys of the pictures that need not be decoded."""

    @property
    def num_placeholders(self) -> int:
        return sum(tile.columns * tile.rows for picture in self.measured for tile in picture.plan.tiles)

    def encode_enough(self, tokenizer: Tokenizer, count: int, *, from_end: bool = True) -> tuple[list[int], bool]:
        """As a TextPrompt does. Tiles are matched from the end, so only that may be kept of what is not whole."""
        if isinstance(self.short, list):
            return self._expanded(self.short), True
        short, is_whole = self.short.encode_enough(tokenizer, count, from_end=from_end)
        return self._expanded(short), is_whole

    def extents(self, token_ids: list[int], tokenizer: Tokenizer) -> list[_Span]:
        """Where each picture lies among these, in order, with the tokens that open and close it."""
        extents = []
        for picture, spans in self._locate(token_ids):
            opening, *_, closing = picture.plan.text.strip().split(self.placeholder)
            before, after = (len(tokenizer.encode(text, add_special_tokens=False)) for text in (opening, closing))
            extents.append((spans[0][0] - before - self.margin, spans[-1][1] + after + self.margin))
        return extents[::-1]

    def decode(self, token_ids: list[int], cache_scope: bytes) -> tuple[PlacedPicture, ...]:
        """The pictures in `token_ids`, which may have lost their beginning."""
        located = list(self._locate(token_ids))[::-1]
        if (size := sum(picture.plan.num_bytes for picture, _ in located)) > MOST_RESIZED_BYTES:
            problem = (
                f"Once resized, these pictures take {size >> 20:,} MiB, and the limit for one prompt is "
                f"{MOST_RESIZED_BYTES >> 20} MiB. Send fewer or smaller ones."
            )
            raise InvalidRequestError(problem, self.param, code="call_too_large")
        return tuple(self._place(picture, spans, token_ids, cache_scope) for picture, spans in located)

    def _place(self, picture: MeasuredPicture, spans: list[_Span], token_ids: list[int], scope: bytes) -> PlacedPicture:
        placed = PlacedPicture(spans=spans, num_bytes=picture.plan.num_bytes)
        if picture.file:
            about = hashlib.sha256(repr((scope, picture.plan)).encode()).digest()
            placed.key = about[:16] + hashlib.sha256(picture.file).digest()
        if placed.key not in self.cached:
            try:
                pixels = picture.decode()
            except PictureError as error:
                raise picture.part.refusal(str(error)) from None
            runs = (token_ids[start:end] for start, end in spans)
            tiles = (Picture.of(tile, run, self.scale, self.shift) for tile, run in zip(pixels, runs, strict=True))
            placed.tiles = tuple(structs.replace(tile, token_ids=[]) for tile in tiles)
        return placed

    def _expanded(self, short: list[int]) -> list[int]:
        tiles = [tile for picture in self.measured for tile in picture.plan.tiles]
        count = short.count(self.placeholder_id)
        if count > len(tiles):
            raise InvalidRequestError(f"{self.param} has a {self.placeholder} that no picture is for.", self.param)
        token_ids, done = [], 0
        for tile in tiles[len(tiles) - count :]:
            place = short.index(self.placeholder_id, done)
            token_ids += short[done:place]
            token_ids += self._tokens_of(tile.columns, tile.rows)
            done = place + 1
        return token_ids + short[done:]

    def _tokens_of(self, columns: int, rows: int) -> list[int]:
        token_ids = ([self.placeholder_id] * columns + self.row_end_ids[:1]) * rows
        if self.row_end_ids:
            token_ids[-1] = self.row_end_ids[1]
        return token_ids

    def _locate(self, token_ids: list[int]) -> Iterator[tuple[MeasuredPicture, list[_Span]]]:
        """From the last picture back to the first that is there, each with the spans of its tiles."""
        backwards, length, done = token_ids[::-1], len(token_ids), 0
        trailing = 1 if self.row_end_ids else 0
        for picture in reversed(self.measured):
            spans: list[_Span] = []
            for tile in reversed(picture.plan.tiles):
                try:
                    after = backwards.index(self.placeholder_id, done) - trailing
                except ValueError:
                    return
                done = after + (tile.columns + trailing) * tile.rows
                spans.insert(0, (length - done, length - after))
            yield picture, spans


def parts_with(token_ids: list[int], pictures: Sequence[PlacedPicture]) -> list[Part]:
    """A prompt as the engine has it."""
    if not pictures:
        return [Tokens(token_ids)]
    parts: list[Part] = []
    done = 0
    for picture in pictures:
        for (start, end), tile in zip(picture.spans, picture.tiles, strict=True):
            parts += [Tokens(token_ids[done:start]), structs.replace(tile, token_ids=token_ids[start:end])]
            done = end
    return [part for part in [*parts, Tokens(token_ids[done:])] if part.token_ids]
