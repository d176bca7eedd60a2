"""Talk to a running server in the terminal."""

import argparse
import base64
import contextlib
import json
import mimetypes
import os
import re
import shlex
import sys
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import IO, Any, TextIO
from urllib.parse import urlsplit

from jaxserve.errors import StartupError, brief

USAGE = "jaxserve chat [options]"

_KEY_VARIABLES = ("JAXSERVE_API_KEY", "VLLM_API_KEY", "OPENAI_API_KEY")
_SILENCE_SECONDS = 600
_MOST_PICTURE_BYTES = 23 << 20
"""In base64, more would pass the server's limit on a body."""
# All that a terminal would obey, but for tab and newline; what reorders a line; and halves of a character.
_NOT_TEXT = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1", help="The server. Default: %(default)s.")
    parser.add_argument("--model-name", metavar="NAME", help="Default: the first that the server lists.")
    parser.add_argument("--api-key", metavar="KEY", help=f"Default: ${', then $'.join(_KEY_VARIABLES)}.")
    parser.add_argument("--system-prompt", metavar="TEXT", help="A system message to open the conversation.")
    parser.add_argument("-q", "--quick", metavar="MESSAGE", help="Send this one message, print the reply and exit.")
    meaning = "A picture to go with the first message. Repeat it for several. In a conversation, type /image and one."
    parser.add_argument("--image", metavar="FILE_OR_URL", action="append", default=[], help=meaning)


def run(parsed: argparse.Namespace) -> int:
    server = _Server(parsed.url, parsed.api_key or next(filter(None, map(os.environ.get, _KEY_VARIABLES)), None))
    opening = [] if parsed.system_prompt is None else [{"role": "system", "content": parsed.system_prompt}]
    try:
        model = server.choose_model(parsed.model_name)
        pictures = list(map(_picture, parsed.image))
        if parsed.quick is None:
            return _converse(server, model, opening, pictures)
        _show_reply(server.stream(model, [*opening, _question(parsed.quick, pictures)]), [])
    except _ChatError as error:
        raise StartupError(_as_text(str(error))) from error
    except BrokenPipeError:  # Whoever read the reply has had enough, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _converse(server: "_Server", model: str, opening: list[dict[str, Any]], pictures: list[dict[str, Any]]) -> int:
    """At a terminal, an error costs one message. Piped lines are a message each, and an error ends them."""
    if is_typed := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline

            if "libedit" not in (readline.__doc__ or ""):  # Pasted lines then make one message.
                readline.parse_and_bind("set enable-bracketed-paste on")
        _say(f"Talking to {model}. Ctrl-C stops a reply, /clear starts afresh, and Ctrl-D leaves.\n", sys.stderr)
    messages = list(opening)
    for text in _messages(is_typed):
        if text.strip() == "/clear":
            messages, pictures = list(opening), []
            continue
        asked, reply = _question(text, pictures), list[str]()
        try:
            if command := re.fullmatch(r"\s*/image\s+(.+?)\s*", text):
                pictures = [*pictures, _picture(command[1])]
                _say("[It will go with your next message.]\n" * is_typed, sys.stderr)
                continue
            pictures = []
            _show_reply(server.stream(model, [*messages, asked]), reply)
        except (KeyboardInterrupt, _ChatError) as error:
            if not is_typed:
                raise
            _say(f"[{str(error) or 'Stopped.'}]\n", sys.stderr)
        if reply:  # The model is reminded of as much as was shown.
            messages += [asked, {"role": "assistant", "content": "".join(reply)}]
    return 0


def _question(text: str, pictures: list[dict[str, Any]]) -> dict[str, Any]:
    return {"role": "user", "content": [*pictures, {"type": "text", "text": text}] if pictures else text}


