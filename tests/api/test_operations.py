"""The server under faults, overload and signals."""

import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import httpx
import openai
import psutil
import pytest

from jaxserve import training
from jaxserve.bench.chaos.faults import Fault, FaultFolder
from jaxserve.bench.server_process import ServerProcess
from tests.engines import TINY, flags, wait_until
from tests.reference import Reference
from tests.tiny_model import save_tiny_model

PROMPT = list(range(60, 100))
LONG = {"prompt": [50, 51], "max_tokens": 100, "ignore_eos": True, "temperature": 0}


@pytest.fixture
def faults(tmp_path):
    return FaultFolder(tmp_path)


@pytest.fixture
def start(tiny_model, faults):
    return lambda *extra: ServerProcess(
        tiny_model, [*flags(TINY), "--served-model-name=tiny", *extra], faults.environment
    )


def complete(server, body=LONG):
    return httpx.post(f"{server.url}/v1/completions", json=body, timeout=120)


def text_of(lines):
    events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    return "".join(event["choices"][0]["text"] for event in events)


@contextmanager
def running_stream(server):
    with httpx.stream("POST", f"{server.url}/v1/completions", json=LONG | {"stream": True}, timeout=120) as response:
        wait_until(lambda: server.metrics()["vllm:num_requests_running"])
        yield response


def every_kind_of_child(pid, post):
    """The core, the standby, the fork server and a reader."""

    def children():
        assert post({"prompt": "a", "max_tokens": 1, "user": "u" * 5000}).status_code == 200
        found = psutil.Process(pid).children(recursive=True)
        return len(found) == 4 and found

    return wait_until(children)


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_streams_get_comments_during_recovery_and_new_requests_wait(start, faults):
    with start() as server:
        expected = complete(server).json()["choices"][0]["text"]
        faults.add(Fault("hang", after_tokens=50))
        with running_stream(server) as response:
            wait_until(lambda: not faults.read())
            os.kill(server.core_pid, signal.SIGKILL)
            assert httpx.get(f"{server.url}/health").status_code == 200
            assert complete(server).json()["choices"][0]["text"] == expected
            lines = list(response.iter_lines())
        assert ": keep-alive" in lines
        assert text_of(lines) == expected
        assert server.metrics().by("jaxserve:core_restarts_total", "cause")["killed"] == 1
        assert server.metrics()["jaxserve:replayed_tokens_total"] >= 50


def test_a_poison_request_gets_a_500_that_is_not_retried_and_a_failed_stream_raises(start, faults):
    with start() as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        faults.add(Fault("step_error", prompt=[7], once=False))
        with pytest.raises(openai.InternalServerError, match="injected in a step") as raised:
            client.completions.create(model="tiny", prompt=[7, 7])
        assert raised.value.response.headers["x-should-retry"] == "false"
        with pytest.raises(openai.BadRequestError, match="identical request"):
            client.completions.create(model="tiny", prompt=[7, 7])
        assert server.metrics()["jaxserve:core_restarts_total"] == 3
        assert server.metrics()["jaxserve:blamed_requests_total"] == 1

        faults.add(Fault("nan", prompt=[8], after_tokens=2))
        with pytest.raises(openai.APIError, match="NaN"):
            list(client.completions.create(model="tiny", prompt=[8], stream=True, extra_body={"ignore_eos": True}))
        assert client.completions.create(model="tiny", prompt=[8], logit_bias={5: 1}).choices[0].finish_reason


def test_when_no_core_can_start_requests_get_a_503_and_the_server_exits_non_zero(start, faults):
    with start() as server:
        faults.add(Fault("no_device", once=False))
        faults.add(Fault("device_error"))
        response = complete(server)
        assert (response.status_code, "found no device" in response.text) == (503, True)
        assert server.process.wait(60) == 1


def test_overload_gets_a_429_and_a_client_that_stops_reading_holds_nobody_up(start, faults):
    with start("--max-queued-requests=1") as server:
        slow = faults.add(Fault("slow", seconds=0.05, once=False))
        with ThreadPoolExecutor() as pool:
            filling = pool.submit(complete, server, LONG | {"n": 9})
            wait_until(lambda: server.metrics()["vllm:num_requests_running"])
            refused = complete(server)
            slow.unlink()
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
            assert filling.result().status_code == 200

        # Megabytes of logprobs, far more than the sockets hold.
        body = {"messages": [{"role": "user", "content": "hi"}], "n": 8, "max_tokens": 400, "ignore_eos": True}
        data, address = (
            json.dumps(body | {"stream": True, "logprobs": True, "top_logprobs": 20}).encode(),
            urlsplit(server.url),
        )
        with socket.create_connection((address.hostname, address.port)) as stalled:
            stalled.sendall(
                b"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%b" % (len(data), data)
            )
            wait_until(lambda: server.metrics()["vllm:request_success_total"] == 9 + 8)
            assert complete(server).status_code == 200


