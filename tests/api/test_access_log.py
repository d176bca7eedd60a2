"""What each call leaves in the log and in the HTTP metrics, and the port that serves those without a key."""

import json
import logging
import re
import shlex
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from jaxserve.bench.chaos.faults import Fault, FaultFolder
from jaxserve.bench.server_process import ServerProcess
from tests.engines import TINY, flags, wait_until

PRIVATE = "a-private-remark"
ASK = {"prompt": PRIVATE, "max_tokens": 4, "ignore_eos": True}


def line_of(server, call_id):
    """The fields of a call's one line, in the text format."""
    [line] = wait_until(lambda: [line for line in server.log.splitlines() if f" HTTP id={call_id} " in line])
    return dict(word.split("=", 1) for word in shlex.split(line.partition(" HTTP ")[2]))


def counts(text, name):
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    return {" ".join(sample.labels.values()): sample.value for sample in samples if sample.name == name}


def send_bytes(url, data):
    address = urlsplit(url)
    connection = socket.create_connection((address.hostname, address.port))
    connection.sendall(data)
    return connection


@pytest.fixture
def logged(monkeypatch):
    """The lines of an app in this process, each as its message and its fields."""
    lines, logger, handler = [], logging.getLogger("jaxserve"), logging.Handler()
    handler.emit = lambda record: lines.append({"message": record.msg} | getattr(record, "jaxserve_fields", {}))
    monkeypatch.setattr(logger, "handlers", [handler])
    level = logger.level
    logger.setLevel(logging.INFO)
    yield lines
    logger.setLevel(level)


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_leaves_one_line_with_its_tokens_and_timings_and_not_its_text(server, http, stream):
    body = ASK | {"prompt": [PRIVATE] * 2, "n": 3, "stream": stream}
    http.post(f"/v1/completions?key={PRIVATE}", json=body, headers={"X-Request-Id": f"line-{stream}"})
    line = line_of(server, f"line-{stream}")
    timings = [float(line.pop(name)) for name in ("queue_ms", "first_token_ms", "total_ms")]
    prompt_tokens = 2 * http.post("/tokenize", json={"prompt": PRIVATE}).json()["count"]
    assert timings == sorted(set(timings)) and int(line.pop("cached_tokens")) < prompt_tokens
    assert line == {
        "id": f"line-{stream}",
        "client": "127.0.0.1",
        "method": "POST",
        "path": "/v1/completions",
        "status": "200",
        "finish": "length",
        "prompt_tokens": str(prompt_tokens),
        "output_tokens": "24",
    }
    assert PRIVATE not in server.log


def test_an_error_is_logged_by_its_code_and_a_clients_text_stays_in_its_own_field(server, http):
    http.post("/v1/completions", json=ASK | {"model": PRIVATE}, headers={"X-Request-Id": "no-model"})
    line = line_of(server, "no-model")
    assert (line["status"], line["error"], line["param"]) == ("404", "model_not_found", "model")
    http.get("/a%0AERROR%20status=200%22%1B[2J%7F%E2%80%A8", headers={"X-Request-Id": "forger"})
    assert line_of(server, "forger")["status"] == "404"
    assert r'path="/a\nERROR status=200\"\u001b[2J\u007f\u2028" status=404' in server.log
    assert PRIVATE not in server.log


def test_a_client_that_leaves_and_bytes_that_are_not_http_are_logged_too(server):
    body = json.dumps(ASK | {"n": 200, "max_tokens": 400}).encode()
    head = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nX-Request-Id: left\r\nContent-Length: %d\r\n\r\n" % len(body)
    with send_bytes(server.url, head + body):
        wait_until(lambda: server.metrics()["vllm:num_requests_running"])
    line = line_of(server, "left")
    assert (line["status"], line["finish"]) == ("499", "abort")
    before = server.log.count("status=400 error=invalid_http")
    with send_bytes(server.url, b"nonsense\r\n\r\n") as connection:
        assert b" 400 " in connection.recv(100)
    assert server.log.count("status=400 error=invalid_http") == before + 1
    wait_until(lambda: not server.metrics()["vllm:kv_cache_usage_perc"])


def test_calls_are_counted_by_route_and_status_under_labels_that_no_client_chooses(app_client, logged):
    http, key = app_client(api_key=["old", "new"]).http, {"Authorization": "Bearer new"}
    http.post("/v1/completions", json=ASK, headers=key)
    http.post("/v1/completions", json=ASK | {"n": 0}, headers=key)
    http.post("/v1/completions", json=ASK, headers={"Authorization": "Bearer retired"})
    for name in "ab":
        http.get(f"/v1/models/{name}", headers=key)
        http.request(name.upper(), f"/{name}", headers=key)
    http.get("/metrics")
    text = http.get("/metrics", headers=key).text
    assert counts(text, "http_requests_total") == {
        "/v1/completions POST 2xx": 1,
        "/v1/completions POST 4xx": 2,
        "/v1/models/{name:path} GET 4xx": 2,
        "none other 4xx": 2,
    }
    assert counts(text, "jaxserve:http_responses_total") == {
        **dict.fromkeys(["/v1/completions 200", "/v1/completions 400", "/v1/completions 401", "/metrics 401"], 1),
        **dict.fromkeys(["/v1/models/{name:path} 404", "none 404"], 2),
    }
    assert counts(text, "http_request_duration_seconds_count")["/v1/completions POST"] == 3
    assert [(line["status"], line.get("key")) for line in logged[:3]] == [(200, 2), (400, 2), (401, None)]


