"""The real hub client, against a hub on loopback that serves files and no listings, as mirrors do."""

import errno
import hashlib
import os
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, file_download

from jaxserve import StartupError
from jaxserve.files.model_files import ModelFiles

COMMIT = "a" * 40
FILES = {"config.json": b"{}", "chat_template.jinja": b"hello", "model.safetensors": bytes(200_000)}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        name = "/".join(path.split("/")[5:])
        if "/busy" in path or "/barred" in path:
            self.answer(503 if "/busy" in path else 403)
        elif path.startswith("/api/"):
            self.answer(404)
        elif not path.startswith(("/owner/model/", "/owner/gated/", "/owner/mirrored/", "/owner/flaky/")):
            self.answer(401, code="RepoNotFound")
        elif "/resolve/nowhere" in path:
            self.answer(404, code="RevisionNotFound")
        elif "/flaky/" in path and name == "chat_template.jinja":
            self.answer(400)
        elif "/gated/" in path:
            self.answer(403 if self.headers["Authorization"] else 401, code="GatedRepo")
        elif name in FILES:
            self.answer(200, FILES[name])
        else:
            self.answer(404, code="" if "/mirrored/" in path else "EntryNotFound")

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


@pytest.mark.parametrize("name", ["owner/model", "owner/mirrored"])
def test_the_small_files_that_exist_are_fetched_without_a_listing_and_serve_offline(name, monkeypatch):
    files = ModelFiles.find(name)
    assert sorted(os.listdir(files.folder)) == ["chat_template.jinja", "config.json"]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert ModelFiles.find(name) == files


def test_modelopts_settings_are_known_before_any_weights_come(monkeypatch):
    monkeypatch.setitem(FILES, "hf_quant_config.json", b'{"quantization": {"quant_algo": "FP8"}}')
    config = ModelFiles.find("owner/model").read_config(None)
    assert config["quantization_config"] == {"quant_method": "modelopt", "quant_algo": "FP8"}


def test_a_file_that_failed_to_come_is_never_taken_for_one_that_does_not_exist(monkeypatch):
    assert "Bad request" in problem("owner/flaky")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE" in problem("owner/flaky")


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


def test_a_whole_file_on_the_hub_wins_over_a_stale_index(monkeypatch):
    monkeypatch.setitem(FILES, "model.safetensors.index.json", b'{"weight_map": {"a": "model-1-of-2.safetensors"}}')
    assert ModelFiles.find("owner/model").weight_files() == ["model.safetensors"]
