"""Reads a file in OpenAI's batch format, a line at a time, as often as asked."""

import hashlib
import io
import json
import logging
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

from jaxserve.api.errors import ApiError
from jaxserve.api.intake.body import MAX_BODY_BYTES, parse_object
from jaxserve.errors import StartupError, brief

logger = logging.getLogger(__name__)

ID_PREFIX = "batch_req_v1_"
_FIELDS = {"custom_id", "method", "url", "body"}


@dataclass(frozen=True, kw_only=True)
class Line:
    number: int
    id: str
    """A digest of the model and the request, by which a later run knows that a result answers this line."""
    digest: str = ""
    """Of the request alone, for a run that names the model differently."""
    custom_id: str | None = None
    url: str = ""
    model: str = ""
    """As its body names it."""
    body: bytes = b""
    problem: ApiError | None = None
    """Why it cannot be sent."""


class InputFile:
    def __init__(self, path: str, model: str) -> None:
        self.path, self._model, self._has_warned = path, model, False
        try:
            file: IO[bytes] = open(path, "rb")  # noqa: SIM115
            if not file.seekable():  # A pipe can be read only once.
                with file as pipe:
                    shutil.copyfileobj(pipe, file := tempfile.TemporaryFile())  # noqa: SIM115
                file.seek(0)
            self._text = io.TextIOWrapper(file, json.detect_encoding(file.read(4)), errors="surrogateescape")
        except OSError as error:
            raise StartupError(f"Cannot read {path}: {error.strerror}.") from error

    def __iter__(self) -> Iterator[Line]:
        number = 0
        try:
            self._text.seek(0)
            while text := self._text.readline(MAX_BODY_BYTES + 1):
                number, rest = number + 1, text
                while rest and not rest.endswith("\n"):
                    rest = self._text.readline(1 << 20)
                if len(text) > MAX_BODY_BYTES:
                    yield self._bad(number, f"The line is over the limit of {MAX_BODY_BYTES >> 20} MiB.")
                elif text := text.strip("\ufeff \t\n"):  # Files that were joined have a byte-order mark each.
                    yield self._read(number, text)
        except (OSError, UnicodeError) as error:
            raise StartupError(f"Cannot read {self.path} beyond line {number:,}: {error}.") from error

    def close(self) -> None:
        self._text.close()

    def _read(self, number: int, text: str) -> Line:
        data = text.encode(errors="replace")
        try:
            fields = parse_object(data)
        except ApiError as error:
            return self._bad(number, str(error).replace("The body", "The line", 1), code="invalid_json_line")
        custom_id = fields.get("custom_id")
        if not isinstance(custom_id, str):
            return self._bad(number, _expected("custom_id", "a string", fields))
        if (
            problem := _problem_of(fields)
            if data.decode() == text
            else "The line is not UTF-8. Save the file as UTF-8."
        ):
            return self._bad(number, problem, custom_id)
        if (unknown := fields.keys() - _FIELDS) and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Line %d has %s outside its body, where it has no effect. This is said once.",
                number,
                brief(min(unknown)),
            )
        url, body = fields["url"], json.dumps(fields["body"], ensure_ascii=False, separators=(",", ":")).encode()
        digest = hashlib.sha256(json.dumps(url).encode() + body).hexdigest()[:16]
        model = str(fields["body"].get("model") or "")
        line_id = self._id([custom_id, url], body)
        return Line(number=number, id=line_id, digest=digest, custom_id=custom_id, url=url, model=model, body=body)

    def _bad(self, number: int, problem: str, custom_id: str | None = None, code: str = "invalid_line") -> Line:
        return Line(number=number, id=self._id(number), custom_id=custom_id, problem=ApiError(400, problem, code=code))

    def _id(self, name: Any, body: bytes = b"") -> str:
        return ID_PREFIX + hashlib.sha256(json.dumps([self._model, name]).encode() + body).hexdigest()[:32]


def _problem_of(fields: dict[str, Any]) -> str | None:
    if fields.get("method") not in ("POST", "post", None):
        return _expected("method", "POST", fields)
    if not (isinstance(url := fields.get("url"), str) and url.startswith("/")):
        return _expected("url", "a route, such as /v1/chat/completions", fields)
    if not isinstance(body := fields.get("body"), dict):
        return _expected("body", "a JSON object", fields)
    if body.get("stream"):
        return "A batch cannot stream. Leave stream out."
    return None


def _expected(name: str, what: str, fields: dict[str, Any]) -> str:
    return f"{name} must be {what}, and is {brief(fields[name]) if name in fields else 'missing'}."
