"""Pillow's part: from a file as people have it to upright red, green and blue pixels, resized as a plan says.

`measure_file` and `cut_file` run only in a process that can afford to die: a reader, or the worker that this module is.
"""

import contextlib
import io
import pickle
import resource
import signal
import socket
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import (
    ExifTags,
    GifImagePlugin,
    Image,
    JpegImagePlugin,
    PngImagePlugin,
    UnidentifiedImageError,
    WebPImagePlugin,
)

from jaxserve.engine.admission.pictures.families import Plan, Size
from jaxserve.engine.admission.pictures.limits import CPU_SECONDS, LONGEST_SIDE, MEMORY_BYTES, MOST_PIXELS, PictureError
from jaxserve.protocol.framing import frame, receive

_FORMATS = [
    JpegImagePlugin.JpegImageFile.format,
    PngImagePlugin.PngImageFile.format,
    WebPImagePlugin.WebPImageFile.format,
    GifImagePlugin.GifImageFile.format,
]
_OTHER_FILES = {
    b"ftyphei": "a HEIC file",
    b"ftypavif": "an AVIF file",
    b"%pdf": "a PDF",
    b"<svg": "an SVG drawing",
    b"<html": "a web page",
    b"<!doctype html": "a web page",
}
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""By EXIF's orientation. From 5 on, the sides change places."""


def measure_file(data: bytes) -> Size:
    """Upright. This reads the header, and no pixel."""
    with _opened(data) as (image, orientation):
        return _upright_size(image, orientation)


def cut_file(data: bytes, plan: Plan, resample: int) -> list[np.ndarray]:
    """Each tile's pixels, as [height, width, 3]. Of an animation, those of its first frame."""
    with _opened(data) as (image, orientation):
        return _cut(image, orientation, plan, resample)


def as_image(given: Any) -> Image.Image:
    """For a picture that a Python caller holds: Pillow's, or an array of bytes."""
    with _explained():
        image = given if isinstance(given, Image.Image) else _from_array(np.asarray(given))
        _check_size(image)
        image.load()
        return image


def measure_image(image: Image.Image) -> Size:
    return _upright_size(image, _orientation(image.getexif))


def cut_image(image: Image.Image, plan: Plan, resample: int) -> list[np.ndarray]:
    with _explained():
        return _cut(image, _orientation(image.getexif), plan, resample)


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator[tuple[Image.Image, int]]:
    Image.MAX_IMAGE_PIXELS = None  # Ours is checked below, and its error says more.
    with _explained(), warnings.catch_warnings(action="ignore"):
        try:
            image = Image.open(io.BytesIO(data), formats=_FORMATS)
        except UnidentifiedImageError:
            start = bytes(data[:512]).lower()
            known = next((f"{name}, and " for sign, name in _OTHER_FILES.items() if sign in start), "")
            raise PictureError(f"it is {known}not a JPEG, PNG, WebP or GIF file that can be opened.") from None
        if isinstance(image, JpegImagePlugin.JpegImageFile) and MOST_PIXELS < _area(image) <= 4 * MOST_PIXELS:
            image.draft(None, (image.width // 2, image.height // 2))  # JPEG can be decoded straight to half its size.
        _check_size(image)
        lacks_exif = image.format == "PNG" and b"eXIf" not in data  # Pillow would decode all of a PNG to find that out.
        yield image, 1 if lacks_exif else _orientation(image.getexif)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    """Pillow's decoders raise errors of many kinds."""
    try:
        yield
    except PictureError:
        raise
    except MemoryError:
        raise PictureError("decoding it takes more memory than is allowed. Send it smaller.") from None
    except Exception as error:
        raise PictureError(f"it is damaged or incomplete ({str(error)[:100]}).") from None


def _from_array(array: np.ndarray) -> Image.Image:
    channels = 1, 3, 4
    if array.ndim == 3 and array.shape[0] in channels and array.shape[2] not in channels:
        array = array.transpose(1, 2, 0)
    if array.dtype != np.uint8 or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in channels)):
        given = f"{array.dtype} of shape {array.shape}"
        raise PictureError(
            f"it must be a Pillow image, a file's bytes or path, a URL or a uint8 array, and is {given}."
        )
    return Image.fromarray(array[:, :, 0] if array.shape[2:] == (1,) else array)


def _area(image: Image.Image) -> int:
    return image.width * image.height


def _check_size(image: Image.Image) -> None:
    if not 0 < _area(image) <= MOST_PIXELS or max(image.size) > LONGEST_SIDE:
        raise PictureError(
            f"it is {image.width:,} by {image.height:,} pixels, and the limits are {LONGEST_SIDE:,} a side and from 1 "
            f"to {MOST_PIXELS:,} in all, or four times that in a JPEG."
        )


def _orientation(read_exif: Any) -> int:
    """As in a viewer, a damaged tag means none."""
    with contextlib.suppress(Exception):
        orientation = read_exif().get(ExifTags.Base.Orientation)
        return orientation if orientation in _TO_UPRIGHT else 1
    return 1


def _upright_size(image: Image.Image, orientation: int) -> Size:
    return (image.height, image.width) if orientation >= 5 else image.size


def _cut(image: Image.Image, orientation: int, plan: Plan, resample: int) -> list[np.ndarray]:
    image = _in_colour(image)
    if orientation in _TO_UPRIGHT:
        image = image.transpose(_TO_UPRIGHT[orientation])
    for size in plan.resizes:
        image = image.resize(size, resample)
    pieces = (image.crop(tile.box) if tile.box else image for tile in plan.tiles)
    return [np.asarray(piece.resize(tile.size, resample)) for piece, tile in zip(pieces, plan.tiles, strict=True)]


def _in_colour(image: Image.Image) -> Image.Image:
    """On white, wherever it is transparent."""
    if image.mode.startswith("I;16"):  # Pillow would clip these, and turn nearly every pixel white.
        deep = np.asarray(image)
        grey = (deep >> 8).astype(np.uint8)
        grey[deep == image.info.get("transparency", -1)] = 255
        image = Image.fromarray(grey)
    if image.has_transparency_data:
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _serve(channel: socket.socket) -> None:
    """Each request is the name of a function and its arguments. Each answer is its result, or a PictureError."""
    functions: dict[str, Any] = {"measure_file": measure_file, "cut_file": cut_file}
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            name, arguments = pickle.loads(receive(channel))
            signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # Nothing handles its signal, so that ends the process.
            try:
                answer = functions[name](*arguments)
            except PictureError as error:
                answer = error
            signal.setitimer(signal.ITIMER_PROF, 0)
            channel.sendall(frame(pickle.dumps(answer)))


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError, OSError):  # The limit is lower already, or this system has none.
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    _serve(socket.socket(fileno=0))