@pytest.mark.parametrize(
    ("options", "paths"),
    [
        ({}, ["/version", "/v1/models"]),
        ({"uvicorn_log_level": "debug"}, ["/health", "/metrics", "/version", "/v1/models"]),
        ({"uvicorn_log_level": "warning"}, []),
        ({"disable_uvicorn_access_log": True}, []),
        ({"disable_access_log_for_endpoints": "/health, /v1/models"}, ["/version"]),
    ],
    ids=str,
)
def test_the_flags_choose_which_calls_are_logged(app_client, logged, options, paths):
    http = app_client(**options).http
    for path in "/health", "/metrics", "/version", "/v1/models":
        http.get(path)
    assert [line["path"] for line in logged] == paths


def test_parameters_and_outputs_are_logged_only_on_request_and_a_prompt_never(app_client, logged):
    body = ASK | {"top_p": 0.5, "seed": 3, "stop": PRIVATE, "structured_outputs": {"choice": ["abcd"]}}
    body |= {"ignore_eos": False, "max_tokens": 9}
    app_client(enable_log_requests=True).http.post("/v1/completions", json=body)
    app_client(enable_log_requests=True, enable_log_outputs=True, max_log_len=3).http.post("/v1/completions", json=body)
    assert [line["message"] for line in logged] == ["Request", "HTTP", "Request", "Output", "HTTP"]
    assert logged[0].items() >= {"id": logged[1]["id"], "top_p": 0.5, "seed": 3, "max_tokens": 9}.items()
    assert (logged[3]["text"], logged[3]["finish"]) == ("abc", "stop")
    assert PRIVATE not in str(logged)


def test_the_metrics_port_needs_no_key_and_serves_nothing_else_and_no_level_of_the_log_shows_a_key(
    tiny_model, tmp_path
):
    faults, key = FaultFolder(tmp_path), "a-secret-key"
    options = {"api_key": key, "metrics_port": 0, "allowed_origins": "*", "log_format": "json"}
    options["uvicorn_log_level"] = "trace"
    with ServerProcess(tiny_model, flags(TINY | options), faults.environment) as server:
        url = server.url.rstrip('"}')
        metrics_url = re.search(r"no key at (http://127.0.0.1:\d+)/metrics", server.log)[1]
        headers = {"Authorization": f"Bearer {key}", "X-Request-Id": "failing"}
        faults.add(Fault("nan", after_tokens=2))
        assert "NaN" in httpx.post(f"{url}/v1/completions", json=ASK | {"stream": True}, headers=headers).text

        assert httpx.get(f"{url}/metrics").status_code == 401
        assert httpx.get(f"{url}/metrics", headers={"Host": urlsplit(metrics_url).netloc}).status_code == 401
        assert counts(httpx.get(f"{metrics_url}/metrics").text, "jaxserve:http_responses_total")["/metrics 401"] == 2
        assert httpx.get(f"{metrics_url}/v1/models", headers=headers | {"X-Request-Id": "a"}).status_code == 404
        assert httpx.get(f"{metrics_url}/metrics", headers={"Origin": "https://page.example"}).status_code == 403
        log = server.log.rpartition("\n")[0]

    lines = list(map(json.loads, log.splitlines()))
    [failed] = [line for line in lines if line.get("id") == "failing"]
    assert failed.items() >= {"status": 200, "error": "request_failed", "finish": "error", "key": 1}.items()
    assert any(line["level"] == "TRACE" for line in lines) and key not in log and PRIVATE not in log


def test_a_log_that_nobody_reads_drops_lines_and_says_so_rather_than_stop_the_server():
    program = """
import logging, sys
from jaxserve.telemetry import logs
logs.configure_logging(logging.INFO)
logs.configure_for_serving()
for _ in range(5000):
    logging.getLogger("jaxserve").info("x" * 99)
print(flush=True)
sys.stdin.read()
logging.getLogger("jaxserve").info("the end")
"""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as process:
        process.stdout.readline()
        kept = process.stderr.read1(1 << 20).count(b"\n")
        rest = process.communicate()[1].decode()
    assert f"{5000 - kept} lines were dropped" in rest and rest.endswith("the end\n")
