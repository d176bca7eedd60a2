"""The real hub client, against a hub on loopback that answers as the real one does."""

import errno
import hashlib
import json
import os
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, file_download

from jaxserve import StartupError
from jaxserve.model_files import ModelFiles

COMMIT = "a" * 40
FILES = {"config.json": b"{}", "model.safetensors": bytes(200_000)}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        name = path.rpartition("/")[2]
        if "/busy" in path or "/barred" in path:
            self.answer(503 if "/busy" in path else 403)
        elif not ("/owner/model/" in f"{path}/" or "/owner/gated/" in f"{path}/"):
            self.answer(401, code="RepoNotFound")
        elif "/revision/nowhere" in path:
            self.answer(404, code="RevisionNotFound")
        elif "/tree/" in path:
            listed = [{"type": "file", "path": name, "size": len(data), "oid": name} for name, data in FILES.items()]
            self.answer(200, json.dumps(listed).encode())
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in FILES]
            self.answer(200, json.dumps({"id": "owner/model", "sha": COMMIT, "siblings": siblings}).encode())
        elif "/gated/" in path:
            self.answer(403 if self.headers["Authorization"] else 401, code="GatedRepo")
        elif name in FILES:
            self.answer(200, FILES[name])
        else:
            self.answer(404, code="EntryNotFound")

    do_HEAD = do_GET

    def answer(self, status, body=b"", code=""):
        self.send_response(status)
        headers = {"X-Error-Code": code, "X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest()}
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


def point_at(port, monkeypatch):
    monkeypatch.setattr(constants, "ENDPOINT", url := f"http://127.0.0.1:{port}")
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    for name in "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        point_at(server.server_port, monkeypatch)
        yield
        server.shutdown()


def problem(name, filename="model.safetensors", **options):
    with pytest.raises(StartupError) as raised:
        ModelFiles.find(name, **options).fetch(filename)
    assert "\n" not in str(raised.value)
    return str(raised.value)


def test_a_gated_model_says_where_to_accept_its_terms_and_whether_a_token_is_missing(monkeypatch):
    assert f"Accept its terms at {constants.ENDPOINT}/owner/gated, then set HF_TOKEN" in problem("owner/gated")
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    assert "your token has no access" in problem("owner/gated")


def test_a_misspelt_model_is_compared_with_those_already_downloaded():
    assert "nor a model on the hub. Check the spelling." in problem("owner/modle")
    assert ModelFiles.find("owner/model").fetch("model.safetensors").read_bytes() == FILES["model.safetensors"]
    assert "Did you mean owner/model?" in problem("owner/modle")


def test_each_other_failure_names_its_own_cause(tmp_path, monkeypatch):
    assert "no branch, tag or commit 'nowhere'" in problem("owner/model", revision="nowhere")
    assert "The hub has no model-2.safetensors" in problem("owner/model", "model-2.safetensors")
    assert "503" in problem("owner/busy")
    assert "(HTTP 403). Check the name." in problem("owner/barred")
    assert "neither a folder nor a hub name" in problem("~nobody-at-all/" + "x" * 5000)
    (tmp_path / "file").touch()
    assert "Pass --download-dir" in problem("owner/model", download_dir=str(tmp_path / "file/hub"))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        point_at(deaf.getsockname()[1], monkeypatch)
        assert "Check the name and the network" in problem("owner/other")
        assert ModelFiles.find("owner/model").read_json("config.json", required=True) == {}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE" in problem("owner/other")


@pytest.mark.parametrize(
    "error",
    [OSError(errno.ENOSPC, "full"), RuntimeError(f"Data processing error: IO Error: {os.strerror(errno.ENOSPC)}")],
)
def test_a_download_that_fills_the_disk_says_so_and_works_once_there_is_room(error, monkeypatch):
    def fill(*_, **__):
        raise error

    files = ModelFiles.find("owner/model")
    with monkeypatch.context() as patch:
        patch.setattr(file_download, "http_get", fill)
        assert "The disk is full, so model.safetensors of owner/model cannot be saved" in problem("owner/model")
    assert files.fetch("model.safetensors").stat().st_size == 200_000
