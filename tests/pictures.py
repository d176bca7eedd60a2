"""Pictures for tests, the front of a model that sees without its core, and a web server on loopback."""

import base64
import io
import json
import socket
import struct
import threading
import zlib
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
from msgspec import structs
from PIL import Image

from jaxserve import EngineArgs
from jaxserve.engine.admission.admission import Admission
from jaxserve.engine.admission.pictures import fetching
from jaxserve.files.model_files import ModelFiles
from jaxserve.protocol.prompt_parts import Picture
from jaxserve.text.dialect import Dialect
from jaxserve.text.tokenizer import Tokenizer
from tests.engines import greedy
from tests.imagined_cores import imagined_info
from tests.tiny_vision import TOWERS, VOCAB_SIZE, _tokenizer


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def part(picture, **fields):
    """Of a URL, a file's bytes or a Pillow image."""
    picture = saved(picture) if isinstance(picture, Image.Image) else picture
    url = picture if isinstance(picture, str) else data_url(picture)
    return {"type": "image_url", "image_url": {"url": url, **fields}}


def user(*parts):
    return {"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def blank_png(width, height, *, rows=None):
    """One bit a pixel, so a few kilobytes hold a huge picture. With fewer `rows`, it breaks off."""
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0))
    pixels = zlib.compress(bytes((1 + (width + 7) // 8) * (height if rows is None else rows)), 1)
    return b"\x89PNG\r\n\x1a\n" + header + png_chunk(b"IDAT", pixels if rows is None else pixels[:-6])


def save_without_weights(family, folder):
    make_config, files = TOWERS[family]
    make_config().save_pretrained(folder)
    _tokenizer(files["tokens"], files["mark"]).save_pretrained(folder)
    Path(folder, "preprocessor_config.json").write_text(json.dumps(files["preprocessor"]))
    return str(folder)


class Front:
    """What `LLM` does with a prompt, up to the request that it would submit."""

    _tokenizers = {}  # noqa: RUF012

    def __init__(self, folder, *, template=None, context=2048, most_tokens=1024, **options):
        files = ModelFiles.find(folder)
        self.tokenizer = self._tokenizers[folder] = self._tokenizers.get(folder) or Tokenizer(files)
        sizes = {"vocab_size": VOCAB_SIZE, "max_model_len": context, "max_picture_tokens": most_tokens}
        self.info = structs.replace(imagined_info(), **sizes)
        self.admission = Admission(EngineArgs(folder, **options), files, self.info, self.tokenizer, [])
        self.dialect = Dialect.of(self.tokenizer, template, pictures=self.admission.picture_tokens)

    def generate(self, prompt, **params):
        return self.admission.admit(prompt, greedy(**params), "0")

    def chat(self, *messages, settings=None, **params):
        prompt = self.dialect.render(messages, {})
        return self.generate({"prompt": prompt, "mm_processor_kwargs": settings}, **params)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.admission.pictures:
            self.admission.pictures.close()


def tiles_of(request):
    return [each for each in request.parts if isinstance(each, Picture)]


def pixels_of(tile):
    return np.frombuffer(tile.pixels, np.uint8).reshape(tile.height, tile.width, 3)


class _Site(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.visits.append((self.server.server_address[0], self.path))
        route, _, rest = self.path[1:].partition("/")
        with suppress(ConnectionError):
            if route == "to":
                self.answer(302, Location=rest or "/to/")
            elif route == "declares":
                self.answer(200, **{"Content-Length": rest})
                self.wfile.write(b"a few bytes")
            elif route == "endless":
                self.answer(200)
                while True:
                    self.wfile.write(bytes(1 << 16))
            elif route == "stalls":
                self.answer(200)
                self.server.is_stalling.set()
                self.rfile.read()
                self.server.was_left.set()
            else:
                self.answer(200 if route in self.server.files else 404)
                self.wfile.write(self.server.files.get(route, b""))

    def answer(self, status, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def web(monkeypatch, files):
    """One site at two loopback addresses, of which the first passes for public. Nothing else can be connected to."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Site) as public:
        port = public.server_port
        with ThreadingHTTPServer(("127.0.0.2", port), _Site) as private:
            names = {"public.test": ["127.0.0.1"], "other.test": ["127.0.0.1"], "private.test": ["127.0.0.2"]}
            names["both.test"] = ["127.0.0.2", "127.0.0.1"]
            shared = {"files": files, "visits": [], "names": names}
            shared |= {"is_stalling": threading.Event(), "was_left": threading.Event()}
            connect = socket.socket.connect

            def resolve(host, port, *_, **__):
                if host not in names:
                    raise socket.gaierror(socket.EAI_NONAME, "no such name")
                found = names[host]() if callable(names[host]) else names[host]
                return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (address, port)) for address in found]

            def connect_to_the_site_alone(self, address):
                assert address in (public.server_address, private.server_address), address
                return connect(self, address)

            monkeypatch.setattr(socket, "getaddrinfo", resolve)
            monkeypatch.setattr(socket.socket, "connect", connect_to_the_site_alone)
            monkeypatch.setattr(fetching, "is_public", lambda address: address == "127.0.0.1")
            for server in public, private:
                vars(server).update(shared)
                threading.Thread(target=server.serve_forever, args=[0.01]).start()
            try:
                yield public
            finally:
                public.shutdown()
                private.shutdown()