def _picture(name: str) -> dict[str, Any]:
    """A file is sent whole, and a URL is left for the server to fetch."""
    if name.lower().startswith(("http://", "https://")):
        return {"type": "image_url", "image_url": {"url": name}}
    try:
        if not os.path.exists(name):  # A terminal quotes the path of a file that is dropped on it.
            with contextlib.suppress(ValueError):
                [name] = shlex.split(name)
        with Path(os.path.expanduser(name)).open("rb") as file:
            data = file.read(_MOST_PICTURE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise _ChatError(f"{brief(name)} cannot be read: {getattr(error, 'strerror', error)}.") from error
    if len(data) > _MOST_PICTURE_BYTES:
        raise _ChatError(f"{brief(name)} is over the limit of {_MOST_PICTURE_BYTES >> 20} MiB.")
    url = f"data:{mimetypes.guess_type(name)[0] or 'image/png'};base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def _messages(is_typed: bool) -> Iterator[str]:
    try:
        while True:
            if (text := input("> " if is_typed else "")).strip():
                yield text
    except EOFError:
        pass
    finally:
        _say("\n" * is_typed, sys.stderr)


def _show_reply(choices: Generator[dict[str, Any]], reply: list[str]) -> None:
    """Reasoning goes to standard error, so that a pipe gets the answer alone."""
    last: TextIO | None = None
    finish_reason = None
    try:
        for choice in choices:
            delta, finish_reason = choice.get("delta") or {}, choice.get("finish_reason") or finish_reason
            thought = delta.get("reasoning") or delta.get("reasoning_content")
            for text, stream in ((thought, sys.stderr), (delta.get("content"), sys.stdout)):
                if text:
                    if last and last is not stream:
                        _say("\n", last)
                    reply += [text] if stream is sys.stdout else []
                    _say(text, last := stream)
    finally:
        choices.close()  # Hanging up is what stops the server.
        if last:
            _say("\n", last)
    if finish_reason == "length":
        _say("[The reply reached its limit of tokens.]\n", sys.stderr)


def _as_text(text: str) -> str:
    return _NOT_TEXT.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r", ""))


def _say(text: str, stream: TextIO) -> None:
    text = _as_text(text).encode(stream.encoding, "backslashreplace").decode(stream.encoding)
    is_dim = stream is sys.stderr and stream.isatty() and not os.environ.get("NO_COLOR")
    print(f"\x1b[2m{text}\x1b[0m" if is_dim else text, end="", file=stream, flush=True)


class _ChatError(Exception):
    pass


class _Server:
    def __init__(self, url: str, api_key: str | None) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            is_url = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_url = False
        if not is_url:
            raise StartupError(f"--url must be like http://127.0.0.1:8000/v1, and is {brief(url)}.")
        if api_key and not api_key.strip().isprintable():
            raise StartupError("The API key holds a control character. Copy it again.")
        self._url = f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/') or '/v1'}"
        self._is_local = parts.hostname in ("localhost", "127.0.0.1", "0.0.0.0", "::1")
        self._api_key = api_key and api_key.strip()

    def choose_model(self, name: str | None) -> str:
        """Asks even when there is a name, so that a wrong address or key is found out before anything is typed."""
        with self._open("/models") as response:
            listed = json.load(response)["data"]
            routes = listed[0].get("routes") if listed else None
            if routes and "/v1/chat/completions" not in routes:
                raise _ChatError(f"{listed[0]['id']} cannot chat. It serves {', '.join(routes)}.")
            return name or listed[0]["id"]

    def stream(self, model: str, messages: list[dict[str, Any]]) -> Generator[dict[str, Any]]:
        with self._open("/chat/completions", {"model": model, "messages": messages, "stream": True}) as response:
            for data in (line[5:].strip() for line in response if line.startswith(b"data:")):
                if data == b"[DONE]":
                    return
                if "error" in (event := json.loads(data)):
                    raise _ChatError(_message_of(data))
                yield from event["choices"]
        raise _ChatError("The server hung up before the reply's end.")

    @contextlib.contextmanager
    def _open(self, path: str, body: dict[str, Any] | None = None) -> Iterator[IO[bytes]]:
        from http.client import HTTPException
        from urllib.error import HTTPError, URLError
        from urllib.request import ProxyHandler, Request, build_opener

        url = self._url + path
        request = Request(url, json.dumps(body).encode() if body else None, {"Content-Type": "application/json"})
        if self._api_key:
            request.add_unredirected_header("Authorization", f"Bearer {self._api_key}".encode().decode("latin-1"))
        opener = build_opener(ProxyHandler({} if self._is_local else None))
        try:
            with opener.open(request, timeout=_SILENCE_SECONDS) as response:
                yield response
        except HTTPError as error:
            with error:
                if error.code == 401:
                    raise _ChatError("The API key is missing or wrong. Pass --api-key.") from error
                message = _message_of(error.read(1 << 16))
            raise _ChatError(f"{url} answered {error.code}: {message}") from error
        except URLError as error:
            problem = f"Cannot reach {self._url}: {error.reason}. Start a server with `jaxserve serve`, or pass --url."
            raise _ChatError(problem) from error
        except (OSError, HTTPException) as error:
            raise _ChatError(f"The connection to {self._url} failed: {error}") from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise _ChatError(f"{url} does not answer as OpenAI's API does. Check --url.") from error


def _message_of(data: bytes) -> str:
    try:
        return str(json.loads(data)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return brief(data.decode(errors="replace"))
