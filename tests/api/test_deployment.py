"""What an operator turns on: request ids, CORS, TLS, JSON logs and spans."""

import json
import socket
import ssl
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import anthropic
import grpc
import httpx
import openai
import pytest
import trustme
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from jaxserve.api.http.listener import Address, bind, listen, tls_context
from jaxserve.bench.chaos.faults import Fault, FaultFolder
from jaxserve.bench.server_process import ServerProcess
from jaxserve.cli import main
from jaxserve.config import ServerArgs
from jaxserve.errors import StartupError
from tests.engines import TINY, flags, wait_until

HELLO = [{"role": "user", "content": "hi"}]
TRACE, PARENT = "12" * 16, "34" * 8


def spans_in(batches):
    groups = [scope for batch in batches for resource in batch.resource_spans for scope in resource.scope_spans]
    return [span for group in groups for span in group.spans]


def attributes(span):
    return {pair.key.removeprefix("gen_ai."): pair.value.ListFields()[0][1] for pair in span.attributes}


def test_a_request_id_comes_back_on_replies_and_errors_and_may_be_used_twice_at_once(http):
    def post(given, **fields):
        return http.post("/v1/completions", json={"prompt": "a", **fields}, headers={"X-Request-Id": given})

    with http.stream(
        "POST",
        "/v1/completions",
        json={"prompt": "a", "max_tokens": 400, "ignore_eos": True, "stream": True},
        headers={"X-Request-Id": "job-7"},
    ) as stream:
        reply = post("job-7")
    assert stream.headers["x-request-id"] == reply.headers["x-request-id"] == "job-7"
    assert reply.json()["id"] == "cmpl-job-7"
    assert post("job-8", n=0).headers["x-request-id"] == "job-8"
    made_up = {post(unfit, n=0).headers["x-request-id"] for unfit in ("", "a\tb", "é".encode(), "x" * 257)}
    assert len(made_up) == 4 and all(len(name) == 32 for name in made_up)


def test_only_an_allowed_origin_may_call_and_it_can_read_a_401(scripted, http):
    site, asks = "https://app.example", {"Access-Control-Request-Method": "POST"}
    assert "access-control-allow-origin" not in http.post("/ping", headers={"Origin": site}).headers
    guarded = scripted("", "a", api_key=["secret"], allowed_origins=[site]).http
    asks["Access-Control-Request-Headers"] = "authorization, x-stainless-os"
    assert guarded.options("/v1/responses", headers=asks | {"Origin": site}).status_code == 200
    assert guarded.options("/v1/responses", headers=asks | {"Origin": "https://other.example"}).status_code == 400
    refused = guarded.post("/v1/responses", headers={"Origin": site})
    assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, site)


def test_a_port_is_busy_while_its_server_loads_and_free_as_soon_as_it_has_gone():
    with bind(Address("127.0.0.1", 0)) as first:
        address = Address(*first.getsockname())
        with pytest.raises(StartupError, match="Address already in use"):
            bind(address)
        listen(first, address, 1)
        with socket.create_connection(first.getsockname()):
            first.accept()[0].close()  # The side that closes first lingers.
    with bind(address) as second:
        listen(second, address, 1)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--ssl-certfile=missing.pem"], "ssl_certfile 'missing.pem' as a PEM certificate and its own key: No such"),
        (["--ssl-certfile=README.md"], "as a PEM certificate"),
        (["--ssl-keyfile=key.pem"], "need ssl_certfile"),
        (["--ssl-certfile=a.pem", "--ssl-cert-reqs=2"], "needs ssl_ca_certs"),
        (["--allowed-origins", '["*"]', "--allowed-methods", "GET,POST"], "like POST"),
        (["--allowed-origins", "https://app.example/"], "like https://example.com"),
        (["--allow-credentials"], "need allowed_origins"),
        (["--default-chat-template-kwargs", '{"messages": []}'], "cannot set messages"),
        (["--otlp-traces-endpoint=grpc://127.0.0.1:1"], "pip install '.[otel]'"),
        (["--metrics-host=0.0.0.0"], "needs metrics_port"),
        (["--port=9", "--metrics-port=9"], "must differ"),
        (["--enable-log-outputs"], "needs enable_log_requests"),
        (["--disable-access-log-for-endpoints=/health, ping"], "not 'ping'"),
    ],
    ids=range(13),
)
def test_a_mistake_gets_one_line_before_the_model_is_looked_for(arguments, words, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry.exporter.otlp.proto.grpc.trace_exporter", None)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert main(["serve", "./no/such/model", "--port=0", *arguments]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert words in line


def test_spans_reach_an_http_collector(scripted, monkeypatch):
    batches = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            data = self.rfile.read(int(self.headers["content-length"]))
            self.send_response(200)
            self.end_headers()
            batches.append(otlp.ExportTraceServiceRequest.FromString(data))

    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "50")
    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.handle_request, daemon=True).start()
        client = scripted("", "a", otlp_traces_endpoint=f"http://127.0.0.1:{collector.server_port}/v1/traces")
        reply = client.chat.completions.create(model="tiny", messages=HELLO)
        [span] = wait_until(lambda: spans_in(batches))
    assert attributes(span)["request.id"] == reply._request_id