def test_sigterm_lets_streams_finish_refuses_new_work_and_leaves_no_process(start, faults):
    with start("--standby-core") as server:
        expected = complete(server).json()["choices"][0]["text"]
        children = every_kind_of_child(server.process.pid, lambda body: complete(server, body))
        slow = faults.add(Fault("slow", seconds=0.1, once=False))
        with running_stream(server) as response:
            server.process.terminate()
            wait_until(lambda: httpx.get(f"{server.url}/health").status_code == 503)
            assert complete(server).status_code == 503
            slow.unlink()
            assert text_of(response.iter_lines()) == expected
        assert server.process.wait(60) == 0
    wait_until(lambda: all(map(is_gone, children)), seconds=30)


def test_a_stream_that_outlasts_the_drain_ends_with_an_error_event(start, faults):
    with start("--shutdown-timeout=0.2") as server:
        faults.add(Fault("hang", after_tokens=5))
        with running_stream(server) as response:
            server.process.terminate()
            assert "shut down" in [line for line in response.iter_lines() if line][-2]
        assert server.process.wait(60) == 0


def test_reloaded_weights_wait_for_running_streams_and_outlive_a_crash_and_a_wrong_checkpoint(
    start, faults, http, tmp_path
):
    def first_logprobs():
        reply = complete(server, {"prompt": PROMPT, "max_tokens": 0, "echo": True, "logprobs": 0}).json()
        return reply["choices"][0]["logprobs"]["token_logprobs"][1:]

    def reload(folder):
        return httpx.post(f"{server.url}/reload_weights", json={"path": str(folder)}, timeout=300)

    source = save_tiny_model(tmp_path / "source", seed=1)
    training.save_checkpoint(training.load_model(source, dtype="float32"), trained := tmp_path / "trained")
    expected = pytest.approx(Reference(source).logprobs(PROMPT)[range(len(PROMPT) - 1), PROMPT[1:]], abs=1e-3)
    os.truncate(f"{source}/model.safetensors", 1000)
    assert http.post("/reload_weights", json={"path": str(trained)}).status_code == 404
    with start("--enable-weight-reloading") as server:
        assert first_logprobs() != expected
        on_old_weights = complete(server, LONG).json()["choices"][0]["text"]
        faults.add(Fault(action="slow", seconds=0.005, once=False))
        with running_stream(server) as response:
            assert reload(trained).json() == {"reloaded": str(trained)}
            faults.clear()
            events = [json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {")]
        assert "".join(event["choices"][0]["text"] for event in events) == on_old_weights
        for folder, problem in (tmp_path / "absent", "not a folder"), (source, "damaged"):
            assert (refusal := reload(folder)).status_code == 400 and problem in refusal.text
        assert server.metrics()["jaxserve:core_restarts_total"] == 0
        faults.add(Fault(action="segfault"))
        assert first_logprobs() == expected
        assert server.metrics()["jaxserve:core_restarts_total"] == 1


def test_the_key_guards_every_route_but_health_and_a_killed_front_leaves_no_orphan(start):
    with start("--api-key", "one", "two", "--standby-core") as server, httpx.Client(base_url=server.url) as http:
        paths = http.get("/openapi.json", headers={"Authorization": "bearer two"}).json()["paths"]
        for path in [*paths, "/openapi.json", "/nowhere", "/health/", "/health%2F..%2Fmetrics"]:
            for header in "", "Bearer", "Bearer on", "Basic one", "Bearer é".encode():
                status = http.request(
                    next(iter(paths.get(path, ["get"]))), path, headers={"Authorization": header}
                ).status_code
                assert status == (200 if path in ("/", "/health", "/ping") else 401)
        assert (
            openai.OpenAI(base_url=f"{server.url}/v1", api_key="one")
            .completions.create(model="tiny", prompt="a")
            .choices
        )

        key = {"Authorization": "Bearer one"}
        children = every_kind_of_child(
            server.process.pid, lambda body: http.post("/v1/completions", json=body, headers=key, timeout=60)
        )
        assert [link for child in children for link in child.net_connections("all") if link.laddr] == []
        children[0].suspend()
        server.process.kill()
        wait_until(lambda: all(map(is_gone, children)), seconds=30)
