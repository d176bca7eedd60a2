"""Files as people have them, and bad ones."""

import base64
import io
import os
import resource
import signal
import struct
import zlib
from urllib.parse import quote_from_bytes

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from jaxserve import InvalidRequestError, StartupError
from jaxserve.engine.admission.pictures import decoding, limits
from jaxserve.engine.admission.pictures.families import Qwen3
from tests.pictures import Front, blank_png, data_url, noise, part, pixels_of, png_chunk, saved, tiles_of, user

PICTURE = noise(16, 24)
PIXELS = np.asarray(PICTURE)
PNG = saved(PICTURE)
GREY = np.asarray(PICTURE.convert("L"))
HOLES = np.indices((24, 16)).sum(0) % 2 == 0


def seen(front, given):
    [tile] = tiles_of(front.chat(user(given if isinstance(given, dict) else part(given))))
    return pixels_of(tile)


def in_colour(grey):
    return np.stack([grey] * 3, -1)


def with_alpha(pixels):
    return Image.fromarray(np.dstack([pixels, np.where(HOLES, 0, 255).astype(np.uint8)]))


def exif_of(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def palette_with_holes():
    image = Image.fromarray(HOLES.astype(np.uint8)).convert("P")
    image.putpalette([200, 10, 10, 0, 0, 0])
    return image


def deep_colour_png():
    rows = b"".join(b"\0" + (row.astype(">u2") * 257).astype(">u2").tobytes() for row in PIXELS)
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", 16, 24, 16, 2, 0, 0, 0))
    return PNG[:8] + header + png_chunk(b"IDAT", zlib.compress(rows)) + png_chunk(b"IEND", b"")


ON_WHITE = np.where(HOLES[..., None], 255, PIXELS)
RED_ON_WHITE = np.where(HOLES[..., None], 255, np.array([200, 10, 10]))
FRAMES = {"save_all": True, "append_images": [noise(16, 24, 1)]}
FILES = {
    "png": (PNG, PIXELS),
    "webp": (saved(PICTURE, "WEBP", lossless=True), PIXELS),
    "jpeg": (saved(PICTURE.convert("L"), "JPEG", quality=100), in_colour(GREY)),
    "progressive": (saved(PICTURE.convert("L"), "JPEG", quality=100, progressive=True), in_colour(GREY)),
    "a phone's jpeg with a depth map": (saved(PICTURE.convert("L"), "MPO", quality=100, **FRAMES), in_colour(GREY)),
    "cmyk": (saved(PICTURE.convert("CMYK"), "JPEG", quality=100), PIXELS),
    "alpha": (saved(with_alpha(PIXELS)), ON_WHITE),
    "webp alpha": (saved(with_alpha(PIXELS), "WEBP", lossless=True), ON_WHITE),
    "grey alpha": (saved(with_alpha(GREY)), in_colour(np.where(HOLES, 255, GREY))),
    "palette": (saved(palette_with_holes(), transparency=1), RED_ON_WHITE),
    "gif": (saved(palette_with_holes(), "GIF", transparency=1), RED_ON_WHITE),
    "animated gif": (saved(PICTURE.convert("L"), "GIF", **FRAMES), in_colour(GREY)),
    "animated webp": (saved(PICTURE, "WEBP", lossless=True, **FRAMES), PIXELS),
    "one bit": (saved(Image.fromarray(HOLES)), in_colour(HOLES * 255)),
    "16 bits of grey": (saved(Image.fromarray(GREY.astype(np.uint16) * 257)), in_colour(GREY)),
    "16 bits of colour": (deep_colour_png(), PIXELS),
    "bytes after the end": (PNG + b"\r\n\r\n", PIXELS),
    "damaged exif": (saved(PICTURE, exif=b"Exif\0\0nonsense"), PIXELS),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_seen_as_a_viewer_shows_it(name, qwen):
    data, expected = FILES[name]
    for picture in data, {"image_pil": Image.open(io.BytesIO(data))}:
        assert np.abs(seen(qwen, picture) - expected.astype(int)).max() <= (2 if data[:2] == b"\xff\xd8" else 0)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_a_photograph_is_turned_upright(format, qwen):
    for orientation in range(10):
        data = saved(PICTURE, format, exif=exif_of(orientation))
        upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
        assert upright.shape[0] == (16 if 5 <= orientation <= 8 else 24)
        np.testing.assert_array_equal(seen(qwen, data), upright)
        np.testing.assert_array_equal(seen(qwen, {"image_pil": Image.open(io.BytesIO(data))}), upright)


def test_every_spelling_of_a_picture_gives_the_same_pixels(qwen, tmp_path):
    text = base64.b64encode(PNG).decode()
    (path := tmp_path / "a.png").write_bytes(PNG)
    urls = [
        f"data:image/jpeg;base64,{text}",
        f" DATA:application/octet-stream;charset=utf-8;BASE64,{text}\n",
        "data:image/png;base64," + base64.encodebytes(PNG).decode().replace("\n", "\r\n"),
        "data:;base64," + base64.urlsafe_b64encode(PNG + b"a").decode().rstrip("="),
        "data:image/png;base64," + quote_from_bytes(text.encode(), safe=""),
        "data:image/png," + quote_from_bytes(PNG),
    ]
    parts = [
        *map(part, urls),
        {"image_url": data_url(PNG)},
        {"type": "input_image", "image_url": data_url(PNG), "detail": "high"},
        {"type": "image", "source": {"type": "base64", "media_type": "image/gif", "data": text}},
        {"type": "image", "url": data_url(PNG)},
        {"type": "image_pil", "image_pil": PICTURE},
        *({"type": "image", "image": each} for each in (PNG, path, PIXELS, PIXELS.transpose(2, 0, 1))),
    ]
    for each in parts:
        np.testing.assert_array_equal(seen(qwen, each), PIXELS)


@pytest.mark.parametrize(
    ("picture", "cause"),
    [
        (b"", "is empty"),
        (b"hello", "not a JPEG, PNG, WebP or GIF"),
        (saved(PICTURE, "TIFF"), "not a JPEG"),
        (b"\0\0\0\x18ftypheic" + bytes(40), "a HEIC file"),
        (b"<!DOCTYPE html>", "a web page"),
        (PNG[:600], "damaged or incomplete"),
        (saved(PICTURE, "JPEG")[:-150], "damaged or incomplete"),
        (blank_png(9000, 9000), "9,000 by 9,000 pixels"),
        (blank_png(60_000, 60_000, rows=1), "60,000 by 60,000 pixels"),
        (blank_png(70_000, 1), "65,535 a side"),
        ("data:image/png;base64,a!b?", "not valid base64"),
        ("data:image/png;base64,\ud800é", "not valid base64"),
        (base64.b64encode(PNG).decode(), "must begin with"),
        ("a.png", "must begin with"),
        ("file:///a.png", "--allowed-local-media-path"),
        ({"type": "image_url"}, "neither a URL nor"),
        ({"type": "image_url", "image_url": {"url": [1]}}, "neither a URL nor"),
        ({"type": "input_image", "file_id": "file-1"}, "stores no files"),
        (part(PNG, detail="sharp"), "detail must be one of"),
        ({"image_pil": PIXELS / 255}, "float64"),
        ({"image_pil": Image.new("RGB", (0, 0))}, "0 by 0"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) and value.isascii() else "",
)
def test_a_bad_picture_is_refused_with_its_place_and_its_cause(picture, cause, qwen):
    with pytest.raises(InvalidRequestError, match=r"^The picture at messages\[0\].content\[2\] cannot") as refusal:
        qwen.chat(user(part(PNG), "and", picture if isinstance(picture, dict) else part(picture)))
    assert cause in str(refusal.value) and len(str(refusal.value)) < 260


@settings(max_examples=150)
@given(st.sampled_from(list(FILES)), st.lists(st.tuples(st.integers(0, 400), st.binary(max_size=3)), max_size=3))
def test_a_damaged_file_gives_pixels_or_a_refusal(qwen, name, damage):
    data = bytearray(FILES[name][0])
    for place, others in damage:
        data[place : place + 2] = others
    try:
        assert seen(qwen, bytes(data)).shape[2] == 3
    except InvalidRequestError as error:
        assert error.code == "invalid_image"


def test_a_jpeg_beyond_the_limit_is_decoded_at_half_its_size(monkeypatch):
    monkeypatch.setattr(decoding, "MOST_PIXELS", 1000)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    data = saved(Image.new("RGB", (80, 48), "teal"), "JPEG", exif=exif_of(6))
    assert decoding.measure_file(data) == (24, 40)
    [pixels] = decoding.cut_file(data, Qwen3(patch_size=4, min_pixels=1).plan(24, 40), 3)
    assert pixels.shape == (40, 24, 3) and np.abs(pixels - np.array([0, 128, 128])).max() <= 4


class Crashes:
    def __reduce__(self):
        return signal.raise_signal, (signal.SIGSEGV,)


def test_bombs_and_deaths_cost_the_decoding_process_and_their_own_request_alone(folder_of):
    with Front(folder_of("qwen3-vl")) as front:
        before = set(psutil.Process().children())
        seen(front, PNG)
        [worker] = set(psutil.Process().children()) - before
        assert worker.rlimit(resource.RLIMIT_DATA)[0] == limits.MEMORY_BYTES
        worker.rlimit(resource.RLIMIT_DATA, (worker.memory_info().data + (32 << 20),) * 2)
        with pytest.raises(InvalidRequestError, match="20,000 by 20,000"):
            seen(front, blank_png(20_000, 20_000))
        with pytest.raises(InvalidRequestError, match="more memory than is allowed"):
            seen(front, blank_png(8000, 8000))
        with pytest.raises(limits.PictureError, match="crashed the decoder"):
            front.admission.pictures._in_a_worker(decoding.measure_file, Crashes())
        np.testing.assert_array_equal(seen(front, PNG), PIXELS)
    assert set(psutil.Process().children()) <= before


def test_local_files_are_read_from_the_allowed_folder_alone(folder_of, tmp_path):
    (allowed := tmp_path / "pictures").mkdir()
    (tmp_path / "pictures-too").mkdir()
    for path in allowed / "a b.png", tmp_path / "pictures-too/secret.png":
        path.write_bytes(PNG)
    (allowed / "link.png").symlink_to(path)
    os.mkfifo(allowed / "pipe")
    with Front(folder_of("qwen3-vl"), allowed_local_media_path=allowed) as front:
        for url in (allowed / "a b.png").as_uri(), f"file://localhost{allowed}/a b.png":
            np.testing.assert_array_equal(seen(front, url), PIXELS)
        for name in "link.png", "../pictures-too/secret.png", "%2e%2e/pictures-too/secret.png", "../missing.png":
            with pytest.raises(InvalidRequestError, match="outside the folder"):
                seen(front, f"file://{allowed}/{name}")
        for name, cause in ("pipe", "no such file"), ("missing.png", "no such file"), ("a%00", "no path can"):
            with pytest.raises(InvalidRequestError, match=cause):
                seen(front, f"file://{allowed}/{name}")
    with pytest.raises(StartupError, match="must be a folder"):
        Front(folder_of("qwen3-vl"), allowed_local_media_path=tmp_path / "missing")
