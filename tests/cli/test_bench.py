import json

import pytest

from jaxserve.bench import standin_core
from jaxserve.bench.server_process import ServerProcess
from jaxserve.cli import main
from tests.engines import TINY, flags


def bench(tmp_path, *arguments, status=0):
    assert main(["bench", *arguments, f"--output-json={tmp_path}/report.json"]) == status
    return json.loads((tmp_path / "report.json").read_text())


def test_serve_reports_the_tokens_that_the_server_counted_and_the_distance_to_the_peaks(server, tmp_path, capsys):
    before = server.metrics()["vllm:generation_tokens_total"]
    load = "--num-prompts=6", "--input-len=4", "--prefix-len=32", "--output-len=9", "--max-concurrency=1"
    report = bench(tmp_path, "serve", f"--base-url={server.url}/v1/", "--api-key=secret", "--request-rate=99", *load)
    assert (report["version"], report["model"], report["completed"]) == (1, "tiny", 6)
    assert (report["prompt_tokens"], report["cached_tokens"], report["output_tokens"]) == (6 * 36, 5 * 32, 54)
    assert server.metrics()["vllm:generation_tokens_total"] - before == 54 + 4  # The warm-up's are not reported.
    assert sum(use["tokens"] for use in report["device_use"]["buckets"].values()) == 36 + 5 * 4 + 6 * 8
    assert report["peaks"]["device"] == "cpu" and "of the measured" in capsys.readouterr().out
    assert "secret" not in json.dumps(report)


def test_failed_requests_are_counted_with_their_cause_and_set_the_exit_status(server, tmp_path):
    (data := tmp_path / "data.jsonl").write_text('{"prompt": "the fox"}\n{"prompt": [99999]}\n')
    arguments = f"--base-url={server.url}", f"--dataset-path={data}", "--skip-peaks"
    report = bench(tmp_path, "serve", *arguments, status=1)
    assert (report["completed"], report["failed"], report["output_tokens"]) == (1, 1, 128)
    assert "HTTP 400" in next(iter(report["errors"]))


@pytest.mark.parametrize("mode", [["throughput", "--num-prompts=6"], ["latency", "--batch-size=2", "--num-iters=3"]])
def test_an_engine_in_process_is_timed_and_traced(tiny_model, tmp_path, mode):
    options = *flags(TINY), "--input-len=20", "--output-len=5", "--skip-peaks", f"--profile-dir={tmp_path}/traces"
    report = bench(tmp_path, *mode, tiny_model, *options)
    assert (report["completed"], report["prompt_tokens"], report["output_tokens"]) == (6, 120, 30)

    [trace] = (tmp_path / "traces").iterdir()
    spans = [event for event in json.loads(trace.read_text()) if event["ph"] == "X"]
    phases = {"schedule", "prepare", "run", "sample", "transfer", "report", "detokenise"}
    assert {span["name"] for span in spans} == phases
    assert len({span["pid"] for span in spans}) == 2 and min(span["dur"] for span in spans) >= 0
    assert sum(span["args"]["tokens"] for span in spans if span["name"] == "run") == 6 * 24 + 4


def test_embed_counts_the_same_tokens_in_process_and_over_http(server, tiny_model, tmp_path, quick_cores, capsys):
    (data := tmp_path / "data.jsonl").write_text('{"prompt": "the fox"}\n{"prompt": [50, 51]}\n' * 3)
    served = bench(
        tmp_path,
        "embed",
        f"--base-url={server.url.replace('//', '//me:secret@')}",
        f"--dataset-path={data}",
        "--batch-size=4",
    )
    assert served["settings"]["base_url"] == server.url
    own = bench(tmp_path, "embed", tiny_model, f"--dataset-path={data}", *flags(TINY))
    assert (served["model"], served["passages"], served["tokens"]) == ("tiny", own["passages"], own["tokens"])
    assert own["tokens"] > own["passages"] == 6 and "Passages a second" in capsys.readouterr().out


def test_the_stand_in_device_serves_through_the_real_front_and_scheduler(tiny_model, tmp_path):
    with ServerProcess(tiny_model, ["--no-standby-core"], standin_core.environment(1)) as server:
        report = bench(tmp_path, "serve", f"--base-url={server.url}", "--num-prompts=300", "--skip-peaks")
    assert (report["output_tokens"], report["device_use"]["device"]) == (300 * 128, "1 x stand-in")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--base-url={url}/nowhere"], "did not list a model"),
        (["--output-json=/no/such/folder/report.json"], "cannot be written"),
        (["--dataset-path=missing.json"], "cannot be read"),
        (["--dataset-path=any.json", "--input-len=9"], "--input-len shapes random prompts"),
    ],
)
def test_a_mistake_is_refused_before_any_load_is_sent(server, capsys, arguments, message):
    assert main(["bench", "serve", f"--base-url={server.url}", *(a.format(url=server.url) for a in arguments)]) == 1
    assert message in capsys.readouterr().err
