import io
import json
import os
import signal
import socket
import sys
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pexpect
import pytest

from jaxserve.cli import main

# Sets the title, writes the clipboard, clears the screen by both kinds of escape, overwrites and reverses.
HOSTILE = "a\x1b]0;title\x07\x1b]52;c;aGk=\x1b\\\x1b[2J\x9b2J\rb\x08\u202ec\ud83d\té\n"


class Scripted(BaseHTTPRequestHandler):
    """A server whose model says what a test needs. It repeats the last message, a character an event."""

    def do_GET(self):
        if self.headers["Authorization"] != "Bearer secret":
            self.answer(401, b"")
        else:
            self.answer(200, b'{"data": [{"id": "first\\u001b[2J"}]}' if self.path == "/v1/models" else b"<html>")

    def do_POST(self):
        self.server.bodies.append(body := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        text = body["messages"][-1]["content"]
        text = text if isinstance(text, str) else text[-1]["text"]
        if text == "refuse":
            return self.answer(400, json.dumps({"error": {"message": "Too long.\x1b[2J"}}).encode())
        deltas = [{"reasoning": "Hm."}] * (text == "think") + [{"content": letter} for letter in text.upper()]
        events = [{"choices": [{"delta": delta}]} for delta in deltas]
        events += [{"error": {"message": "The core fell."}}] * (text == "fail")
        self.answer(200, b": keep-alive\n\n" + "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode())
        if text == "endless":
            self.rfile.read()
            self.server.hung_up.set()
        elif text != "cut":
            self.wfile.write(b"data: [DONE]\n\n")
        return None

    def answer(self, status, data):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def scripted(monkeypatch):
    monkeypatch.setenv("JAXSERVE_API_KEY", "secret")
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.bodies, server.hung_up, server.url = [], threading.Event(), f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_a_quick_message_gets_the_real_servers_reply(server, capsys):
    before = server.metrics()["vllm:request_success_total"]
    assert main(["chat", "--url", f"{server.url}/v1", "--system-prompt", "a" * 440, "-q", "Hello"]) == 0
    assert capsys.readouterr().out.strip()
    assert server.metrics()["vllm:request_success_total"] == before + 1
    assert main(["chat", "--url", server.url, "--model-name", "other", "-q", "Hello"]) == 1
    assert "answered 404: The model 'other' is not served here" in capsys.readouterr().err


def test_the_models_text_cannot_drive_the_terminal(scripted, capsys):
    assert main(["chat", "--url", scripted.url, "-q", HOSTILE]) == 0
    assert capsys.readouterr().out == r"A\x1b]0;TITLE\x07\x1b]52;C;AGK=\x1b\\x1b[2J\x9b2JB\x08\u202eC\ud83d" + "\tÉ\n\n"


def test_piped_lines_are_a_conversation_and_only_answers_are_printed(scripted, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("think\n\ntwo\n/clear\nthree\n"))
    assert main(["chat", "--url", scripted.url, "--model-name", "mine", "--system-prompt", "Be brief."]) == 0
    assert tuple(capsys.readouterr()) == ("THINK\nTWO\nTHREE\n", "Hm.\n")
    sent = [[message["content"] for message in body["messages"]] for body in scripted.bodies]
    assert sent == [["Be brief.", "think"], ["Be brief.", "think", "THINK", "two"], ["Be brief.", "three"]]
    assert {body["model"] for body in scripted.bodies} == {"mine"}


def test_a_picture_goes_with_the_next_message_and_stays_in_the_conversation(scripted, tmp_path, monkeypatch):
    (path := tmp_path / "a b.jpg").write_bytes(b"hi")
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"one\ntwo\n/image '{path}' \n/image {path}\nthree\n"))
    assert main(["chat", "--url", scripted.url, "--image", f"{scripted.url}/a.png"]) == 0
    first, _, second, _, third = (message["content"] for message in scripted.bodies[-1]["messages"])
    assert (first[0]["image_url"], first[1]["text"], second) == ({"url": f"{scripted.url}/a.png"}, "one", "two")
    assert [each["image_url"]["url"] for each in third[:-1]] == ["data:image/jpeg;base64,aGk="] * 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--api-key", "wrong 🦜"], "Pass --api-key"),
        (["--api-key", "a\nb"], "control character"),
        (["--url", "{url}/page"], "does not answer as OpenAI's API does"),
        (["--url", "127.0.0.1:{closed}"], "Start a server"),
        (["--url", "ftp://127.0.0.1:{closed}"], "--url must be like"),
        (["--url", "127.0.0.1:port"], "--url must be like"),
        (["-q", "refuse"], r"answered 400: Too long.\x1b[2J"),
        (["--image", "missing.png"], "'missing.png' cannot be read: No such file"),
        (["-q", "fail"], "The core fell."),
        (["-q", "cut"], "hung up before"),
    ],
)
def test_a_failure_gets_one_line(scripted, capsys, arguments, message):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        arguments = [argument.format(url=scripted.url, closed=closed.getsockname()[1]) for argument in arguments]
        assert main(["chat", "--url", scripted.url, "-q", "Hello", *arguments]) == 1
    printed = capsys.readouterr().err
    assert message in printed and printed.count("\n") == 1


def test_on_a_terminal_ctrl_c_stops_a_reply_and_an_error_costs_one_message(scripted):
    arguments = ["-m", "jaxserve", "chat", "--url", scripted.url]
    heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A shell's background jobs ignore it.
    options = {"env": os.environ | {"TERM": "xterm"}, "timeout": 60, "preexec_fn": heed_ctrl_c}
    with pexpect.spawn(sys.executable, arguments, **options) as terminal:
        terminal.expect_exact(r"Talking to first\x1b[2J.")
        for message, reply in (("endless", "ENDLESS"), ("refuse", "Too long."), ("again", "AGAIN")):
            terminal.expect_exact("> ")
            terminal.sendline(message)
            terminal.expect_exact(reply)
            if message == "endless":
                terminal.sendintr()
                terminal.expect_exact("[Stopped.]")
                assert scripted.hung_up.wait(60)
        terminal.expect_exact("> ")
        terminal.sendeof()
        terminal.expect(pexpect.EOF)
        assert terminal.wait() == 0
    assert [message["content"] for message in scripted.bodies[-1]["messages"]] == ["endless", "ENDLESS", "again"]
