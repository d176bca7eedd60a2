"""What each family's processor does to a picture of a given size: the tiles that it makes, and the text round them.

This is arithmetic on sizes alone, so a prompt is counted, cut or refused before any pixel is decoded. The results equal
transformers', whose processors import torch wherever it is installed, and refuse the thinnest pictures.
"""

import math
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from jaxserve.files.model_files import ModelFiles

type Size = tuple[int, int]
"""Width and height."""
type _Count = Annotated[int, Meta(ge=1, le=1 << 40)]
type _Colours = tuple[float, float, float]
type _Filter = Annotated[int, Meta(ge=0, le=5)]

_LANCZOS, _BILINEAR, _BICUBIC = 1, 2, 3
"""Pillow's numbers for them."""
_CLIP_MEAN, _CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_LOW_DETAIL_SIDE = 512


class Tile(NamedTuple):
    """What the tower encodes in one go."""

    size: Size
    columns: int
    rows: int
    """Of placeholders."""
    box: tuple[int, int, int, int] | None = None
    """The left, top, right and bottom of what is resized to `size`, if that is not the whole picture."""


class Plan(NamedTuple):
    text: str
    """What takes the place of the template's token, with one placeholder for each tile."""
    tiles: tuple[Tile, ...]
    resizes: tuple[Size, ...] = ()
    """Those that the whole picture goes through first."""

    @property
    def num_bytes(self) -> int:
        return sum(3 * math.prod(tile.size) for tile in self.tiles)


class Family(Struct, frozen=True, kw_only=True):
    """The fields have the names of the processor's settings."""

    PLACEHOLDER: ClassVar[str]
    SLOT: ClassVar[str]
    """This and the next are as in PictureTokens."""
    WRITTEN: ClassVar[str]
    MARKERS: ClassVar[tuple[str, ...]]
    """The other tokens that a picture may bring."""
    ROW_ENDS: ClassVar[tuple[str, ...]] = ()
    """If a token follows each row of placeholders: that, and the last row's."""
    ADJUSTABLE: ClassVar[tuple[str, ...]]
    """The keys of mm_processor_kwargs."""

    resample: _Filter = _BICUBIC
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: _Colours = (0.5, 0.5, 0.5)
    image_std: _Colours = (0.5, 0.5, 0.5)

    @classmethod
    def of(cls, config: dict[str, Any], saved: dict[str, Any]) -> Self:
        """`saved` has the settings in the folder's files, if it has any. Where config.json differs, it wins."""
        fields = cls._renamed(saved) | cls._of_the_tower(config, config.get("vision_config") or {})
        return msgspec.convert({name: value for name, value in fields.items() if value is not None}, cls)

    def adjusted(self, settings: dict[str, Any]) -> Self:
        return msgspec.convert(msgspec.to_builtins(self) | self._renamed(settings), type(self))

    @property
    def scale_and_shift(self) -> tuple[list[float], list[float]]:
        factor = self.rescale_factor if self.do_rescale else 1.0
        if not self.do_normalize:
            return [factor] * 3, [0.0] * 3
        pairs = list(zip(self.image_mean, self.image_std, strict=True))
        return [factor / std for _, std in pairs], [-mean / std for mean, std in pairs]

    def plan(self, width: int, height: int) -> Plan:
        raise NotImplementedError

    def in_low_detail(self) -> Self:
        raise NotImplementedError

    def within(self, num_tokens: int) -> Self:
        """Settings under which a tile has at most this many placeholders, if the family has any such."""
        return self

    @classmethod
    def _of_the_tower(cls, config: dict[str, Any], tower: dict[str, Any]) -> dict[str, Any]:
        raise NotImplementedError

    @classmethod
    def _renamed(cls, settings: dict[str, Any]) -> dict[str, Any]:
        return settings


