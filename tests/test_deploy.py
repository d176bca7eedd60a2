"""The files in deploy/ agree with the server: its flags, its routes, its time to drain and its metrics."""

import argparse
import json
import re
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest
import yaml

from jaxserve.bench.chaos.faults import Fault, FaultFolder
from jaxserve.bench.server_process import ServerProcess
from jaxserve.cli import serve
from jaxserve.cli.flags import engine_args, given_options
from jaxserve.config import ServerArgs
from tests.engines import TINY, flags, wait_until
from tests.programs import free_port, program, program_that_ci_has, running

DEPLOY = Path(__file__).parents[1] / "deploy"
DOCKERFILE = (DEPLOY / "Dockerfile").read_text()
DASHBOARD = json.loads((DEPLOY / "grafana/dashboard.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]
RULES = [rule for group in yaml.safe_load((DEPLOY / "alerts.yaml").read_text())["groups"] for rule in group["rules"]]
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


def test_a_live_server_has_every_metric_and_label_that_the_dashboard_and_the_rules_read(server):
    httpx.get(f"{server.url}/v1/models")
    metrics = server.metrics()
    queries = [item["expr"] for item in TARGETS + RULES] + [it["query"] for it in DASHBOARD["templating"]["list"][1:]]
    for query in queries:
        selectors = re.findall(r"(\w+:\w+|http_\w+)(\{.*?\})?", query)
        assert selectors or query.startswith("up{")
        for name, matchers in selectors:
            labels = set(re.findall(r'(\w+)[=!]~?"', matchers))
            labels.update(label for some in re.findall(r"by \((.*?)\)", query) for label in some.split(", "))
            assert metrics.labels(name) and metrics.labels(name).keys() >= labels - {"job", "instance"}, name


def test_promtool_passes_the_rules_and_their_tests_and_each_rule_has_one():
    promtool = program_that_ci_has("promtool")
    subprocess.run([promtool, "check", "rules", "alerts.yaml"], cwd=DEPLOY, check=True)
    subprocess.run([promtool, "test", "rules", "alerts.test.yaml"], cwd=DEPLOY, check=True)
    tested = re.findall(r'alertname="(\w+)"', (DEPLOY / "alerts.test.yaml").read_text())
    assert set(tested) == {rule["alert"] for rule in RULES}


@pytest.mark.exhaustive
def test_prometheus_scrapes_with_the_key_and_every_query_has_an_answer_and_faults_raise_alerts(tiny_model, tmp_path):
    binary, port, key = program("prometheus"), free_port(), "a key"
    (tmp_path / "key").write_text(key)
    (tmp_path / "faults").mkdir()
    faults = FaultFolder(tmp_path / "faults")
    options = [*flags(TINY), "--api-key", key, "--speculative-config", '{"method": "ngram", "prompt_lookup_min": 1}']
    with ServerProcess(tiny_model, options, faults.environment) as server:
        config = "global: {evaluation_interval: 1s}\n" + (DEPLOY / "prometheus.yaml").read_text().replace("5s", "1s")
        config = config.replace("jaxserve:8000", server.url.removeprefix("http://"))
        (tmp_path / "config").write_text(config.replace("/run/secrets/api_key", str(tmp_path / "key")))
        shutil.copy(DEPLOY / "alerts.yaml", tmp_path)
        command = binary, f"--config.file={tmp_path}/config", f"--storage.tsdb.path={tmp_path}/data"

        def ask(query):
            values = {"$model": ".*", "$instance": ".*", "$__rate_interval": "10m", "$__range": "10m"}
            query = re.sub(r"\$\w+", lambda name: values[name[0]], query)
            reply = httpx.get(f"http://127.0.0.1:{port}/api/v1/query", params={"query": query}).raise_for_status()
            return [series["metric"] for series in reply.json()["data"]["result"] if series["value"][1] != "NaN"]

        def post(prompt, key=key):
            body = {"prompt": prompt, "max_tokens": 32, "ignore_eos": True}
            headers = {"Authorization": f"Bearer {key}"}
            return httpx.post(f"{server.url}/v1/completions", json=body, headers=headers, timeout=300).status_code

        with running([*command, f"--web.listen-address=127.0.0.1:{port}"], f"http://127.0.0.1:{port}/-/ready"):
            wait_until(lambda: ask("up == 1"))
            faults.add(Fault("step_error", prompt=[7], once=False))
            for rounds in 1, 2:  # A rate needs two samples.
                statuses = post(list(range(300))), post([7, rounds]), post([1], "wrong")  # Any token has a draft.
                assert statuses == (200, 500, 401)
                wait_until(lambda rounds=rounds: ask(f'jaxserve:http_responses_total{{status="401"}} == {rounds}'))
            assert [target["expr"] for target in TARGETS if not ask(target["expr"])] == []
            expected = {"CoreRestarted", "RequestBlamed", "RequestsFailing", "ServerErrors", "KeysRefused"}
            wait_until(lambda: {alert["alertname"].removeprefix("Jaxserve") for alert in ask("ALERTS")} >= expected)
            groups = httpx.get(f"http://127.0.0.1:{port}/api/v1/rules").json()["data"]["groups"]
            assert [rule["health"] for group in groups for rule in group["rules"]] == ["ok"] * len(RULES)
