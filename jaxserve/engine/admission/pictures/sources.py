"""Finds a picture's file in a part of a message, in any client's spelling. Nothing here uses the network."""

import binascii
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, unquote_to_bytes

from jaxserve.engine.admission.pictures.limits import MOST_FILE_BYTES, TOO_LARGE, PictureError
from jaxserve.errors import InvalidRequestError, brief
from jaxserve.text.content import PicturePart

_DETAILS = (None, "auto", "low", "high", "original")
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_NO_STORE = "this server stores no files. Send a URL, or the file itself in base64."


class Source(NamedTuple):
    value: Any
    """A URL. From Python, also a file's bytes or path, a Pillow image or an array."""
    is_low_detail: bool = False

    @property
    def remote_url(self) -> str | None:
        is_remote = isinstance(self.value, str) and self.value[:8].lower().startswith(("http://", "https://"))
        return self.value if is_remote else None


def given_pictures(data: Any) -> tuple[PicturePart, ...]:
    """Those of vLLM's multi_modal_data."""
    name = "multi_modal_data"
    if data is None:
        return ()
    if not isinstance(data, Mapping):
        raise InvalidRequestError(f"{name} must be like {{'image': [...]}}, and is a {type(data).__name__}.", name)
    listed = {kind: value if isinstance(value, list | tuple) else [value] for kind, value in data.items()}
    for kind in listed.keys() - {"image"}:
        if any(value is not None for value in listed[kind]):
            raise InvalidRequestError(f"{name} has {brief(kind)}, and only 'image' can be read.", name)
    images = () if data.get("image") is None else listed["image"]
    return tuple(
        PicturePart(kind="image", fields={"image": image}, param=name, index=index)
        for index, image in enumerate(images)
    )


def source_of(part: PicturePart) -> Source:
    fields = part.fields
    value = fields.get("image_url")
    if isinstance(value, Mapping):
        fields, value = value, value.get("url")
    for key in "image_pil", "image", "url":
        value = fields.get(key) if value is None else value
    match fields.get("source"):
        case {"type": "base64", "data": str(data)}:
            value = data if data.startswith("data:") else f"data:;base64,{data}"
        case {"type": "url", "url": url}:
            value = url
        case {"type": "file"}:
            raise PictureError(_NO_STORE)
    if value is None or isinstance(value, dict | list | int | float):
        raise PictureError(_NO_STORE if fields.get("file_id") else "it has neither a URL nor base64 data.")
    if (detail := fields.get("detail")) not in _DETAILS:
        raise PictureError(f"its detail must be one of {', '.join(filter(None, _DETAILS))}, and is {brief(detail)}.")
    return Source(value.strip() if isinstance(value, str) else value, detail == "low")


def file_of(source: Source, fetched: Mapping[str, bytes], allowed_folder: str | None) -> bytes | None:
    """None for a picture that is decoded already. No JSON can hold a path object, so those may name any file."""
    value = source.value
    if source.remote_url:
        data = fetched[value]
    elif isinstance(value, str):
        data = _at_local_url(value, allowed_folder)
    elif isinstance(value, os.PathLike):
        data = _read(Path(value))
    elif isinstance(value, bytes | bytearray | memoryview):
        data = bytes(value)
    else:
        return None
    if not 0 < len(data) <= MOST_FILE_BYTES:
        raise PictureError(TOO_LARGE if data else "its file is empty.")
    return data


def _at_local_url(url: str, allowed_folder: str | None) -> bytes:
    scheme = url[:5].lower()
    if scheme == "data:":
        about, _, data = url.partition(",")  # The media type is often wrong, and the file itself tells.
        raw = unquote_to_bytes(data.encode(errors="replace"))
        return _from_base64(raw) if "base64" in about.lower() else raw
    if scheme != "file:":
        raise PictureError("its URL must begin with https://, http://, file:// or data:image/png;base64, or the like.")
    if not allowed_folder:
        raise PictureError("a file:// URL needs the option --allowed-local-media-path.")
    name = unquote(re.sub("^//(localhost(?=/))?", "", url[5:]))
    try:
        path = Path(os.path.realpath(name))
    except ValueError:
        raise PictureError("its path has a character that no path can.") from None
    if not path.is_relative_to(allowed_folder):
        raise PictureError("its file is outside the folder of --allowed-local-media-path.")
    return _read(path)


def _from_base64(text: bytes) -> bytes:
    """In either alphabet, with or without line breaks and padding."""
    plain = text.translate(_URL_SAFE, delete=b" \t\r\n").rstrip(b"=")
    try:
        return binascii.a2b_base64(plain + b"=" * (-len(plain) % 4), strict_mode=True)
    except binascii.Error as error:
        raise PictureError(f"its data is not valid base64 ({error}).") from None


def _read(path: Path) -> bytes:
    try:
        if not path.is_file():  # Opening a pipe could wait for ever.
            raise PictureError("there is no such file.")
        with path.open("rb") as file:
            return file.read(MOST_FILE_BYTES + 1)
    except OSError as error:
        raise PictureError(f"its file cannot be read: {error.strerror}.") from None