def _edges(settings: dict[str, Any], **names: str) -> dict[str, Any]:
    """The settings, with the keys of `size` among them under these names, unless those are set already."""
    size = settings.get("size") or {}
    if not isinstance(size, dict):
        raise ValueError(f"`size` must be an object with {' or '.join(names)}")
    lifted = {name: size[key] for key, name in names.items() if key in size}
    return lifted | {name: value for name, value in settings.items() if value is not None}


class Qwen3(Family, frozen=True, kw_only=True):
    """Keeps a picture's shape, in whole tokens, within bounds on its area."""

    PLACEHOLDER = SLOT = "<|image_pad|>"
    WRITTEN = "<|vision_start|><|image_pad|><|vision_end|>"
    MARKERS = ("<|vision_start|>", "<|vision_end|>")
    ADJUSTABLE = ("min_pixels", "max_pixels", "size")

    patch_size: _Count = 16
    merge_size: _Count = 2
    min_pixels: _Count = 256 * 256
    max_pixels: _Count = 4096 * 4096

    def plan(self, width: int, height: int) -> Plan:
        side = self.patch_size * self.merge_size
        columns, rows = round(width / side), round(height / side)
        if columns * rows * side**2 > self.max_pixels:
            excess = math.sqrt(width * height / self.max_pixels)
            columns, rows = (max(math.floor(length / excess / side), 1) for length in (width, height))
        elif columns * rows * side**2 < self.min_pixels:
            lack = math.sqrt(self.min_pixels / (width * height))
            columns, rows = (math.ceil(length * lack / side) for length in (width, height))
        if max(width, height) > 200 * min(width, height):  # Rounding the short side up must not multiply the area.
            most = max(self.max_pixels // side**2 // min(columns, rows), 1)
            columns, rows = min(columns, most), min(rows, most)
        return Plan(self.PLACEHOLDER, (Tile((columns * side, rows * side), columns, rows),))

    def in_low_detail(self) -> Self:
        return self._up_to(_LOW_DETAIL_SIDE**2)

    def within(self, num_tokens: int) -> Self:
        return self._up_to(num_tokens * (self.patch_size * self.merge_size) ** 2)

    def _up_to(self, area: int) -> Self:
        return replace(self, min_pixels=min(self.min_pixels, max(area // 4, 1)), max_pixels=min(self.max_pixels, area))

    @classmethod
    def _of_the_tower(cls, config: dict[str, Any], tower: dict[str, Any]) -> dict[str, Any]:
        return {"patch_size": tower.get("patch_size"), "merge_size": tower.get("spatial_merge_size")}

    @classmethod
    def _renamed(cls, settings: dict[str, Any]) -> dict[str, Any]:
        return _edges(settings, shortest_edge="min_pixels", longest_edge="max_pixels")


class Qwen25(Qwen3, frozen=True, kw_only=True):
    image_mean: _Colours = _CLIP_MEAN
    image_std: _Colours = _CLIP_STD
    patch_size: _Count = 14
    min_pixels: _Count = 56 * 56
    max_pixels: _Count = 3584 * 3584


class Gemma3(Family, frozen=True, kw_only=True):
    """Squashes a picture into a square. With pan and scan, a long one also gets a square for each of its pieces."""

    PLACEHOLDER = "<image_soft_token>"
    SLOT = WRITTEN = "<start_of_image>"
    MARKERS = ("<start_of_image>", "<end_of_image>")
    ADJUSTABLE = (
        *("do_pan_and_scan", "pan_and_scan_min_crop_size"),
        *("pan_and_scan_max_num_crops", "pan_and_scan_min_ratio_to_activate"),
    )

    resample: _Filter = _BILINEAR
    image_size: _Count = 896
    tokens_per_image: _Count = 256
    do_pan_and_scan: bool = False
    pan_and_scan_min_crop_size: _Count = 256
    pan_and_scan_max_num_crops: Annotated[int, Meta(ge=1, le=64)] = 4
    pan_and_scan_min_ratio_to_activate: float = 1.2

    def plan(self, width: int, height: int) -> Plan:
        whole = Tile((self.image_size, self.image_size), self.tokens_per_image, 1)
        pieces = [whole._replace(box=box) for box in self._pieces(width, height)]
        text = f"\n\n<start_of_image>{self.PLACEHOLDER}<end_of_image>\n\n"
        if pieces:
            crops = " ".join([text] * len(pieces))
            text = f"Here is the original image {text} and here are some crops to help you see better {crops}"
        return Plan(text, (whole, *pieces))

    def _pieces(self, width: int, height: int) -> list[tuple[int, int, int, int]]:
        long, short, least = max(width, height), min(width, height), self.pan_and_scan_min_crop_size
        if not self.do_pan_and_scan or long / short < self.pan_and_scan_min_ratio_to_activate:
            return []
        count = min(math.floor(long / short + 0.5), long // least)
        count = min(max(count, 2), self.pan_and_scan_max_num_crops)
        length = math.ceil(long / count)
        if min(length, short) < least:
            return []
        spans = [(start, min(start + length, long)) for start in range(0, long, length)]
        return [(start, 0, end, height) if width >= height else (0, start, width, end) for start, end in spans]

    def in_low_detail(self) -> Self:
        return replace(self, do_pan_and_scan=False)

    @classmethod
    def _of_the_tower(cls, config: dict[str, Any], tower: dict[str, Any]) -> dict[str, Any]:
        return {"image_size": tower.get("image_size"), "tokens_per_image": config.get("mm_tokens_per_image")}


class Gemma4(Family, frozen=True, kw_only=True):
    """Keeps a picture's shape, and scales it up or down to nearly a fixed number of tokens."""

    PLACEHOLDER = SLOT = WRITTEN = "<|image|>"
    MARKERS = ("<|image>", "<image|>")
    ADJUSTABLE = ("max_soft_tokens",)

    do_normalize: bool = False
    patch_size: _Count = 16
    pooling_kernel_size: _Count = 3
    max_soft_tokens: Literal[70, 140, 280, 560, 1120] = 280

    def plan(self, width: int, height: int) -> Plan:
        side, most = self.patch_size * self.pooling_kernel_size, self.max_soft_tokens
        scale = math.sqrt(most * side**2 / (width * height))
        columns, rows = (math.floor(scale * length / side) for length in (width, height))
        if not rows:
            columns, rows = min(width // height, most), 1
        elif not columns:
            columns, rows = 1, min(height // width, most)
        tile = Tile((columns * side, rows * side), columns, rows)
        return Plan(f"<|image>{self.PLACEHOLDER}<image|>", (tile,))

    def in_low_detail(self) -> Self:
        return replace(self, max_soft_tokens=70)

    @classmethod
    def _of_the_tower(cls, config: dict[str, Any], tower: dict[str, Any]) -> dict[str, Any]:
        return {name: tower.get(name) for name in ("patch_size", "pooling_kernel_size")}


class Mistral3(Family, frozen=True, kw_only=True):
    """Keeps a picture's shape, in whole tokens, within a bound on its longer side."""

    PLACEHOLDER = SLOT = WRITTEN = "[IMG]"
    MARKERS = ROW_ENDS = ("[IMG_BREAK]", "[IMG_END]")
    ADJUSTABLE = ("size",)

    image_mean: _Colours = _CLIP_MEAN
    image_std: _Colours = _CLIP_STD
    patch_size: _Count = 14
    spatial_merge_size: _Count = 2
    image_size: _Count = 1540
    """The tower has no positions beyond this."""
    longest_edge: _Count = 1540

    def plan(self, width: int, height: int) -> Plan:
        side = self.patch_size * self.spatial_merge_size
        excess = max(max(width, height) / min(self.longest_edge, self.image_size), 1)
        columns, rows = (max(math.ceil(math.floor(length / excess) / side), 1) for length in (width, height))
        return Plan(self.PLACEHOLDER, (Tile((columns * side, rows * side), columns, rows),))

    def in_low_detail(self) -> Self:
        return replace(self, longest_edge=min(self.longest_edge, _LOW_DETAIL_SIDE))

    def within(self, num_tokens: int) -> Self:
        longest = math.isqrt(num_tokens) * self.patch_size * self.spatial_merge_size
        return replace(self, longest_edge=min(self.longest_edge, longest))

    @classmethod
    def _of_the_tower(cls, config: dict[str, Any], tower: dict[str, Any]) -> dict[str, Any]:
        sizes = {name: tower.get(name) for name in ("patch_size", "image_size")}
        return sizes | {"spatial_merge_size": config.get("spatial_merge_size")}

    @classmethod
    def _renamed(cls, settings: dict[str, Any]) -> dict[str, Any]:
        return _edges(settings, longest_edge="longest_edge")


class SmolVLM(Family, frozen=True, kw_only=True):
    """Scales a picture to a fixed length, and cuts it into squares. A last square shows all of it."""

    PLACEHOLDER = SLOT = WRITTEN = "<image>"
    MARKERS = (
        *("<fake_token_around_image>", "<global-img>"),
        *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
    )
    ADJUSTABLE = ("size", "do_image_splitting")

    resample: _Filter = _LANCZOS
    image_size: _Count = 512
    patch_size: _Count = 16
    scale_factor: _Count = 2
    longest_edge: Annotated[int, Meta(ge=1, le=4096)] = 2048
    do_image_splitting: bool = True

    def plan(self, width: int, height: int) -> Plan:
        side, fence = self.image_size, "<fake_token_around_image>"
        count = side // self.patch_size // self.scale_factor
        whole = Tile((side, side), count, count)
        text = f"{fence}<global-img>{self.PLACEHOLDER}{fence}"
        scaled = _with_longer_side(self.longest_edge, width, height, multiple=2, least=1)
        grid = _with_longer_side(math.ceil(max(scaled) / side) * side, *scaled, multiple=side, least=side)
        if not self.do_image_splitting or grid == whole.size:
            return Plan(text, (whole,), (scaled,))
        lines, tiles = [], []
        for row, top in enumerate(range(0, grid[1], side), 1):
            for column, left in enumerate(range(0, grid[0], side), 1):
                lines.append(f"{fence}<row_{row}_col_{column}>{self.PLACEHOLDER}")
                tiles.append(whole._replace(box=(left, top, left + side, top + side)))
            lines.append("\n")
        return Plan(f"{''.join(lines)}\n{text}", (*tiles, whole), (scaled, grid))

    def in_low_detail(self) -> Self:
        return replace(self, do_image_splitting=False)

    @classmethod
    def _of_the_tower(cls, config: dict[str, Any], tower: dict[str, Any]) -> dict[str, Any]:
        sizes = {name: tower.get(name) for name in ("patch_size", "image_size")}
        return sizes | {"scale_factor": config.get("scale_factor")}

    @classmethod
    def _renamed(cls, settings: dict[str, Any]) -> dict[str, Any]:
        return _edges(settings, longest_edge="longest_edge")


def _with_longer_side(length: int, width: int, height: int, *, multiple: int, least: int) -> Size:
    """The same shape, with its shorter side rounded up to a multiple."""
    shape = width / height
    shorter = int(length / shape if width >= height else length * shape)
    shorter = max(math.ceil(shorter / multiple) * multiple, least)
    return (length, shorter) if width >= height else (shorter, length)


FAMILIES: dict[str, type[Family]] = {
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), Qwen3),
    "qwen2_5_vl": Qwen25,
    "gemma3": Gemma3,
    **dict.fromkeys(("gemma4", "gemma4_unified"), Gemma4),
    "mistral3": Mistral3,
    **dict.fromkeys(("idefics3", "smolvlm"), SmolVLM),
}
"""By model_type."""


def saved_settings(files: ModelFiles) -> dict[str, Any]:
    """Those of the image processor, from wherever transformers has put them."""
    nested = files.read_json("processor_config.json").get("image_processor")
    return nested if isinstance(nested, dict) else files.read_json("preprocessor_config.json")
