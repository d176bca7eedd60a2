"""Two servers behind vLLM's router, and behind SGLang's. Put `vllm-router` or `sglang-router` on PATH to run these."""

import contextlib
import random
from types import SimpleNamespace

import httpx
import openai
import psutil
import pytest

from jaxserve.bench.server_process import ServerProcess
from tests.engines import TINY, flags, wait_until
from tests.programs import free_port, program, running

pytestmark = pytest.mark.exhaustive

# As in docs/guides/deploying.md: a request's retries must last until the router has noticed that a server is going.
NOTICE_SOON = ["--health-check-interval-secs=1", "--health-failure-threshold=2", "--retry-initial-backoff-ms=500"]
MESSAGES = [{"role": "user", "content": "the quick brown fox"}]


@pytest.fixture(scope="module", params=[["vllm-router"], ["sglang-router", "launch"]], ids=lambda command: command[0])
def fleet(request, tiny_model):
    command = [program(request.param[0]), *request.param[1:]]
    with contextlib.ExitStack() as stack:

        def start(*more):
            options = [*flags(TINY), "--served-model-name=tiny", "--step-timeout=60", *more]
            return stack.enter_context(ServerProcess(tiny_model, options))

        servers, url = [start(), start()], f"http://127.0.0.1:{(port := free_port())}"
        command += ["--worker-urls", *(server.url for server in servers), "--policy=cache_aware", "--log-level=error"]
        command += ["--host=127.0.0.1", f"--port={port}", "--prometheus-host=127.0.0.1"]
        command += [f"--prometheus-port={free_port()}", *NOTICE_SOON]
        stack.enter_context(running([*command, "--worker-startup-check-interval=1"], f"{url}/readiness"))

        def healthy():
            return {worker["url"] for worker in httpx.get(f"{url}/workers").json()["workers"] if worker["is_healthy"]}

        wait_until(lambda: len(healthy()) == 2)
        yield SimpleNamespace(servers=servers, client=client_of(url), healthy=healthy, start=start)


def client_of(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)


def complete(client, prompt, max_tokens=2, **options):
    return client.completions.create(
        model="tiny", prompt=prompt, max_tokens=max_tokens, temperature=0, extra_body={"ignore_eos": True}, **options
    )


def prompts(count, seed):
    rng = random.Random(seed)
    return ["".join(rng.choices("ABCDEFGHIJKLMNOPQRSTUVWXYZ", k=48)) for _ in range(count)]


def test_the_router_lists_the_model_and_streams_what_a_server_would_say(fleet):
    assert [model.id for model in fleet.client.models.list()] == ["tiny"]
    asked = {"model": "tiny", "messages": MESSAGES, "max_tokens": 24, "seed": 3, "extra_body": {"ignore_eos": True}}
    direct = client_of(fleet.servers[0].url).chat.completions.create(**asked)
    *chunks, last = fleet.client.chat.completions.create(**asked, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == direct.choices[0].message.content
    assert (chunks[-1].choices[0].finish_reason, last.usage.completion_tokens) == ("length", 24)
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        complete(fleet.client, "Z" * 600)


def load_of(server):
    metrics = server.metrics()
    return metrics["vllm:num_requests_waiting"] + metrics["vllm:num_requests_running"]


def held_stream(fleet, prompt):
    """A stream that cannot end until its server's core, which is stopped, goes on or is replaced."""
    cores = [psutil.Process(server.core_pid) for server in fleet.servers]
    for core in cores:
        core.suspend()
    stream = complete(fleet.client, prompt, 200, stream=True)
    place = fleet.servers.index(*wait_until(lambda: list(filter(load_of, fleet.servers))))
    cores[1 - place].resume()
    return stream, fleet.servers[place], cores[place]


def text_of(stream):
    return "".join(chunk.choices[0].text for chunk in stream)


def test_prompts_go_to_the_server_that_has_their_prefix(fleet):
    prefixes = prompts(2, seed=0)
    stream, _, core = held_stream(fleet, prefixes[0])
    complete(fleet.client, prefixes[1])  # A new prefix goes to the server with less to do, which is the other one.
    core.resume()
    text_of(stream)
    before = [server.metrics()["vllm:prefix_cache_hits_total"] for server in fleet.servers]
    for place, ending in zip([0, 0, 1, 1, 0, 1], "123456", strict=True):
        assert complete(fleet.client, prefixes[place] + ending).usage.prompt_tokens_details.cached_tokens == 48
    after = [server.metrics()["vllm:prefix_cache_hits_total"] for server in fleet.servers]
    assert after == [hits + 3 * 48 for hits in before]


def test_a_stream_outlives_its_core_and_the_router_keeps_the_server(fleet):
    (prompt,) = prompts(1, seed=1)
    expected = complete(fleet.client, prompt, 200).choices[0].text
    stream, server, core = held_stream(fleet, prompt)
    core.kill()
    assert text_of(stream) == expected
    assert server.metrics()["jaxserve:core_restarts_total"] == 1
    assert len(fleet.healthy()) == 2


def test_a_stopped_server_finishes_its_stream_fails_no_request_and_rejoins(fleet):
    (prompt,) = prompts(1, seed=2)
    expected = complete(fleet.client, prompt, 200).choices[0].text
    stream, server, core = held_stream(fleet, prompt)
    server.process.terminate()
    wait_until(lambda: httpx.get(f"{server.url}/health").status_code == 503)
    # This prompt's prefix is on the server that is going, and the router has yet to notice.
    assert complete(fleet.client, prompt, 200).choices[0].text == expected
    core.resume()
    assert text_of(stream) == expected
    assert server.process.wait(60) == 0
    for other in prompts(8, seed=3):
        assert complete(fleet.client, other).usage.completion_tokens == 2
    wait_until(lambda: server.url not in fleet.healthy())
    fleet.servers[fleet.servers.index(server)] = fleet.start("--port", server.url.rpartition(":")[2])
    wait_until(lambda: len(fleet.healthy()) == 2)
