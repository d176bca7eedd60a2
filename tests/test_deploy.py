"""The files in deploy/ agree with the server: its flags, its routes, its time to drain and its metrics."""

import argparse
import json
import re
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

from jaxserve.bench.server_process import ServerProcess
from jaxserve.cli import serve
from jaxserve.cli.flags import engine_args, given_options
from jaxserve.config import ServerArgs
from tests.engines import TINY, flags, wait_until
from tests.programs import free_port, program, running

DEPLOY = Path(__file__).parents[1] / "deploy"
DOCKERFILE = (DEPLOY / "Dockerfile").read_text()
DASHBOARD = json.loads((DEPLOY / "grafana/dashboard.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]
CLOSING_SECONDS = 10  # After the drain, connections get 5 s to close, and the core must exit.


def instruction(name):
    return re.findall(rf"^{name} (.*)", DOCKERFILE, re.MULTILINE)[-1]


def server_args(arguments):
    """What the image's entry point makes of these."""
    program, command, *fixed = json.loads(instruction("ENTRYPOINT"))
    assert (program, command) == ("jaxserve", "serve")
    parser = argparse.ArgumentParser(allow_abbrev=False)
    serve.configure(parser)
    parsed = parser.parse_args([*fixed, *arguments])
    return engine_args(parsed), ServerArgs(**given_options(parsed, ServerArgs))


def test_the_pod_s_flags_parse_and_fit_its_gpus_probes_and_grace_period(server):
    pod = next(yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text()))["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    engine, args = server_args(container["args"])
    assert engine.tensor_parallel_size * engine.data_parallel_size == container["resources"]["limits"]["nvidia.com/gpu"]
    sleep = container["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert pod["terminationGracePeriodSeconds"] >= sleep + args.shutdown_timeout + CLOSING_SECONDS
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    for name in "startupProbe", "readinessProbe", "livenessProbe":
        probe = container[name]["httpGet"]
        assert (args.host, args.port) == ("0.0.0.0", ports[probe["port"]])
        assert httpx.get(server.url + probe["path"]).status_code == 200
    assert {"name": "cache", "mountPath": instruction("VOLUME")} in container["volumeMounts"]
    assert instruction("USER") == "{runAsUser}:{runAsGroup}".format(**pod["securityContext"])


def test_the_compose_file_s_flags_parse_and_fit_its_grace_period_and_its_clients():
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    _, args = server_args(re.sub(r"\$\{\w+:-(.*)\}", r"\1", word) for word in services["jaxserve"]["command"])
    assert int(services["jaxserve"]["stop_grace_period"].removesuffix("s")) >= args.shutdown_timeout + CLOSING_SECONDS
    assert services["open-webui"]["environment"]["OPENAI_API_BASE_URL"] == f"http://jaxserve:{args.port}/v1"
    (scrape,) = yaml.safe_load((DEPLOY / "prometheus.yaml").read_text())["scrape_configs"]
    assert scrape["static_configs"] == [{"targets": [f"jaxserve:{args.port}"]}]


def test_a_live_server_has_every_metric_and_label_that_the_dashboard_reads(server):
    metrics = server.metrics()
    queries = [target["expr"] for target in TARGETS] + [it["query"] for it in DASHBOARD["templating"]["list"][1:]]
    for query in queries:
        names = re.findall(r"\w+:\w+", query)
        labels = set(re.findall(r"by \((\w+)\)", query) + re.findall(r"(\w+)=~", query)) - {"instance"}
        assert names
        for name in names:
            assert metrics.labels(name).keys() >= labels | {"model_name"}, name


@pytest.mark.exhaustive
def test_prometheus_scrapes_with_the_key_and_every_query_has_an_answer(tiny_model, tmp_path):
    binary, port, key = program("prometheus"), free_port(), "a key"
    (tmp_path / "key").write_text(key)
    options = [*flags(TINY), "--api-key", key, "--speculative-config", '{"method": "ngram", "prompt_lookup_min": 1}']
    with ServerProcess(tiny_model, options) as server:
        config = (DEPLOY / "prometheus.yaml").read_text().replace("5s", "1s")
        config = config.replace("jaxserve:8000", server.url.removeprefix("http://"))
        (tmp_path / "config").write_text(config.replace("/run/secrets/api_key", str(tmp_path / "key")))
        command = binary, f"--config.file={tmp_path}/config", f"--storage.tsdb.path={tmp_path}/data"

        def ask(query):
            values = {"$model": ".*", "$instance": ".*", "$__rate_interval": "10m", "$__range": "10m"}
            query = re.sub(r"\$\w+", lambda name: values[name[0]], query)
            reply = httpx.get(f"http://127.0.0.1:{port}/api/v1/query", params={"query": query}).raise_for_status()
            return [series["value"][1] for series in reply.json()["data"]["result"] if series["value"][1] != "NaN"]

        with running([*command, f"--web.listen-address=127.0.0.1:{port}"], f"http://127.0.0.1:{port}/-/ready"):
            psutil.Process(int(wait_until(lambda: ask("jaxserve:core_pid"))[0])).kill()
            body = {"prompt": list(range(300)), "max_tokens": 32, "ignore_eos": True}  # Any token has a draft.
            headers = {"Authorization": f"Bearer {key}"}
            httpx.post(f"{server.url}/v1/completions", json=body, headers=headers, timeout=300).raise_for_status()
            wait_until(lambda: ask("vllm:generation_tokens_total == 32"))
            assert [target["expr"] for target in TARGETS if not ask(target["expr"])] == []
