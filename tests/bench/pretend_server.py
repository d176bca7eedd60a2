"""An OpenAI-compatible server that records what it is sent. As a program: pretend_server.py PORT NAME DIARY."""

import fcntl
import json
import socket
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    """Like llama.cpp's, it lets a client expect to use a connection again, and then hangs up."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.handle_one_request()
        self.rfile.readline()

    def do_GET(self):
        if self.is_let_in():
            self.reply(
                200, json.dumps({"data": [{"id": "pretend"}]}) if "models" in self.path else self.server.metrics()
            )

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self.is_let_in():
            return
        self.server.calls.append({"path": self.path, "headers": self.headers, **body})
        if reply := self.server.answer(body):
            self.reply(*reply)
        else:
            self.connection.shutdown(socket.SHUT_RDWR)

    def is_let_in(self):
        given = self.headers.get("Authorization", "")
        if self.server.key and given != f"Bearer {self.server.key}":
            self.reply(401, json.dumps({"error": f"Incorrect key: {given}"}))
            return False
        return True

    def reply(self, status, text):
        self.send_response(status)
        self.send_header("Content-Length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


def events(*chunks):
    return "".join(f"data: {json.dumps(chunk)}\r\n\r\n" for chunk in chunks) + "data: [DONE]\r\n\r\n"


def answer(body):
    length = body.get("max_tokens") or body["max_completion_tokens"]
    choices = [{"text": " x"}] * length
    if "messages" in body:
        choices = [{"delta": {"role": "assistant", "content": ""}}, *[{"delta": {"content": " x"}}] * length]
    choices.append({"text": "", "delta": {}, "finish_reason": "length"})
    usage = {"prompt_tokens": 7, "completion_tokens": length}
    return 200, events(*({"choices": [choice]} for choice in choices), {"choices": [], "usage": usage})


class PretendServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, port=0, key=None):
        super().__init__(("127.0.0.1", port), Handler)
        self.url, self.key, self.calls = f"http://127.0.0.1:{self.server_port}", key, []
        self.answer, self.metrics = answer, lambda: ""


@contextmanager
def pretending(key=None):
    with PretendServer(key=key) as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


if __name__ == "__main__":
    port, name, path = sys.argv[1:]
    with open(path, "a", buffering=1) as diary:
        fcntl.flock(diary, fcntl.LOCK_EX | fcntl.LOCK_NB)  # The device, which only one can hold.
        print(name, file=diary)
        PretendServer(int(port)).serve_forever()