@pytest.fixture
def grpc_collector():
    batches = []

    class Collector(otlp_grpc.TraceServiceServicer):
        def Export(self, request, context):
            batches.append(request)
            return otlp.ExportTraceServiceResponse()

    collector = grpc.server(ThreadPoolExecutor(1))
    otlp_grpc.add_TraceServiceServicer_to_server(Collector(), collector)
    port = collector.add_insecure_port("127.0.0.1:0")
    collector.start()
    yield f"grpc://127.0.0.1:{port}", batches
    collector.stop(0).wait()


def test_a_server_with_mutual_tls_json_logs_and_spans_reports_failed_streams_everywhere(
    tiny_model, tmp_path, grpc_collector
):
    authority, (endpoint, batches), faults = trustme.CA(), grpc_collector, FaultFolder(tmp_path)
    (folder := tmp_path / "tls").mkdir()
    own = authority.issue_cert("127.0.0.1")
    files = {"certfile": own.cert_chain_pems[0], "keyfile": own.private_key_pem, "ca_certs": authority.cert_pem}
    for name, blob in files.items():
        blob.write_to_path(folder / name)
    options = {f"ssl_{name}": folder / name for name in files} | {"ssl_cert_reqs": 2, "served_model_name": "tiny"}
    options |= {"log_format": "json", "otlp_traces_endpoint": endpoint}
    options["hf_overrides"] = '{"misspelt": 1}'  # Which the core warns of.
    with ServerProcess(tiny_model, [*flags(TINY | options), "--enforce-eager"], faults.environment) as server:
        url, tls = server.url.rstrip('"}'), ssl.create_default_context(cafile=folder / "ca_certs")
        with pytest.raises(httpx.TransportError):
            httpx.get(f"{url}/health", verify=tls)
        authority.issue_cert("client.example").configure_cert(tls)
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="-", http_client=openai.DefaultHttpxClient(verify=tls))
        claude = anthropic.Anthropic(base_url=url, api_key="-", http_client=anthropic.DefaultHttpxClient(verify=tls))
        long = {"model": "tiny", "extra_body": {"ignore_eos": True}}
        headers = {"traceparent": f"00-{TRACE}-{PARENT}-01", "X-Request-Id": "job-7"}
        usage = client.responses.create(input="hi", max_output_tokens=5, extra_headers=headers, **long).usage

        faults.add(Fault("nan", after_tokens=2, once=False))
        with pytest.raises(openai.APIError, match="NaN"):
            list(client.responses.create(input="a", stream=True, **long))
        with pytest.raises(anthropic.APIStatusError, match="NaN"):
            list(claude.messages.create(messages=HELLO, max_tokens=9, stream=True, **long))
        server.process.terminate()
        assert server.process.wait(60) == 0
        lines = list(map(json.loads, server.log.splitlines()))

    assert {line["pid"] == server.process.pid for line in lines} == {True, False}  # The core's lines are JSON too.
    assert any(line["level"] == "WARNING" and "NaN" in line["message"] for line in lines)
    good, *failed = spans_in(batches)
    assert (good.name, good.trace_id.hex(), good.parent_span_id.hex()) == ("llm_request", TRACE, PARENT)
    about = attributes(good)
    assert (about["request.id"], about["http.route"]) == ("job-7", "/v1/responses")
    assert (about["usage.prompt_tokens"], about["usage.completion_tokens"]) == (usage.input_tokens, 5)
    assert 0 < about["latency.time_in_queue"] <= about["latency.time_to_first_token"] < about["latency.e2e"]
    assert ["NaN" in span.status.message for span in failed] == [True, True]


def test_the_chat_template_is_shown_only_if_the_operator_asks(scripted, http):
    assert http.get("/tokenizer_info").status_code == 404
    about = scripted("END", "a", enable_tokenizer_info_endpoint=True).http.get("/tokenizer_info").json()
    assert about["eos_token"] == "<|eos|>" and about["chat_template"].endswith("END")


def test_a_renewed_certificate_serves_new_connections_and_a_half_written_one_does_not(tmp_path):
    old, new, pem = trustme.CA(), trustme.CA(), tmp_path / "server.pem"
    old.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    context = tls_context(ServerArgs(ssl_certfile=str(pem), enable_ssl_refresh=True))

    def shake_hands(authority):
        authority.configure_trust(trusting := ssl.create_default_context())
        ours, theirs = socket.socketpair()
        with ours, theirs, ThreadPoolExecutor() as pool:
            accepted = pool.submit(context.wrap_socket, ours, server_side=True)
            with trusting.wrap_socket(theirs, server_hostname="127.0.0.1") as client, accepted.result():
                return client.version()

    assert shake_hands(old)
    pem.write_text("-----BEGIN")
    assert shake_hands(old)
    new.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    assert shake_hands(new)
